"""Images and documents: telling their type, finding their blocks, and naming each by content."""

import hashlib
import re
from collections.abc import Iterator
from typing import Any

from anthropic_plugins.content.blocks import as_blocks
from turnkeep.core.messages import Native
from turnkeep.util.jsonio import dumps

PDF = "application/pdf"
_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"(?s)RIFF....WEBP",
    PDF: rb"%PDF-",
}
IMAGE_TYPES = _SIGNATURES.keys() - {PDF}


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
