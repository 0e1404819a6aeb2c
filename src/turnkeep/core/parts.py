"""Parts that a tool may return to any provider: text, and images and documents with a `source`."""

import base64
import hashlib
import re
from collections.abc import Callable, Iterable
from typing import Any

from turnkeep.core.attachments import Attachment
from turnkeep.core.messages import Draft, Native
from turnkeep.util.jsonio import Json, dumps

PDF = "application/pdf"
_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"(?s)RIFF....WEBP",
    PDF: rb"%PDF-",
}
IMAGE_TYPES = _SIGNATURES.keys() - {PDF}

Shapes = dict[str, tuple[dict[str, type], set[str]]]
"""By type, what a part must have, and all else that it may have."""
SHAPES: Shapes = {
    "text": ({"text": str}, {"citations"}),
    "image": ({"source": dict}, set()),
    "document": ({"source": dict}, {"title", "context", "citations"}),
}


def text_block(text: str) -> Native:
    return {"type": "text", "text": text}


def as_blocks(content: Any) -> list[Native]:
    return [text_block(content)] if isinstance(content, str) else content or []


def media_type_of(data: bytes) -> str | None:
    """By content: an API refuses an image whose stated type is wrong, and names often lie."""
    return next((kind for kind, start in _SIGNATURES.items() if re.match(start, data)), None)


def is_media(block: Native) -> bool:
    return block["type"] in ("image", "document") and isinstance(block.get("source"), dict)


def asset_id(block: Native) -> str:
    source = block["source"]
    data = source["data"].encode() if isinstance(source.get("data"), str) else dumps(source)
    return hashlib.sha256(data).hexdigest()[:16]


def describe(block: Native, made_from: Attachment | None = None) -> Json:
    source = block["source"]
    asset = {
        "id": asset_id(block),
        "type": block["type"],
        "name": made_from.name if made_from else block.get("title"),
        "media_type": source.get("media_type"),
        "size": _size(source),
        "url": source.get("url"),
    }
    return asset | ({"signer": made_from.remote.signer} if made_from and made_from.remote else {})


def _size(source: Native) -> int | None:
    if not isinstance(data := source.get("data"), str):
        return None
    return len(data.rstrip("=")) * 3 // 4 if source.get("type") == "base64" else len(data.encode())


def read_asset(media: Iterable[Native], wanted: str) -> bytes | None:
    for block in media:
        source = block["source"]
        if isinstance(data := source.get("data"), str) and asset_id(block) == wanted:
            return base64.b64decode(data) if source.get("type") == "base64" else data.encode()
    return None


def show_assets(assets: list[Json], meta: Json, message: Draft) -> None:
    """In the core view of a message for which a `Fitter` gave this metadata."""
    if assets:
        message["metadata"]["attachments"] = assets
    if notes := meta.get("asset_notes"):  # The user did not write them.
        message["content"] = str(message["content"]).removeprefix(notes).removeprefix("\n\n")


def cut_texts(blocks: Any, cut: Callable[[str], str]) -> None:
    """Those of text blocks, of search results, and of documents that are text."""
    for block in blocks if isinstance(blocks, list) else [blocks]:
        if not isinstance(block, dict):
            continue
        for key in (
            "text",
            "context",
            "content",
            *(["data"] if block.get("type") == "text" else []),
        ):
            if isinstance(block.get(key), str):
                block[key] = cut(block[key])
        cut_texts([block.get("source")], cut)
        cut_texts(block.get("content"), cut)


def is_content(value: Any, shapes: Shapes) -> bool:
    """Strict, so that rows of data that happen to have a `type` stay data."""
    blocks = value if isinstance(value, list) else [value]
    return bool(blocks) and all(_has_shape(block, shapes) for block in blocks)


def _has_shape(block: Any, shapes: Shapes) -> bool:
    if not isinstance(block, dict) or str(block.get("type")) not in shapes:
        return False
    required, optional = shapes[block["type"]]
    known = {"type", "cache_control", *required, *optional}
    return block.keys() <= known and all(isinstance(block.get(k), t) for k, t in required.items())
