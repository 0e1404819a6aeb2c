"""Which servers there are, from a `.mcp.json` or the same mapping in Python."""

import base64
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

import msgspec

from turnkeep.core import paths
from turnkeep.core.errors import ConfigError
from turnkeep.core.inputs import decode_named, read_named_file
from turnkeep.core.secrets import Secret
from turnkeep.util.jsonio import clean
from turnkeep.util.limits import MIB

_MAX_BYTES = MIB
_MAX_SERVERS = 100
_VARIABLE = re.compile(r"\$\{(?:env:)?(\w+)(?::-([^{}]*))?\}")
_SECRET_NAME = re.compile(
    r"key|token|secret|passw|auth(?!or\b)|cookie|credential|(\b|_)(pat|pass|pwd|sig)$",
    re.IGNORECASE,
)
_PUBLIC_NAME = re.compile(r"[\W_](file|path|dir|ur[il]|mode|type|method|id|name)$", re.IGNORECASE)
_TOKEN = re.compile(r"(?=.*\d)(?=.*[a-zA-Z])(?=.*[^\W_]{12})[\w+=-]{20,}", re.ASCII)
_URL = re.compile(r"[\w+]+://")
_HTTP = ("http", "streamablehttp")
_SHAPE = 'Write {"mcpServers": {"NAME": {"command": "...", "args": []}}}, or give a "url".'


class Server(msgspec.Struct, kw_only=True):
    """Other clients keep keys of their own in the same file, so unknown ones are passed over."""

    name: str
    type: str = ""
    command: str = ""
    args: list[str] = []
    env: dict[str, str] = {}
    cwd: str = ""
    url: str = ""
    headers: dict[str, str] = {}

    def __repr__(self) -> str:
        return f"Server({self.name!r})"

    @property
    def secrets(self) -> list[Secret]:
        """Kept out of errors, logs and the shell, so a value such as PATH's must not be one."""
        flags = [*pairwise(["", *self.args])]
        flags += [
            (a, b) for arg in self.args for a, _, b in [re.split("([=:]|$)", arg, maxsplit=1)]
        ]
        named = [("", self.url), *self.env.items(), *self.headers.items()]
        named += [(a, b.strip()) for a, b in flags if _URL.match(b) or _is_secret_flag(a, b)]
        found = {part for name, value in named for part in _secrets_in(name, value)}
        # A password such as "postgres" is a word, which results need.
        kept = (each for each in found if len(each) >= 12 or not each.isalpha())
        return [Secret(each) for each in sorted(kept, key=lambda each: (-len(each), each))]


def _is_secret_flag(flag: str, value: str) -> bool:
    """As in `--api-key VALUE`, `TOKEN=VALUE` and `Authorization: VALUE`."""
    is_name = re.fullmatch(r"-[\w-]+|[A-Z][\w-]*", flag)
    return bool(is_name and _SECRET_NAME.search(flag) and not value.startswith("-"))


def _secrets_in(name: str, value: str) -> Iterator[str]:
    if _URL.match(value):
        with suppress(ValueError):
            url = urlsplit(value)
            parts = [("password", url.password or ""), *parse_qsl(url.query)]
            parts += [("", each) for each in (url.username or "", *url.path.split("/"))]
            if found := [each for pair in parts for each in _secrets_in(*pair) if each]:
                yield from (value, *found, *map(unquote, found))
            elif (
                url.password is None and _SECRET_NAME.search(name) and not _PUBLIC_NAME.search(name)
            ):
                yield value
    elif not _PUBLIC_NAME.search(name) and (_SECRET_NAME.search(name) or _TOKEN.fullmatch(value)):
        yield value
        yield from value.split()[1:]
        if "cookie" in name.lower():
            yield from re.findall(r"=([^;\s]+)", value)
        if value.startswith("Basic "):
            with suppress(ValueError):
                yield base64.b64decode(value[6:]).decode().partition(":")[2]
    elif value.startswith("Bearer "):
        yield value[7:]


def read_file(path: Path) -> bytes:
    return read_named_file(path, _MAX_BYTES)


def from_file(path: Path, data: bytes) -> list[Server]:
    """Its servers run in the file's folder, so relative paths mean the same from anywhere."""
    text = decode_named(data, path).text
    try:
        top = json.loads(text)
        if not isinstance(top, dict) or not _lowered(top).keys() & {"mcpservers", "servers"}:
            raise ConfigError(f"There is no mcpServers key. {_SHAPE}")
        return from_mapping(top, path.absolute().parent)
    except (ValueError, RecursionError) as error:
        problem = f"It is not valid JSON: {error}."
    except ConfigError as error:
        problem = str(error)
    raise ConfigError(f"Cannot use {path}. {problem}")


def from_mapping(given: Mapping[str, Any], folder: Path) -> list[Server]:
    top = _lowered(given)
    entries = top.get("mcpservers", top.get("servers", given))
    if not isinstance(entries, Mapping) or not all(
        isinstance(e, Mapping) for e in entries.values()
    ):
        raise ConfigError(f"Each server must be an object, under its name. {_SHAPE}")
    if len(entries) > _MAX_SERVERS:
        raise ConfigError(f"There are over {_MAX_SERVERS} servers. Leave some out.")
    servers = []
    for name, entry in entries.items():
        fields = _lowered(entry)
        if fields.get("disabled") in (None, False) and fields.get("enabled") in (None, True):
            try:
                servers.append(_server(name, fields, folder))
            except ValueError as error:
                raise ConfigError(f"MCP server {name!r}: {str(error).rstrip('.')}.") from None
    return servers


def _server(name: str, fields: dict[str, Any], folder: Path) -> Server:
    given = {key: _expanded(fields[key]) for key in Server.__struct_fields__ if key in fields}
    server = msgspec.convert(clean(given | {"name": name}), Server)
    server.command, server.url = server.command.strip(), server.url.strip()
    kind = re.sub(r"[\W_]", "", server.type.lower())
    if kind not in ("", "stdio", *_HTTP):
        raise ValueError(f'type {server.type!r} is not supported. Use "stdio" or "http"')
    if bool(server.command) == bool(server.url) or (kind and (kind in _HTTP) != bool(server.url)):
        raise ValueError('give either a "command" (type stdio) or a "url" (type http)')
    if server.url and urlsplit(server.url).scheme not in ("http", "https"):
        raise ValueError("write its url whole, such as http://localhost:8000/mcp")
    server.headers = {key: value.strip() for key, value in server.headers.items()}
    if not all(text.isascii() and text.isprintable() for text in server.headers.values()):
        raise ValueError("a header holds a line break or a character that it cannot carry")
    server.command = os.path.expanduser(server.command)  # noqa: PTH111 - Path would drop a "./".
    server.cwd = str(folder / paths.expanded(server.cwd))
    return server


def _lowered(mapping: Mapping[str, Any]) -> dict[str, Any]:
    return {str(key).strip().lower(): value for key, value in mapping.items() if value is not None}


def _expanded(value: Any, *, nested: bool = False) -> Any:
    """With each ${NAME} and ${NAME:-default} filled in, and a port or a flag as text."""
    if isinstance(value, str | Path):
        return _VARIABLE.sub(_variable, str(value))
    if nested:
        return json.dumps(value) if isinstance(value, int | float) else value
    if isinstance(value, Mapping):
        return {key: _expanded(item, nested=True) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_expanded(item, nested=True) for item in value]
    return value


def _variable(found: re.Match[str]) -> str:
    name, default = found.groups()
    if default is None and name not in os.environ:
        raise ValueError(f"the variable {name} is not set. Set it, or write ${{{name}:-default}}")
    return os.environ.get(name) or default or ""
