"""What can go with a prompt. No URL is fetched, and no file is read unless the program names it."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from turnkeep.core.errors import ConfigError
from turnkeep.core.secrets import Secret, redact_content
from turnkeep.util.decoding import NotText, decode
from turnkeep.util.jsonio import clean_text
from turnkeep.util.limits import MAX_PROMPT_BYTES, MIB, read_within

_BYTES = (bytes, bytearray, memoryview)


@dataclass(frozen=True, slots=True)
class RemoteFile:
    """A file that was uploaded to an endpoint. `signer` says which endpoints can read it."""

    id: str
    media_type: str
    name: str
    signer: str


@dataclass(frozen=True, slots=True)
class Attachment:
    """Exactly one of `data`, `url` and `remote` is set. A tool may return one too."""

    name: str | None = None
    data: bytes | None = field(default=None, repr=False)
    url: str | None = None
    remote: RemoteFile | None = None


AttachmentLike = os.PathLike[str] | bytes | bytearray | memoryview | str | RemoteFile | Attachment


def load(given: AttachmentLike) -> Attachment:
    """A string is never taken for a file's name: strings come from users and models."""
    if isinstance(given, Attachment):
        return _checked(given)
    if isinstance(given, RemoteFile):
        return _checked(Attachment(given.name, remote=given))
    if isinstance(given, _BYTES):
        return _checked(Attachment(data=bytes(given)))
    if isinstance(given, os.PathLike):
        return _checked(_read(Path(os.fsdecode(given))))
    if _is_url(given):
        return Attachment(re.split("[?#]", given)[0].rpartition("/")[2] or None, url=given)
    raise ConfigError(
        "An attachment is a pathlib.Path, bytes or an http(s) URL. A string is never taken for "
        "the name of a file: write Path(name)."
    )


def load_redacted(given: AttachmentLike, secrets: Sequence[Secret]) -> Attachment:
    """A key can come along in a log or an .env file. What is not text is left alone."""
    loaded = load(given)
    with suppress(NotText):
        text, encoding = decode(loaded.data or b"")
        if (redacted := redact_content(text, secrets)) != text:
            return replace(loaded, data=redacted.encode(encoding))
    return loaded


def _is_url(value: object) -> bool:
    is_text = isinstance(value, str) and value.isprintable()
    return is_text and str(value).lower().startswith(("http://", "https://"))


def _checked(given: Attachment) -> Attachment:
    name, data, url, remote = given.name, given.data, given.url, given.remote
    has_one = sum(each is not None for each in (data, url, remote)) == 1
    if not has_one or not (isinstance(data, _BYTES) or _is_url(url) or type(remote) is RemoteFile):
        raise ConfigError("An Attachment has one of data (bytes), url (http or https) and remote.")
    if not isinstance(name, str | None):
        raise ConfigError("An attachment's name is a string.")
    if data is not None and len(data := bytes(data)) > MAX_PROMPT_BYTES:
        raise ConfigError(
            f"Cannot attach {name or 'it'}: it is over {MAX_PROMPT_BYTES // MIB} MiB."
        )
    return Attachment(name and clean_text(name), data, url, remote)


def _read(path: Path) -> Attachment:
    try:
        if path.exists() and not path.is_file():
            raise ConfigError(f"Cannot attach {path}: it is not a regular file.")
        data = read_within(path, MAX_PROMPT_BYTES)
    except OSError as error:
        raise ConfigError(f"Cannot attach {path}: {error.strerror}.") from None
    except ValueError:
        raise ConfigError(f"Cannot attach {str(path)!r}: no file can have that name.") from None
    if data is None:
        raise ConfigError(f"Cannot attach {path}: it is over {MAX_PROMPT_BYTES // MIB} MiB.")
    return Attachment(path.name, data)
