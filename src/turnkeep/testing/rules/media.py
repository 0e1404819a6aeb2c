"""The limits on images. Of the formats, only a PNG's size in pixels is read."""

import base64
import struct
from collections.abc import Iterator

from turnkeep.testing.blocks import all_blocks
from turnkeep.util.jsonio import Json

_MEDIA_TYPES = ("image/jpeg", "image/png", "image/gif", "image/webp")
_MAX_ENCODED_BYTES = 10 * 2**20
_MAX_IMAGES = 600
_MANY_IMAGES = 20
_LONGEST_SIDE, _LONGEST_SIDE_AMONG_MANY = 8000, 2000


def media_problems(body: Json) -> Iterator[str]:
    images = [(path, b["source"]) for path, b in all_blocks(body) if b["type"] == "image"]
    if len(images) > _MAX_IMAGES:
        yield f"too much media: {len(images)} images > {_MAX_IMAGES}"
    longest = _LONGEST_SIDE_AMONG_MANY if len(images) > _MANY_IMAGES else _LONGEST_SIDE
    for path, source in images:
        if source["type"] == "base64" and (problem := _problem(source, longest)):
            yield f"{path}.image.source.base64: {problem}"


def _problem(source: Json, longest: int) -> str | None:
    if source["media_type"] not in _MEDIA_TYPES:
        return f"media_type: Input should be one of {', '.join(_MEDIA_TYPES)}"
    if len(source["data"]) > _MAX_ENCODED_BYTES:
        return f"image exceeds 10 MB maximum: {len(source['data'])} bytes"
    try:
        data = base64.b64decode(source["data"], validate=True)
    except ValueError:
        return "invalid base64 data"
    has_header = data.startswith(b"\x89PNG") and data[12:16] == b"IHDR" and len(data) >= 24
    if has_header and max(struct.unpack(">II", data[16:24])) > longest:
        return f"At least one of the image dimensions exceed max allowed size: {longest} pixels"
    return None
