"""Small facts about native content blocks, images and documents among them."""

import hashlib
import re
from collections.abc import Iterator
from typing import Any

from turnkeep.core.messages import Native
from turnkeep.util.jsonio import dumps

THINKING_TYPES = ("thinking", "redacted_thinking")
SERVER_CALL_TYPES = ("server_tool_use", "mcp_tool_use")
_VOID_BEFORE_FALLBACK = (*THINKING_TYPES, "connector_text", "tool_use")
PDF = "application/pdf"
_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"(?s)RIFF....WEBP",
    PDF: rb"%PDF-",
}
IMAGE_TYPES = _SIGNATURES.keys() - {PDF}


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

    def is_void(block: Native) -> bool:
        is_open = block["type"] in SERVER_CALL_TYPES and block.get("id") not in answered
        return is_open or block["type"] in _VOID_BEFORE_FALLBACK

    return [(at, block) for at, block in enumerate(content) if at >= last or not is_void(block)]


def client_calls(content: list[Native]) -> list[tuple[int, Native]]:
    return [(at, block) for at, block in live_blocks(content) if block["type"] == "tool_use"]


def media_type_of(data: bytes) -> str | None:
    """By content: the API refuses an image whose stated type is wrong, and names often lie."""
    return next((kind for kind, start in _SIGNATURES.items() if re.match(start, data)), None)


def is_media(block: Native) -> bool:
    return block["type"] in ("image", "document") and isinstance(block.get("source"), dict)


def media_blocks(content: Any) -> Iterator[Native]:
    for block in as_blocks(content):
        if block["type"] == "tool_result":
            yield from media_blocks(block.get("content"))
        elif is_media(block):
            yield block


def asset_id(block: Native) -> str:
    source = block["source"]
    data = source["data"].encode() if isinstance(source.get("data"), str) else dumps(source)
    return hashlib.sha256(data).hexdigest()[:16]


def tags_needed(block: Native) -> set[str]:
    needed = {f"{block['type']}s"}
    return needed | {"files"} if block["source"].get("type") == "file" else needed
