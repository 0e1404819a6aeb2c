"""The input of `turnkeep map`. All of it is checked before the first request."""

from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from turnkeep.app.file_names import path_or_url
from turnkeep.core.errors import ConfigError, suggest
from turnkeep.core.jsonio import Json, loads
from turnkeep.core.limits import MAX_PROMPT_BYTES, MIB

_FIELDS = ("key", "id", "prompt", "attachments")
_EXAMPLE = 'Each line is "a prompt in quotes", or {"key": "a", "prompt": "..."}.'


def read_prompts(source: BinaryIO) -> dict[str | int, Json]:
    """A line with no key gets its place among the prompts, from 1, whatever is blank between."""
    name = getattr(source, "name", "<stdin>")
    folder = Path(name).parent if Path(str(name)).is_file() else Path()
    prompts: dict[str | int, Json] = {}
    for number, data in enumerate(iter(partial(source.readline, MAX_PROMPT_BYTES + 1), b""), 1):
        try:
            if (fields := _fields(data)) is None:
                continue
            key = fields.get("key", fields.get("id", len(prompts) + 1))
            if not isinstance(key, str | int) or isinstance(key, bool):
                raise ValueError("a key is a string or a whole number.")
            if key in prompts:
                raise ValueError(f"the key {key!r:.80} was used before. Give each line its own.")
            attachments = [_located(each, folder) for each in fields.get("attachments") or ()]
            prompts[key] = {"prompt": fields.get("prompt") or "", "attachments": attachments}
        except ValueError as error:
            raise ConfigError(f"{name}, line {number}: {error}") from None
    if not prompts:
        raise ConfigError(f"{name} holds no prompts. {_EXAMPLE}")
    return prompts


def _fields(data: bytes) -> Json | None:
    if len(data) > MAX_PROMPT_BYTES:
        raise ValueError(f"it is over {MAX_PROMPT_BYTES // MIB} MiB.")
    try:
        text = data.decode("utf-8-sig").strip()
        value = loads(text) if text else None
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8 text. Save the file as UTF-8.") from None
    except ValueError as error:
        cause = getattr(error, "msg", error)
        raise ValueError(f"it is not one JSON value ({cause}). {_EXAMPLE}") from None
    if not text:
        return None
    if not isinstance(value, str | dict):
        raise ValueError(f"it is neither a string nor an object. {_EXAMPLE}")
    fields: Json = {"prompt": value} if isinstance(value, str) else value
    for unknown in sorted(fields.keys() - _FIELDS):
        raise ValueError(f"there is no field {unknown!r:.80}. {suggest(unknown, _FIELDS)}")
    if not isinstance(fields.get("attachments"), list | None):
        raise ValueError("attachments is a list of paths and URLs.")
    if not isinstance(fields.get("prompt"), str | None):
        raise ValueError("prompt is a string.")
    if not (fields.get("prompt") or "").strip() and not fields.get("attachments"):
        raise ValueError("it has no prompt.")
    return fields


def _located(given: Any, folder: Path) -> Path | str:
    if not isinstance(given, str) or not given.isprintable():
        raise ValueError("an attachment is a path or a URL, as a string.")
    return path_or_url(given, folder)
