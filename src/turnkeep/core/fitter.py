"""An attachment as parts, checked and fitted."""

import base64
from collections.abc import Iterable
from itertools import chain
from typing import Any

from turnkeep.core import images
from turnkeep.core.attachments import Attachment
from turnkeep.core.errors import ConfigError
from turnkeep.core.messages import Draft, Native
from turnkeep.core.parts import IMAGE_TYPES, PDF, as_blocks, describe, media_type_of, text_block
from turnkeep.util.decoding import NotText, decode
from turnkeep.util.jsonio import Json
from turnkeep.util.limits import MIB

_MAX_DOCUMENT_BYTES = 64 * MIB


class Fitter:
    """Makes the blocks of one message, and keeps what there is to tell of them."""

    def __init__(self, message: Draft) -> None:
        given = message["metadata"].pop("attachments", None) or []
        self._attached = [each for each in given if isinstance(each, Attachment)]
        self._is_result = message["role"] == "tool"
        self._made_from: dict[int, Attachment] = {}
        self._notices: list[str] = []
        """For the user."""
        self._notes: list[str] = []
        """The texts that stand beside the blocks, for the model."""

    def added_to(self, content: Any) -> Any:
        """The message's content with its attachments: before a prompt, and after a result."""
        fitted = [*map(self._for_result if self._is_result else self._for_prompt, self._attached)]
        self._made_from = {id(b[0]): each for b, each in zip(fitted, self._attached, strict=True)}
        if self._is_result and (fitted or isinstance(content, list)):
            return [*chain(*map(self._for_result, as_blocks(content or None)), *fitted)]
        return [*chain(*fitted), *content] if fitted else content

    def metadata(self, media: Iterable[Native]) -> Json:
        """What to store beside the message, given all its images and documents."""
        meta = {
            "asset_notes": not self._is_result and "\n\n".join(self._notes),
            "notices": self._notices,
            "assets": [describe(each, self._made_from.get(id(each))) for each in media],
        }
        return {key: value for key, value in meta.items() if value}

    def _for_prompt(self, attachment: Attachment) -> list[Native]:
        try:
            return self._blocks(attachment)
        except ValueError as error:
            name = attachment.name or "these bytes"
            raise ConfigError(f"Cannot attach {name}: {error}.") from None

    def _for_result(self, given: Attachment | Native) -> list[Native]:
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
        return [_document(encoded(data, PDF) if is_pdf else self._text(data, name), name)]

    def _image(self, data: bytes, name: str | None) -> list[Native]:
        data, media_type, losses = images.fit(data)
        notes = [self._note(f"{name or 'The image'} {loss}.") for loss in losses]
        return [{"type": "image", "source": encoded(data, media_type)}, *notes]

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
            self._notices.append(f"{name or 'An attachment'} {decoded.caveat}.")
        text = decoded.text.replace("\r\n", "\n")
        return {"type": "text", "media_type": "text/plain", "data": text}

    def _note(self, sentence: str) -> Native:
        self._notices.append(sentence)
        self._notes.append(f"[{sentence}]")
        return text_block(self._notes[-1])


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


def encoded(data: bytes, media_type: str) -> Native:
    return {"type": "base64", "media_type": media_type, "data": base64.b64encode(data).decode()}
