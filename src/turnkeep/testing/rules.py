"""The rules by which the Messages API answers 400, in its own words where those are known."""

import re
from collections.abc import Collection, Iterator
from typing import Any

from turnkeep.core.jsonio import Json
from turnkeep.testing.claude_models import Rules, rules_for

CURRENT_VERSION = "2026-10-21"

_STABLE_FIELDS = {
    *("model", "max_tokens", "messages", "system", "stream", "tools", "tool_choice", "thinking"),
    *("output_config", "cache_control", "stop_sequences", "metadata", "service_tier", "speed"),
    *("inference_geo", "container", "diagnostics"),
}
_SAMPLING = {"temperature", "top_p", "top_k"}
# A field or a block type, and how the names of the betas that allow it begin.
_BETAS = {
    "context_management": ("context-management", "compact"),
    "compaction": ("compact",),
    "fallbacks": ("server-side-fallback",),
    "fallback_credit_token": ("fallback-credit",),
    "resumption": ("resumption",),
    "thread": ("message-threads",),
    "mcp_servers": ("mcp-client",),
    "mcp_tool_use": ("mcp-client",),
    "block_binding": ("thinking-binding-controls",),
    "tool_addition": ("mid-conversation-tool-changes", "inline-tools"),
    "tool_removal": ("mid-conversation-tool-changes", "inline-tools"),
    "tool_definition": ("inline-tools",),
}
_BLOCK_KEYS = {
    "text": {"text", "citations"},
    "thinking": {"thinking", "signature"},
    "redacted_thinking": {"data"},
    "tool_use": {"id", "name", "input", "caller", "toolset_name"},
    "tool_result": {"tool_use_id", "content", "is_error", "status", "toolset_name"},
    "image": {"source"},
}
_BLANK = "text content blocks must contain non-whitespace text"
_UNANSWERED = "`tool_use` ids were found without `tool_result` blocks immediately after"


class Refusal(Exception):
    """A request that the API would answer with a 400."""


def check_request(
    body: Json,
    *,
    version: str = CURRENT_VERSION,
    betas: Collection[str] | None = (),
    cautious: bool = False,
) -> None:
    """Raise Refusal if the API would. With `betas=None`, any beta is taken to be on.

    `cautious` also refuses two things that the API has been seen both to take and to refuse: a
    text block of whitespace beside other blocks, and a call id that an earlier turn used.
    """
    try:
        rules = rules_for(body["model"])
        for check in (_fields, _messages, _pairs, _system_messages, _tools, _thinking, _caching):
            for problem in check(body, rules):
                raise Refusal(problem)
        for problem in (*_headers(body, version, betas), *(_doubtful(body) if cautious else ())):
            raise Refusal(problem)
    except (KeyError, TypeError, AttributeError, IndexError) as error:
        raise Refusal(f"Field required, or of another type: {error!r}") from None


def blocks_of(content: Any) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def _all_blocks(body: Json) -> Iterator[tuple[str, Json]]:
    for j, block in enumerate(blocks_of(body.get("system") or None)):
        yield f"system.{j}", block
    for i, message in enumerate(body["messages"]):
        for j, block in enumerate(blocks_of(message["content"])):
            yield f"messages.{i}.content.{j}", block
            if block["type"] == "tool_result" and isinstance(block.get("content"), list):
                for k, inner in enumerate(block["content"]):
                    yield f"messages.{i}.content.{j}.content.{k}", inner


def _headers(body: Json, version: str, betas: Collection[str] | None) -> Iterator[str]:
    for name in body.keys() & _SAMPLING if version == CURRENT_VERSION else ():
        yield f"{name}: Extra inputs are not permitted"
    used = {*body, *body.get("thinking", ())}
    for _, block in _all_blocks(body):
        used |= {block["type"], block.get("tool", {}).get("type")}
    for name in used & _BETAS.keys() if betas is not None else ():
        if not any(beta.startswith(_BETAS[name]) for beta in betas or ()):
            yield f"{name}: Extra inputs are not permitted"


def _doubtful(body: Json) -> Iterator[str]:
    seen: set[str] = set()
    for path, block in _all_blocks(body):
        if block["type"] == "text" and block["text"].isspace():
            yield f"{path}: {_BLANK}"
        if block["type"] == "tool_use":
            if block["id"] in seen:
                yield f"{path}: `tool_use` ids must be unique"
            seen.add(block["id"])


def _fields(body: Json, _: Rules) -> Iterator[str]:
    for name in body.keys() - _STABLE_FIELDS - _SAMPLING - _BETAS.keys():
        yield f"{name}: Extra inputs are not permitted"
    if body["max_tokens"] < 0 or (body["max_tokens"] == 0 and body.get("stream")):
        yield "max_tokens: Input should be greater than 0"
    if not 0 < len(body["messages"]) <= 100_000:
        yield "messages: at least one message is required, and at most 100,000"
    for path, block in _all_blocks(body):
        yield from (f"{path}: {problem}" for problem in _block(block))


def _block(block: Json) -> Iterator[str]:
    kind = block["type"]
    for key in block.keys() - _BLOCK_KEYS.get(kind, block.keys()) - {"type", "cache_control"}:
        yield f"{key}: Extra inputs are not permitted"
    if kind == "text" and not block["text"]:
        yield "text content blocks must be non-empty"
    if kind == "thinking" and not (block.get("signature") and "cache_control" not in block):
        yield "Invalid `signature` in `thinking` block"
    if kind == "tool_use" and not re.fullmatch(r"[a-zA-Z0-9_-]+", block["id"]):
        yield "id: String should match pattern '^[a-zA-Z0-9_-]+$'"
    if kind == "tool_use" and not isinstance(block["input"], dict):
        yield "input: Input should be a valid dictionary"
    if kind == "tool_result" and block.get("is_error"):
        if not block.get("content") or "status" in block:
            yield "content cannot be empty if `is_error` is true"
        if any(inner["type"] != "text" for inner in blocks_of(block["content"])):
            yield "all content must be type `text` if `is_error` is true"


def _messages(body: Json, rules: Rules) -> Iterator[str]:
    *_, last = messages = body["messages"]
    for i, message in enumerate(messages):
        for key in message.keys() - {"role", "content", "clear_at", "output_config"}:
            yield f"messages.{i}.{key}: Extra inputs are not permitted"
        may_be_empty = "output_config" in message or (
            message is last and last["role"] == "assistant"
        )
        if not message["content"] and not may_be_empty:
            yield f"messages.{i}: all messages must have non-empty content"
    for content in (body.get("system"), *(message["content"] for message in messages)):
        if content and all(block.get("text", "x").isspace() for block in blocks_of(content)):
            yield _BLANK
    if last["role"] == "assistant" and (blocks := blocks_of(last["content"])):
        is_paused = any(block["type"] not in ("text", "thinking") for block in blocks)
        if not (rules.prefill or is_paused):
            yield "This model does not support assistant message prefill."
        if not is_paused and blocks[-1].get("text", "")[-1:].isspace():
            yield "final assistant content cannot end with trailing whitespace"


def _turns(body: Json) -> list[tuple[int, str, list[Json]]]:
    """Consecutive messages of one role count as one."""
    turns: list[tuple[int, str, list[Json]]] = []
    for i, message in enumerate(body["messages"]):
        if message["content"] and (not turns or turns[-1][1] != message["role"]):
            turns.append((i, message["role"], []))
        if message["content"]:
            turns[-1][2].extend(blocks_of(message["content"]))
    return turns


def _pairs(body: Json, _: Rules) -> Iterator[str]:
    waiting: list[str] = []
    open_server_calls: set[str] = set()
    for i, role, blocks in [*_turns(body), (len(body["messages"]), "end", [])]:
        results = [block["tool_use_id"] for block in blocks if block["type"] == "tool_result"]
        if stray := set(results) - set(waiting):
            yield f"messages.{i}: unexpected `tool_use_id` found in `tool_result` blocks: {stray}"
        if len(set(results)) < len(results):
            yield f"messages.{i}: each tool_use must have a single result"
        if set(waiting) - {block.get("tool_use_id") for block in blocks[: len(waiting)]}:
            yield f"messages.{i - 1}: {_UNANSWERED}"
        if role == "user" and open_server_calls and len(results) < len(blocks):
            yield f"messages.{i}: server tool use {open_server_calls} was found without its result"
        waiting = [block["id"] for block in blocks if block["type"] == "tool_use"]
        if len(set(waiting)) < len(waiting):
            yield f"messages.{i}: `tool_use` ids must be unique"
        open_server_calls |= {
            b["id"] for b in blocks if b["type"] in ("server_tool_use", "mcp_tool_use")
        }
        open_server_calls -= {block.get("tool_use_id") for block in blocks}


def _system_messages(body: Json, rules: Rules) -> Iterator[str]:
    turns = _turns(body)
    for at, (i, role, _) in enumerate(turns):
        if role not in ("user", "assistant", "system") or (
            role == "system" and not rules.system_role
        ):
            yield f"messages.{i}: role {role!r} is not supported on this model"
        elif role == "system":
            before = turns[at - 1] if at else (0, "", [{"type": ""}])
            if before[1] != "user" and not before[2][-1]["type"].endswith("_tool_result"):
                yield f"messages.{i}: a system message must follow a user message"
            if at + 1 < len(turns) and turns[at + 1][1] != "assistant":
                yield f"messages.{i}: a system message must be last or precede an assistant message"


def _tools(body: Json, rules: Rules) -> Iterator[str]:
    names = [tool["name"] for tool in body.get("tools", ()) if "name" in tool]
    if len(set(names)) < len(names):
        yield "tools: Tool names must be unique."
    for tool in body.get("tools", ()):
        if not re.fullmatch(r"[a-zA-Z0-9_-]{1,128}", tool.get("name", "toolset")):
            yield "tools: name: String should match pattern '^[a-zA-Z0-9_-]{1,128}$'"
        schema = tool.get("input_schema", {"type": "object"})
        if schema.get("type") != "object" or schema.keys() & {"oneOf", "allOf", "anyOf"}:
            yield "tools: input_schema does not support oneOf, allOf, or anyOf at the top level"
    for path, block in _all_blocks(body):
        if block["type"] in ("tool_addition", "tool_removal"):
            names += [block["tool"]["definition"]["name"]] if "definition" in block["tool"] else []
            if block["tool"].get("name", names[-1:] and names[-1]) not in names:
                yield f"{path}: tool_reference_unresolved"
    is_manual = body.get("thinking", {}).get("type") == "enabled"
    if body.get("tool_choice", {}).get("type") in ("any", "tool") and (
        is_manual or not rules.forced_tools
    ):
        yield 'tool_choice: type "tool" and "any" are not supported for this model.'


def _thinking(body: Json, rules: Rules) -> Iterator[str]:
    thinking, effort = body.get("thinking", {}), body.get("output_config", {}).get("effort")
    kind = thinking.get("type")
    if thinking and kind not in rules.thinking:
        yield f'"thinking.type.{kind}" is not supported for this model.'
    if effort and effort not in rules.efforts:
        yield f"This model does not support effort level {effort!r}."
    if kind in ("disabled", "between_tools"):
        if len(thinking) > 1:
            yield f"thinking.{kind}: Extra inputs are not permitted"
        if rules.off_caps_effort and effort in ("xhigh", "max"):
            yield f"effort {effort!r} is not supported when thinking is disabled"
    if kind == "enabled" and thinking["budget_tokens"] < 1024:
        yield "thinking.enabled.budget_tokens: Input should be greater than or equal to 1024"
    if (
        kind == "enabled"
        and thinking["budget_tokens"] >= body["max_tokens"]
        and not body.get("tools")
    ):
        yield "`max_tokens` must be greater than `thinking.budget_tokens`"


def _caching(body: Json, _: Rules) -> Iterator[str]:
    holders = [*body.get("tools", ()), *(block for _, block in _all_blocks(body)), body]
    ttls = [each["cache_control"].get("ttl", "5m") for each in holders if each.get("cache_control")]
    if len(ttls) > 4:
        yield "A maximum of 4 blocks with cache_control may be provided."
    if ttls != sorted(ttls):
        yield "a ttl='1h' cache_control block must not come after a ttl='5m' one"
