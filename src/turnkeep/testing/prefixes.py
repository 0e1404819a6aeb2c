"""A request as the prompt cache sees it: one prefix for each block of tools, system, messages."""

import hashlib
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from turnkeep.testing.blocks import all_blocks, blocks_of
from turnkeep.util.jsonio import Json

_IMAGE_TOKENS = 1600
_THINKING = ("thinking", "redacted_thinking")
_DROPS_EARLIER_THINKING = re.compile(r"claude-(haiku|sonnet)-4-5")


class Prefix(NamedTuple):
    digest: bytes
    tokens: int
    position: int
    """For the look-back, to which a run of calls, or of results, is one block."""
    ttl: str | None
    """Set if a breakpoint ends it."""


def prefixes_of(body: Json, bytes_per_token: float) -> list[Prefix]:
    digest, tokens, position, previous = hashlib.sha256(), 0, 0, None
    prefixes: list[Prefix] = []
    last_eligible = None
    for context, block in _blocks(body):
        content = {key: value for key, value in block.items() if key != "cache_control"}
        digest.update(json.dumps([context, content], sort_keys=True).encode())
        kind = block.get("type")
        tokens += _tokens(content, bytes_per_token)
        position += not (kind == previous and kind in ("tool_use", "tool_result"))
        previous = kind
        if kind not in _THINKING and block.get("text") != "":
            last_eligible = len(prefixes)
        prefixes.append(Prefix(digest.digest(), tokens, position, _ttl(block)))
    if (ttl := _ttl(body)) and last_eligible is not None:
        prefixes[last_eligible] = prefixes[last_eligible]._replace(ttl=ttl)
    return prefixes


def _blocks(body: Json) -> Iterator[tuple[Any, Json]]:
    """Each block, with the settings whose change voids the cache from there on."""
    tools = [tool for tool in body.get("tools", ()) if not tool.get("defer_loading")]
    web = [tool for tool in tools if str(tool.get("type")).startswith("web_")]
    every = [block for _, block in all_blocks(body)]
    output, thinking = body.get("output_config", {}), body.get("thinking", {})
    cites = any(b["type"] != "text" and (b.get("citations") or {}).get("enabled") for b in every)
    for_system = [body["model"], body.get("speed", "standard"), cites, output.get("format")]
    for_messages = [
        *for_system,
        body.get("tool_choice", {"type": "auto"}),
        any(block["type"] == "image" for block in every),
        [thinking.get("type"), thinking.get("budget_tokens"), output.get("effort")],
    ]
    yield from ((body["model"], tool) for tool in tools if tool not in web)
    yield from ((for_system, block) for block in (*web, *blocks_of(body.get("system"))))
    said = [(each["role"], b) for each in body["messages"] for b in blocks_of(each["content"])]
    thinks_from = 0
    if _DROPS_EARLIER_THINKING.search(body["model"]):
        prompts = (
            at for at, (role, b) in enumerate(said) if role == "user" and b["type"] != "tool_result"
        )
        thinks_from = max(prompts, default=0)
    for at, (role, block) in enumerate(said):
        if at >= thinks_from or block["type"] not in _THINKING:
            yield [role, for_messages], block


def _ttl(holder: Json) -> str | None:
    control = holder.get("cache_control")
    return control.get("ttl", "5m") if control else None


def _tokens(block: Json, bytes_per_token: float) -> int:
    match block:
        case {"type": "image"}:
            return _IMAGE_TOKENS
        case {"type": "tool_result", "content": content}:
            return 1 + sum(_tokens(each, bytes_per_token) for each in blocks_of(content))
    text = block.get("text") or json.dumps(block, ensure_ascii=False)
    return 1 + int(len(text.encode(errors="replace")) / bytes_per_token)
