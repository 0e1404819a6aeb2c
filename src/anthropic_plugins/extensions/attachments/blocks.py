"""An attachment as a native block, checked and fitted."""

import base64
from contextlib import suppress

from anthropic_plugins.blocks import text_block
from anthropic_plugins.extensions.attachments import images
from anthropic_plugins.media import IMAGE_TYPES, PDF, media_type_of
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
            return _image(base64.b64decode(source.get("data", "")))
    except (ValueError, TypeError) as error:
        return text_block(f"[An attachment was left out: {error}]")
    return given


def _block(attachment: Attachment) -> Native:
    name = attachment.name
    if remote := attachment.remote:
        source = {"type": "file", "file_id": remote.id}
        if remote.media_type in IMAGE_TYPES:
            return {"type": "image", "source": source}
        if remote.media_type.startswith((PDF, "text/plain")):
            return _document(source, name)
        return {"type": "container_upload", "file_id": remote.id}  # For code execution to read.
    if attachment.url:
        source = {"type": "url", "url": attachment.url}
        is_pdf = (name or "").lower().endswith(".pdf")
        return _document(source, name) if is_pdf else {"type": "image", "source": source}
    if not (data := attachment.data):
        raise ValueError("it is empty")
    return _image(data) if media_type_of(data) in IMAGE_TYPES else _document(_source(data), name)


def _image(data: bytes) -> Native:
    return {"type": "image", "source": _encoded(*images.fit(data))}


def _document(source: Native, name: str | None) -> Native:
    return {"type": "document", "source": source} | ({"title": name} if name else {})


def _source(document: bytes) -> Native:
    if len(document) > _MOST_DOCUMENT_BYTES:
        raise ValueError(f"it is over {_MOST_DOCUMENT_BYTES // MIB} MiB")
    if media_type_of(document) == PDF:
        return _encoded(document, PDF)
    with suppress(UnicodeDecodeError):
        text = document.decode("utf-8-sig").replace("\r\n", "\n")
        if not text.strip():
            raise ValueError("it is empty")
        if "\0" not in text:
            return {"type": "text", "media_type": "text/plain", "data": text}
    raise ValueError(
        "it is not a JPEG, PNG, GIF or WebP image, a PDF, or UTF-8 text. Convert it first"
    )


def _encoded(data: bytes, media_type: str) -> Native:
    return {"type": "base64", "media_type": media_type, "data": base64.b64encode(data).decode()}
