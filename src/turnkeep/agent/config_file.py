"""Reading `config.toml`: settings at the top, and named bundles under `[presets.NAME]`."""

import tomllib
from typing import Any

from turnkeep.core import paths
from turnkeep.core.config import Level, Schema
from turnkeep.core.errors import ConfigError, suggest
from turnkeep.core.jsonio import Json

DEFAULT_PRESET = "default"
"""Stands for the preset that the file's own `preset` key names, or for none."""
_OTHER_TABLES = ("app", "gateway")


def read_text() -> str:
    path = paths.config_file()
    try:
        return path.read_text("utf-8-sig")
    except FileNotFoundError:
        return ""
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None


def levels(schema: Schema, preset: str) -> list[Level]:
    """The file's top level, then the preset."""
    top = parse()
    presets = top.pop("presets", {})
    for name in _OTHER_TABLES:
        top.pop(name, None)
    if not isinstance(presets, dict) or not all(isinstance(p, dict) for p in presets.values()):
        raise ConfigError(f"In {paths.config_file()}, write each preset as [presets.NAME].")
    found = [_level(schema, "config.toml", top)]
    name = top.pop("preset", preset) if preset == DEFAULT_PRESET else preset
    if name in presets:
        found.append(_level(schema, f"preset {name}", presets[name]))
    elif name != DEFAULT_PRESET:
        raise ConfigError(f"{paths.config_file()} has no preset {name!r}. {suggest(name, presets)}")
    return found


def parse() -> dict[str, Any]:
    try:
        return tomllib.loads(read_text())
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        problem = str(error)
    raise ConfigError(f"{paths.config_file()} is not valid TOML: {problem}.")


def _level(schema: Schema, source: str, values: Json) -> Level:
    try:
        return Level(source, schema.check(values))
    except ConfigError as error:
        raise ConfigError(f"{error} (In {source}, {paths.config_file()}.)") from None
