"""Every way in which a stored block may differ on the wire. docs/sessions.md lists them.

Each is a pure function of the block and the target, so it gives the same bytes at every send.
"""

import hashlib
import re
from dataclasses import dataclass

from anthropic_plugins.content.blocks import THINKING_TYPES, is_blank, tags_needed, text_of
from anthropic_plugins.endpoints.profiles import Profile, ThinkingPolicy
from turnkeep.core.messages import Native
from turnkeep.core.parts import as_blocks, is_media, text_block
from turnkeep.util.jsonio import dumps

_ILLEGAL_IN_ID = re.compile(r"[^a-zA-Z0-9_-]")
_TAG_OF_BLOCK = {
    "search_result": "search_results",
    "tool_reference": "server_tools",
    "container_upload": "server_tools",
}


@dataclass(frozen=True, slots=True)
class Target:
    """All that the outgoing copy depends on, besides history."""

    signer: str
    model: str
    tags: frozenset[str]
    profile: Profile
    thinking_policy: ThinkingPolicy | None


def wire_id(call_id: str, is_own: bool, target: Target) -> str:
    """An endpoint gets its own ids back as they are. The digest keeps mapped ones apart."""
    if (is_own and not target.profile.requires_signatures) or not _ILLEGAL_IN_ID.search(call_id):
        return call_id
    digest = hashlib.sha256(call_id.encode()).hexdigest()[:12]
    return f"{_ILLEGAL_IN_ID.sub('_', call_id)[:48]}_{digest}"


def reply_block(block: Native, is_own: bool, target: Target) -> Native | None:
    kind = block["type"]
    if kind in THINKING_TYPES:
        return _thinking(block, is_own, target)
    if is_blank(block):
        return None
    if is_own:
        return _uncached(block)
    if kind == "tool_use":
        name = _ILLEGAL_IN_ID.sub("_", block.get("name") or "unnamed")[:128]
        return {"type": kind, "id": block.get("id"), "name": name, "input": block["input"]}
    return text_block(block["text"]) if kind == "text" else None


def _thinking(block: Native, is_own: bool, target: Target) -> Native | None:
    policy, text = target.thinking_policy, block.get("thinking") or ""
    is_signed = block["type"] == "redacted_thinking" or block.get("signature")
    if is_own and (is_signed or (policy is None and not target.profile.requires_signatures)):
        return block
    if not text.strip():
        return None
    if policy == "text":
        return text_block(f"<thinking>\n{text}\n</thinking>")
    if policy == "empty_signature" and not target.profile.requires_signatures:
        return {"type": "thinking", "thinking": text, "signature": ""}
    return None


def calls_last(blocks: list[Native]) -> list[Native]:
    return sorted(blocks, key=lambda block: block["type"] == "tool_use")


def user_blocks(content: str | list[Native], target: Target) -> list[Native]:
    return [_user_block(block, target) for block in as_blocks(content) if not is_blank(block)]


def _user_block(block: Native, target: Target) -> Native:
    kind = block["type"]
    if kind == "text":
        return block if len(block) == 2 else text_block(block["text"])
    if is_media(block):
        is_unreachable = block["source"].get("type") == "url" and "no_url_sources" in target.tags
        if is_unreachable or not tags_needed(block) <= target.tags:
            return as_text(block)
        if kind == "document" and {"citing", "citations"} <= target.tags:
            # The API wants them on all documents, or on none.
            return _uncached(block) | {"citations": {"enabled": True}}
    if kind not in _TAG_OF_BLOCK or _TAG_OF_BLOCK[kind] in target.tags:
        return _uncached(block)
    return as_text(block)


def as_text(block: Native) -> Native:
    """What stands for a block where only text can go."""
    source = block.get("source")
    if block["type"] == "text":
        return block
    if isinstance(source, dict) and source.get("type") == "text":
        return text_block(f"{block.get('title') or 'Document'}:\n{source.get('data')}")
    if isinstance(source, dict):
        return text_block(f"[{block['type']} left out: this model cannot be sent it]")
    return text_block(dumps(_uncached(block)).decode())


def result_block(result: Native, call: Native, target: Target) -> Native:
    content = result.get("content") or ""
    if isinstance(content, list):
        content = user_blocks(content, target)
        if result.get("is_error"):
            content = [as_text(block) for block in content]
        if target.profile.joins_blocks and all(block["type"] == "text" for block in content):
            content = text_of(content, "\n\n")
    if not content or (isinstance(content, str) and content.isspace()):
        content = "(no output)"
    toolset = {"toolset_name": call["toolset_name"]} if call.get("toolset_name") else {}
    return {**result, "tool_use_id": call["id"], "content": content, **toolset}


def separated(blocks: list[Native], target: Target) -> list[Native]:
    """With a blank line before each later text block, where the endpoint would put nothing."""
    if not target.profile.joins_blocks:
        return blocks
    later = (text_block(f"\n\n{b['text']}") if b["type"] == "text" else b for b in blocks[1:])
    return [*blocks[:1], *later]


def _uncached(block: Native) -> Native:
    """Breakpoints are placed anew for each request, and a request may have only four."""
    if "cache_control" not in block:
        return block
    return {key: value for key, value in block.items() if key != "cache_control"}
