"""An editor's prompt as text and attachments."""

import base64
from collections.abc import Iterable
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

from acp import schema

from turnkeep import Attachment, ConfigError


def read(blocks: Iterable[Any]) -> tuple[str, list[Attachment]]:
    """A link is only named. The model may read it with its tools, under the user's rules."""
    words, attachments = [], []
    for block in blocks:
        match block:
            case schema.TextContentBlock(text=text):
                words.append(text)
            case schema.ResourceContentBlock(uri=uri):
                words.append(_place(uri))
            case schema.ImageContentBlock(data=data):
                attachments.append(Attachment(data=_decoded(data)))
            case schema.EmbeddedResourceContentBlock(resource=resource):
                words.append(name := _place(resource.uri))
                if isinstance(resource, schema.BlobResourceContents):
                    attachments.append(Attachment(name, _decoded(resource.blob)))
                elif resource.text.strip():
                    attachments.append(Attachment(name, resource.text.encode(errors="replace")))
            case _:
                raise ConfigError(f"A prompt cannot hold {block.type}. Send text, images or files.")
    return "\n".join(words), attachments


def _place(uri: str) -> str:
    """A file's path, with the lines that a selection names."""
    if not uri.startswith("file:///"):
        return uri
    parts = urlsplit(uri)
    return url2pathname(parts.path) + (f"#{parts.fragment}" if parts.fragment else "")


def _decoded(data: str) -> bytes:
    try:
        return base64.b64decode(data)
    except ValueError:
        raise ConfigError("An image or a file of the prompt is not in base64.") from None
