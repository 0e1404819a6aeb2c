"""Reading `config.toml`: settings at the top, and named bundles under `[presets.NAME]`."""

import re
import tomllib
from collections.abc import Iterator
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from turnkeep.core import paths
from turnkeep.core.errors import ConfigError, suggest
from turnkeep.core.inputs import decode_named
from turnkeep.core.secrets import Secret
from turnkeep.core.settings import Layer
from turnkeep.util.decoding import Decoded
from turnkeep.util.jsonio import Json
from turnkeep.util.limits import MIB, read_within

if TYPE_CHECKING:  # The gateway reads the file too, and has no use for all that this imports.
    from turnkeep.core.config import Schema

DEFAULT_PRESET = "default"
"""Stands for the preset that the file's own `preset` key names, or for none."""
_SECRET_SETTING = re.compile(r"(^|[_-])(key|token|secret|authorization)s?$", re.IGNORECASE)
PERMISSION_KEYS = ("mode", "allow", "deny", "sandbox_read", "sandbox_write")
_OTHER_TABLES = ("app", "gateway", *PERMISSION_KEYS)
_MAX_BYTES = MIB
_MAX_KEY_PARTS = 32
# For a dotted key, tomllib needs time and memory that grow with the square of its parts.
_KEY_PART = r"""\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_LONG_KEY = re.compile(f"(?:{_KEY_PART}){{{_MAX_KEY_PARTS}}}")
_decode_once = lru_cache(maxsize=1)(decode_named)  # So that a guess is told once.


def read() -> Decoded:
    """The file's text, with its line ends as they were saved."""
    path = paths.config_file()
    try:
        data = read_within(path, _MAX_BYTES)
    except FileNotFoundError:
        return Decoded("", "utf_8")
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    if data is None:
        raise ConfigError(f"{path} is over {_MAX_BYTES // MIB} MiB. Is it the right file?")
    return _decode_once(data, path)


def parse(text: str | None = None) -> dict[str, Any]:
    """The file's tables, or those of a text that is to take its place."""
    text = read().text if text is None else text
    try:
        if not _LONG_KEY.search(text):
            return tomllib.loads(text)
        problem = f"a key has more than {_MAX_KEY_PARTS} dotted parts"
    except RecursionError:
        problem = "it nests too deeply"
    except ValueError as error:
        problem = str(error)
    del text
    # Out here, it has no context that holds the file and its keys.
    raise ConfigError(f"{paths.config_file()} is not valid TOML: {problem}.")


def presets(tables: Json) -> dict[str, Json]:
    found: dict[str, Json] = tables.get("presets", {})
    is_sound = isinstance(found, dict) and all(isinstance(each, dict) for each in found.values())
    if not is_sound or isinstance(tables.get("preset"), dict):
        raise ConfigError(f"In {paths.config_file()}, write each preset as [presets.NAME].")
    return found


def layers(schema: "Schema", preset: str | None, tables: Json | None = None) -> list[Layer]:
    """The file's top level, then the preset, if any. The values are checked in place."""
    top = parse() if tables is None else tables
    known = presets(top)
    unused = [*_credentials({name: top.pop(name, None) for name in ("presets", *_OTHER_TABLES)})]
    found = [_layer(schema, "config.toml", top)._replace(unused=unused)]
    usual = top.pop("preset", DEFAULT_PRESET)
    name = usual if preset == DEFAULT_PRESET else preset
    if name in known:
        if "preset" in known[name]:
            raise ConfigError(
                f"In {paths.config_file()}, the line `preset = ...` is inside [presets.{name}]. "
                "Move it to the top of the file."
            )
        found.append(_layer(schema, f"preset {name}", known[name]))
    elif name not in (None, DEFAULT_PRESET):
        raise ConfigError(f"{paths.config_file()} has no preset {name!r}. {suggest(name, known)}")
    return found


def _credentials(table: Json, is_secret: bool = False) -> Iterator[Json]:
    """Of every preset, connector and upstream: each key, and each name of a key's variable."""
    for name, value in table.items():
        holds_secrets = is_secret or bool(_SECRET_SETTING.search(name))
        for each in value if isinstance(value, list) else [value]:
            if isinstance(each, dict):
                yield from _credentials(each, holds_secrets and name.endswith("s"))
            elif isinstance(each, str) and name.endswith("_env"):
                yield {name: each}
            elif isinstance(each, str) and holds_secrets:
                yield {name: Secret(each.strip())}


def _layer(schema: "Schema", source: str, values: Json) -> Layer:
    try:
        return Layer(source, schema.check(values))
    except ConfigError as error:
        where = "" if source == "config.toml" else f"{source} of "
        raise ConfigError(f"{error} (In {where}{paths.config_file()}.)") from None
