"""Small facts about native content blocks that several modules need."""

from typing import Any

from turnkeep.core.messages import Native

THINKING_TYPES = ("thinking", "redacted_thinking")
SERVER_CALL_TYPES = ("server_tool_use", "mcp_tool_use")
_VOID_BEFORE_FALLBACK = (*THINKING_TYPES, "connector_text", "tool_use")


def text_block(text: str) -> Native:
    return {"type": "text", "text": text}


def as_blocks(content: Any) -> list[Native]:
    return [text_block(content)] if isinstance(content, str) else content or []


def as_mapping(value: Any) -> Native:
    """For a field that an endpoint may have left out, or filled with anything."""
    return value if isinstance(value, dict) else {}


def mappings_in(value: Any) -> list[Native]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def is_blank(block: Native) -> bool:
    return block["type"] == "text" and not (block.get("text") or "").strip()


def text_of(content: Any, separator: str = "") -> str:
    return separator.join(b.get("text") or "" for b in as_blocks(content) if b["type"] == "text")


def live_blocks(content: list[Native]) -> list[tuple[int, Native]]:
    """Each block with its position, but for what a fallback to another model made void."""
    last = max((at for at, block in enumerate(content) if block["type"] == "fallback"), default=0)
    answered = {str(block.get("tool_use_id")) for block in content} if last else set()
    return [
        (at, block)
        for at, block in enumerate(content)
        if at >= last
        or not (
            block["type"] in _VOID_BEFORE_FALLBACK
            or (block["type"] in SERVER_CALL_TYPES and block.get("id") not in answered)
        )
    ]


def client_calls(content: list[Native]) -> list[tuple[int, Native]]:
    return [(at, block) for at, block in live_blocks(content) if block["type"] == "tool_use"]
