"""Image and document blocks: finding them in a message, and naming each by its content."""

import hashlib
from collections.abc import Iterator
from typing import Any

from anthropic_plugins.blocks import as_blocks
from turnkeep.core.jsonio import dumps
from turnkeep.core.messages import Native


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
