"""An attachment as a native block, checked and fitted."""

import base64
from contextlib import suppress

from anthropic_plugins.blocks import text_block
from anthropic_plugins.extensions.attachments import images
from turnkeep.core.attachments import Attachment
from turnkeep.core.errors import ConfigError
from turnkeep.core.limits import MIB
from turnkeep.core.messages import Native

_MOST_DOCUMENT_BYTES = 64 * MIB


def prompt_block(attachment: Attachment) -> Native:
    try:
        return _block(attachment)
    except ValueError as error:
        raise ConfigError(f"Cannot attach {attachment.name or 'these bytes'}: {error}.") from None


def result_block(given: Attachment | Native) -> Native:
    """The tool has run, so what cannot be sent becomes a note that the model can act on."""
    try:
        if isinstance(given, Attachment):
            return _block(given)
        source = given.get("source")
        if given["type"] == "image" and isinstance(source, dict) and source.get("type") == "base64":
            return _block(
                Attachment(data=base64.b64decode(source.get("data", ""))), only_images=True
            )
    except (ValueError, TypeError) as error:
        return text_block(f"[An attachment was left out: {error}]")
    return given


def _block(attachment: Attachment, *, only_images: bool = False) -> Native:
    name, data = attachment.name, attachment.data
    if remote := attachment.remote:
        if not remote.media_type.startswith(("image/", "application/pdf", "text/plain")):
            return {"type": "container_upload", "file_id": remote.id}  # For code execution to read.
        return _with_source(
            {"type": "file", "file_id": remote.id}, name, remote.media_type.startswith("image/")
        )
    if attachment.url:
        return _with_source(
            {"type": "url", "url": attachment.url}, name, not (name or "").lower().endswith(".pdf")
        )
    if not data:
        raise ValueError("it is empty")
    if only_images or images.media_type_of(data):
        return _with_source(_encoded(*images.fit(data)), name, is_image=True)
    if len(data) > _MOST_DOCUMENT_BYTES:
        raise ValueError(f"it is over {_MOST_DOCUMENT_BYTES // MIB} MiB")
    if data.startswith(b"%PDF-"):
        return _with_source(_encoded(data, "application/pdf"), name, is_image=False)
    with suppress(UnicodeDecodeError):
        if "\0" not in (text := data.decode("utf-8-sig").replace("\r\n", "\n")) and text.strip():
            return _with_source(
                {"type": "text", "media_type": "text/plain", "data": text}, name, is_image=False
            )
    raise ValueError(
        "it is not a JPEG, PNG, GIF or WebP image, a PDF, or UTF-8 text. Convert it first"
    )


def _encoded(data: bytes, media_type: str) -> Native:
    return {"type": "base64", "media_type": media_type, "data": base64.b64encode(data).decode()}


def _with_source(source: Native, name: str | None, is_image: bool) -> Native:
    if is_image:
        return {"type": "image", "source": source}
    return {"type": "document", "source": source} | ({"title": name} if name else {})
