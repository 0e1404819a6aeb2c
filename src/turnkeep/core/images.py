"""Checking an image, and shrinking it to what the API takes, before it is stored."""

import io
import struct
from contextlib import suppress
from importlib.util import find_spec
from typing import TYPE_CHECKING, NamedTuple

from turnkeep.core.parts import IMAGE_TYPES, media_type_of
from turnkeep.util.limits import MIB

if TYPE_CHECKING:
    from PIL import Image

MAX_ENCODED_BYTES = 10 * MIB
# The API takes larger ones until a conversation holds twenty images, and then refuses them all.
MAX_PIXELS_A_SIDE = 2000


class Fitted(NamedTuple):
    data: bytes
    media_type: str
    losses: list[str]
    """Each ends a sentence that begins with the image's name."""


def fit(data: bytes, max_encoded_bytes: int = MAX_ENCODED_BYTES) -> Fitted:
    """The image, unchanged if it can be. Raises ValueError if it cannot be sent."""
    media_type = media_type_of(data)
    if media_type not in IMAGE_TYPES:
        raise ValueError("it is not a JPEG, PNG, GIF or WebP image")
    max_bytes = max_encoded_bytes // 4 * 3
    if find_spec("PIL"):
        return _fit_with_pillow(data, media_type, max_bytes)
    if len(data) > max_bytes:
        raise ValueError(
            f"it is over {max_encoded_bytes // MIB} MiB once encoded. Shrink it, or install the "
            '`images` extra, which does: pip install ".[images]"'
        )
    return Fitted(data, media_type, [])


def _fit_with_pillow(data: bytes, media_type: str, max_bytes: int) -> Fitted:
    from PIL import Image, ImageOps

    try:
        with Image.open(io.BytesIO(data)) as opened:
            # The API reads one frame. A JPEG's second one is a camera's preview or depth map.
            is_animated = media_type != "image/jpeg" and getattr(opened, "is_animated", False)
            losses = ["is animated, and the model sees only its first frame"] if is_animated else []
            if len(data) <= max_bytes and max(opened.size) <= MAX_PIXELS_A_SIDE:
                opened.load()
                return Fitted(data, media_type, losses)
            before = opened.size
            image = _in_smooth_tones(opened)
            image.thumbnail((MAX_PIXELS_A_SIDE, MAX_PIXELS_A_SIDE), Image.Resampling.LANCZOS)
            image = image.convert("RGBA")
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise ValueError("it has too many pixels to open safely. Shrink it first") from None
    except (OSError, SyntaxError, EOFError):
        raise ValueError("the image is damaged") from None
    # Pillow turns the image first, and only then trips over a camera's malformed tags.
    with suppress(struct.error, SyntaxError, TypeError, ValueError, AttributeError):
        ImageOps.exif_transpose(image, in_place=True)
    if (before[0] - before[1]) * (image.width - image.height) < 0:  # It was turned upright.
        before = before[1], before[0]
    change = f"shrunk from {before[0]}x{before[1]} to {image.width}x{image.height} pixels"
    losses.append(f"was {'compressed' if before == image.size else change} to fit the API's limits")
    if media_type != "image/jpeg":  # Screenshots stay sharp.
        image.save(lossless := io.BytesIO(), "PNG")
        if lossless.tell() <= max_bytes:
            return Fitted(lossless.getvalue(), "image/png", losses)
    flat = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    flat.save(lossy := io.BytesIO(), "JPEG", quality=90)
    return Fitted(lossy.getvalue(), "image/jpeg", losses)


def _in_smooth_tones(image: "Image.Image") -> "Image.Image":
    """Pillow shrinks a palette by dropping pixels, thin lines too, and clips 16 bits to white."""
    if image.mode == "I;16":
        return image.point(lambda tone: tone / 256).convert("L")
    if image.mode in ("1", "P"):
        return image.convert("L" if image.mode == "1" else "RGBA")
    return image
