"""An attachment as native blocks: checked, and shrunk to what the API takes."""

import base64
import io
import struct
from contextlib import suppress
from importlib.util import find_spec
from typing import TYPE_CHECKING, NamedTuple

from anthropic_plugins.content.blocks import (
    IMAGE_TYPES,
    PDF,
    media_blocks,
    media_type_of,
    text_block,
)
from turnkeep.core.attachments import Attachment
from turnkeep.core.errors import ConfigError
from turnkeep.core.events import NoticeEvent
from turnkeep.core.messages import Native
from turnkeep.core.plugins import RequestState
from turnkeep.util.decoding import NotText, decode
from turnkeep.util.limits import MIB

_MAX_DOCUMENT_BYTES = 64 * MIB
SMALL_IMAGE_PLATFORMS = ("aws.bedrock", "gcp.vertex_ai")
_MAX_CLOUD_IMAGE_BYTES = 5 * MIB
if TYPE_CHECKING:
    from PIL import Image

_MAX_IMAGE_BYTES = 10 * MIB
# The API takes larger ones until a conversation holds twenty images, and then refuses them all.
_MAX_SIDE_PIXELS = 2000


class Fitter:
    """Makes the blocks of one message, and keeps what there is to tell of them."""

    def __init__(self) -> None:
        self.notices: list[str] = []
        """For the user."""
        self.notes: list[str] = []
        """The texts that stand beside the blocks, for the model."""

    def for_prompt(self, attachment: Attachment) -> list[Native]:
        try:
            return self._blocks(attachment)
        except ValueError as error:
            name = attachment.name or "these bytes"
            raise ConfigError(f"Cannot attach {name}: {error}.") from None

    def for_result(self, given: Attachment | Native) -> list[Native]:
        """The tool has run, so what cannot be sent becomes a note that the model can act on."""
        name = given.name if isinstance(given, Attachment) else None
        try:
            if isinstance(given, Attachment):
                return self._blocks(given)
            match given:
                case {"type": "image", "source": {"type": "base64"} as source}:
                    return self._image(base64.b64decode(source.get("data", "")), None)
        except (ValueError, TypeError) as error:
            return [self._note(f"{name or 'An attachment'} was left out: {error}.")]
        return [given]

    def _blocks(self, attachment: Attachment) -> list[Native]:
        name, data = attachment.name, attachment.data
        if data is None:
            return [_reference(attachment)]
        if media_type_of(data) in IMAGE_TYPES:
            return self._image(data, name)
        if len(data) > _MAX_DOCUMENT_BYTES:
            raise ValueError(f"it is over {_MAX_DOCUMENT_BYTES // MIB} MiB")
        is_pdf = media_type_of(data) == PDF
        return [_document(_encoded(data, PDF) if is_pdf else self._text(data, name), name)]

    def _image(self, data: bytes, name: str | None) -> list[Native]:
        data, media_type, losses = _fit_image(data)
        notes = [self._note(f"{name or 'The image'} {loss}.") for loss in losses]
        return [{"type": "image", "source": _encoded(data, media_type)}, *notes]

    def _text(self, data: bytes, name: str | None) -> Native:
        try:
            decoded = decode(data)
        except NotText as error:
            raise ValueError(
                f"{error}. Convert anything else to PDF, JPEG, PNG, GIF or WebP"
            ) from None
        if not decoded.text.strip():
            raise ValueError("it is empty")
        if decoded.caveat:
            self.notices.append(f"{name or 'An attachment'} {decoded.caveat}.")
        text = decoded.text.replace("\r\n", "\n")
        return {"type": "text", "media_type": "text/plain", "data": text}

    def _note(self, sentence: str) -> Native:
        self.notices.append(sentence)
        self.notes.append(f"[{sentence}]")
        return text_block(self.notes[-1])


def _reference(attachment: Attachment) -> Native:
    name = attachment.name
    if remote := attachment.remote:
        source: Native = {"type": "file", "file_id": remote.id}
        if remote.media_type in IMAGE_TYPES:
            return {"type": "image", "source": source}
        if remote.media_type.startswith((PDF, "text/plain")):
            return _document(source, name)
        return {"type": "container_upload", "file_id": remote.id}  # For code execution to read.
    source = {"type": "url", "url": attachment.url}
    is_pdf = (name or "").lower().endswith(".pdf")
    return _document(source, name) if is_pdf else {"type": "image", "source": source}


def _document(source: Native, name: str | None) -> Native:
    return {"type": "document", "source": source} | ({"title": name} if name else {})


def _encoded(data: bytes, media_type: str) -> Native:
    return {"type": "base64", "media_type": media_type, "data": base64.b64encode(data).decode()}


def fit_for_cloud(state: RequestState) -> None:
    """Bedrock and Vertex take smaller images than are stored, so they get smaller copies."""
    messages = state["request"]["payload"]["messages"]
    for at, message in enumerate(messages):
        if any(map(_is_too_large, media_blocks(message["content"]))):
            messages[at] = message | {"content": _fitted(state, message["content"])}


def _is_too_large(block: Native) -> bool:
    source = block.get("source") if block["type"] == "image" else None
    return isinstance(source, dict) and len(str(source.get("data"))) > _MAX_CLOUD_IMAGE_BYTES


def _fitted(state: RequestState, content: list[Native]) -> list[Native]:
    blocks = []
    for block in content:
        if block["type"] == "tool_result" and isinstance(block.get("content"), list):
            blocks.append(block | {"content": _fitted(state, block["content"])})
        elif _is_too_large(block):
            copies, data = state["cache"].setdefault("smaller_images", {}), block["source"]["data"]
            if data not in copies:
                copies[data] = _smaller(state, block)
            blocks += copies[data]
        else:
            blocks.append(block)
    return blocks


def _smaller(state: RequestState, image: Native) -> list[Native]:
    history = state["history"]
    try:
        fitted = _fit_image(base64.b64decode(image["source"]["data"]), _MAX_CLOUD_IMAGE_BYTES)
    except ValueError as error:
        if image in media_blocks(history.entries[history.last_prompt].message["content"]):
            raise ConfigError(f"Cannot send the image to this cloud: {error}.") from None
        words, blocks = f"An image was left out: {error}.", []
    else:
        words = "An image was compressed to fit this cloud's limit of 5 MB."
        blocks = [image | {"source": _encoded(fitted.data, fitted.media_type)}]
    state["notices"].append(NoticeEvent("attachment", words))
    return [*blocks, text_block(f"[{words}]")]


class _Fitted(NamedTuple):
    data: bytes
    media_type: str
    losses: list[str]
    """Each ends a sentence that begins with the image's name."""


def _fit_image(data: bytes, max_encoded_bytes: int = _MAX_IMAGE_BYTES) -> _Fitted:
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
    return _Fitted(data, media_type, [])


def _fit_with_pillow(data: bytes, media_type: str, max_bytes: int) -> _Fitted:
    from PIL import Image, ImageOps

    try:
        with Image.open(io.BytesIO(data)) as opened:
            # The API reads one frame. A JPEG's second one is a camera's preview or depth map.
            is_animated = media_type != "image/jpeg" and getattr(opened, "is_animated", False)
            losses = ["is animated, and the model sees only its first frame"] if is_animated else []
            if len(data) <= max_bytes and max(opened.size) <= _MAX_SIDE_PIXELS:
                opened.load()
                return _Fitted(data, media_type, losses)
            before = opened.size
            image = _in_smooth_tones(opened)
            image.thumbnail((_MAX_SIDE_PIXELS, _MAX_SIDE_PIXELS), Image.Resampling.LANCZOS)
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
            return _Fitted(lossless.getvalue(), "image/png", losses)
    flat = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    flat.save(lossy := io.BytesIO(), "JPEG", quality=90)
    return _Fitted(lossy.getvalue(), "image/jpeg", losses)


def _in_smooth_tones(image: "Image.Image") -> "Image.Image":
    """Pillow shrinks a palette by dropping pixels, thin lines too, and clips 16 bits to white."""
    if image.mode == "I;16":
        return image.point(lambda tone: tone / 256).convert("L")
    if image.mode in ("1", "P"):
        return image.convert("L" if image.mode == "1" else "RGBA")
    return image
