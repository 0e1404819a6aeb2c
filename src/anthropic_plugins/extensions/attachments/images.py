"""Checking an image, and shrinking it to what the API takes, before it is stored."""

import io
import warnings
from importlib.util import find_spec

from turnkeep.core.limits import MIB

MOST_ENCODED_BYTES = 10 * MIB
# The API takes larger ones until a conversation holds twenty images, and then refuses them all.
MOST_PIXELS_A_SIDE = 2000

_MAGIC = {b"\x89PNG\r\n\x1a\n": "image/png", b"\xff\xd8\xff": "image/jpeg", b"GIF8": "image/gif"}
_MOST_BYTES = MOST_ENCODED_BYTES // 4 * 3


def media_type_of(data: bytes) -> str | None:
    """By content: the API refuses an image whose stated type is wrong, and names often lie."""
    if data[:4] == b"RIFF" and data[8:12] == b"WEBP":
        return "image/webp"
    return next((kind for magic, kind in _MAGIC.items() if data.startswith(magic)), None)


def fit(data: bytes) -> tuple[bytes, str]:
    """The image, unchanged if it can be, and its type. Raises ValueError if it cannot be sent."""
    media_type = media_type_of(data)
    if media_type is None:
        raise ValueError("it is not a JPEG, PNG, GIF or WebP image")
    if find_spec("PIL"):
        return _fit_with_pillow(data, media_type)
    if len(data) > _MOST_BYTES:
        raise ValueError(
            f"it is over {MOST_ENCODED_BYTES // MIB} MiB once encoded. Shrink it, or install the "
            '`images` extra, which does: pip install ".[images]"'
        )
    return data, media_type


def _fit_with_pillow(data: bytes, media_type: str) -> tuple[bytes, str]:
    from PIL import Image, ImageOps

    try:
        with warnings.catch_warnings(action="ignore"), Image.open(io.BytesIO(data)) as opened:
            if len(data) <= _MOST_BYTES and max(opened.size) <= MOST_PIXELS_A_SIDE:
                opened.load()
                return data, media_type
            opened.thumbnail((MOST_PIXELS_A_SIDE, MOST_PIXELS_A_SIDE), Image.Resampling.LANCZOS)
            image = ImageOps.exif_transpose(opened).convert("RGBA")
    except Image.DecompressionBombError:
        raise ValueError("it has too many pixels to open safely. Shrink it first") from None
    except (OSError, SyntaxError, EOFError):
        raise ValueError("the image is damaged") from None
    if media_type != "image/jpeg":  # Screenshots stay sharp.
        image.save(lossless := io.BytesIO(), "PNG")
        if lossless.tell() <= _MOST_BYTES:
            return lossless.getvalue(), "image/png"
    flat = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    flat.save(lossy := io.BytesIO(), "JPEG", quality=90)
    return lossy.getvalue(), "image/jpeg"
