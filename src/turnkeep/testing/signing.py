"""Thinking signatures that, like Claude's, are bound to all that came before their block.

A signature has three parts: the block's own text, its prefix without thinking, and the thinking
block before it. So thinking may be left out from either end, but not from between two others.
"""

import hashlib
import json
from collections.abc import Iterator
from typing import Any

from turnkeep.core.jsonio import Json
from turnkeep.testing.rules import Refusal, blocks_of


def sign(request: Json, content: list[Json], secret: str) -> None:
    """Sign those thinking blocks of a reply that have None for a signature."""
    messages = [*request["messages"], {"role": "assistant", "content": content}]
    for _, block, parts in _walk(request, messages, secret):
        if block.get("signature", "") is None:
            block["signature"] = ".".join(parts)


def verify(request: Json, secret: str, *, checks_prefix: bool) -> None:
    for path, block, (own, prefix, previous) in _walk(request, request["messages"], secret):
        signed = str(block.get("signature")).split(".")
        problem = f"{path}: Invalid `signature` in `thinking` block."
        if len(signed) != 3 or signed[0] != own:
            raise Refusal(problem)
        if checks_prefix and (signed[1] != prefix or previous not in ("", signed[2])):
            raise Refusal(f"{problem} The block is bound to a different conversation.")


def _walk(
    request: Json, messages: list[Json], secret: str
) -> Iterator[tuple[str, Json, list[str]]]:
    tools = [tool for tool in request.get("tools", ()) if not tool.get("defer_loading")]
    prefix = hashlib.sha256(_canonical([blocks_of(request.get("system")), tools]))
    previous = ""
    for i, message in enumerate(messages):
        for j, block in enumerate(blocks_of(message["content"])):
            if block["type"] == "thinking":
                own = hashlib.sha256(_canonical([secret, block["thinking"]])).hexdigest()[:16]
                yield f"messages.{i}.content.{j}", block, [own, prefix.hexdigest()[:16], previous]
                previous = own
            elif block["type"] != "redacted_thinking" and block.get("text", "x").strip():
                prefix.update(_canonical([message["role"], block]))


def _canonical(value: Any) -> bytes:
    return json.dumps(_uncached(value), sort_keys=True).encode()


def _uncached(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _uncached(item) for key, item in value.items() if key != "cache_control"}
    return [_uncached(item) for item in value] if isinstance(value, list) else value
