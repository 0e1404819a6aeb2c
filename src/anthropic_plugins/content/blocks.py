"""Small facts about native content blocks, images and documents among them."""

from collections.abc import Iterator
from typing import Any

from turnkeep.core.messages import Native
from turnkeep.core.parts import as_blocks, is_media

THINKING_TYPES = ("thinking", "redacted_thinking")
SERVER_CALL_TYPES = ("server_tool_use", "mcp_tool_use")
_VOID_BEFORE_FALLBACK = (*THINKING_TYPES, "connector_text", "tool_use")


def is_blank(block: Native) -> bool:
    return block["type"] == "text" and not (block.get("text") or "").strip()


def text_of(content: Any, separator: str = "") -> str:
    return separator.join(b.get("text") or "" for b in as_blocks(content) if b["type"] == "text")


def live_blocks(content: list[Native]) -> list[tuple[int, Native]]:
    """Each block with its position, but for what a fallback to another model made void."""
    last = max((at for at, block in enumerate(content) if block["type"] == "fallback"), default=0)
    answered = {str(block.get("tool_use_id")) for block in content} if last else set()

    def is_void(block: Native) -> bool:
        is_open = block["type"] in SERVER_CALL_TYPES and block.get("id") not in answered
        return is_open or block["type"] in _VOID_BEFORE_FALLBACK

    return [(at, block) for at, block in enumerate(content) if at >= last or not is_void(block)]


def client_calls(content: list[Native]) -> list[tuple[int, Native]]:
    return [(at, block) for at, block in live_blocks(content) if block["type"] == "tool_use"]


def media_blocks(content: Any) -> Iterator[Native]:
    for block in as_blocks(content):
        if block["type"] == "tool_result":
            yield from media_blocks(block.get("content"))
        elif is_media(block):
            yield block


def tags_needed(block: Native) -> set[str]:
    needed = {f"{block['type']}s"}
    return needed | {"files"} if block["source"].get("type") == "file" else needed
