"""Thinking signatures that, like Claude's, are bound to all that came before their block.

A signature has three parts: the block's own text, its prefix without thinking, and the thinking
block before it. So thinking may be left out from either end, but not from between two others.
"""

import hashlib
import json
from collections.abc import Iterator
from typing import Any

from turnkeep.testing.rules import Refusal, blocks_of, renumbered
from turnkeep.util.jsonio import Json

_SEALED = "sealed:"
_KEYS = {"thinking": "signature", "redacted_thinking": "data"}


def sign(request: Json, content: list[Json], secret: str) -> None:
    """Sign those thinking blocks of a reply that have None for a signature, or for data."""
    messages = [*request["messages"], {"role": "assistant", "content": content}]
    for _, _, block, parts in _walk(request, messages, secret):
        if block.get(key := _KEYS[block["type"]], "") is None:
            block[key] = (_SEALED if key == "data" else "") + ".".join(parts)


def verify(request: Json, secret: str, *, checks_prefix: bool) -> None:
    binding = request.get("thinking", {}).get("block_binding", {})
    checks_prefix &= binding.get("prefix_mismatch_behavior") != "drop_block"
    messages, last_seen = request["messages"], None
    latest = max((i for i, each in enumerate(messages) if each["role"] == "assistant"), default=0)
    for i, j, block, (own, prefix, previous) in _walk(request, messages, secret):
        signed = str(block.get(_KEYS[block["type"]])).removeprefix(_SEALED).split(".")
        path = f"messages.{i}.content.{j}"
        problem = f"{path}: Invalid `{_KEYS[block['type']]}` in `{block['type']}` block."
        if len(signed) != 3 or signed[0] != own:
            raise Refusal(renumbered(problem, request))
        if checks_prefix and (signed[1] != prefix or previous not in ("", signed[2])):
            problem += " The block is bound to a different conversation."
            raise Refusal(renumbered(problem, request))
        if i == latest == last_seen and previous != signed[2]:
            problem = "`thinking` blocks in the latest assistant message cannot be modified."
            raise Refusal(renumbered(f"{path}: {problem}", request))
        last_seen = i


def _walk(
    request: Json, messages: list[Json], secret: str
) -> Iterator[tuple[int, int, Json, list[str]]]:
    tools = [tool for tool in request.get("tools", ()) if not tool.get("defer_loading")]
    prefix = hashlib.sha256(_canonical([blocks_of(request.get("system")), tools]))
    previous = ""
    for i, message in enumerate(messages):
        for j, block in enumerate(blocks_of(message["content"])):
            if block["type"] not in _KEYS:
                if block.get("text", "x").strip():
                    prefix.update(_canonical([message["role"], block]))
            elif _is_ours(block):
                own = hashlib.sha256(_canonical([secret, block.get("thinking")])).hexdigest()[:16]
                yield i, j, block, [own, prefix.hexdigest()[:16], previous]
                previous = own


def _is_ours(block: Json) -> bool:
    """Redacted data that a test wrote itself is opaque, and passes unchecked."""
    data = block.get("data")
    return block["type"] == "thinking" or data is None or str(data).startswith(_SEALED)


def _canonical(value: Any) -> bytes:
    return json.dumps(_uncached(value), sort_keys=True).encode()


def _uncached(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _uncached(item) for key, item in value.items() if key != "cache_control"}
    return [_uncached(item) for item in value] if isinstance(value, list) else value
