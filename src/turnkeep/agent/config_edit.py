"""Changing `config.toml`, with all else in it left as its owner wrote it."""

import logging
import re
import tomllib
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from turnkeep.core import config_file, paths
from turnkeep.core.config import Schema
from turnkeep.core.errors import ConfigError, suggest
from turnkeep.core.registry import Registry
from turnkeep.core.secrets import Secret
from turnkeep.core.settings import Config, Layer
from turnkeep.util.decoding import NotText, decode
from turnkeep.util.jsonio import Json

# tomlkit's time grows with the square of their number: 1,500 take it half a minute.
_MAX_DOTTED_KEYS = 250
_DOTTED_KEY = re.compile(r"^[^\n=.#\[]*+\.[^\n=]*+=", re.MULTILINE)

log = logging.getLogger("turnkeep")


def save_settings(
    values: Mapping[str, Any], preset: str | None = None, make_default: bool = False
) -> Path:
    """Set keys at the top of config.toml or in a preset, and return the file's path.

    None removes a key. `make_default` makes the preset the one in force when none is named. A
    change that would leave the file unusable raises ConfigError, and nothing is written.
    """
    registry = Registry()
    changes = registry.schema.check({k: v for k, v in values.items() if v is not None})
    changes |= {key: None for key, value in values.items() if value is None}
    del values
    if (preset is not None or make_default) and not (preset and preset.isprintable()):
        raise ConfigError("A preset needs a name, of one line.")
    before, encoding = config_file.read()
    after = _edited(before, partial(_apply, registry.schema, changes, preset, make_default))
    _check(registry, config_file.parse(before), config_file.parse(after), changes, preset)
    if after != before:
        _replace(paths.config_file(), _encoded(after, encoding))
    return paths.config_file()


def _edited(text: str, edit: Callable[[Any], None]) -> str:
    import tomlkit
    from tomlkit.exceptions import TOMLKitError

    edit(expected := config_file.parse(text))
    with suppress(ValueError, TOMLKitError):
        if len(_DOTTED_KEY.findall(text)) > _MAX_DOTTED_KEYS:
            raise ValueError
        document = tomlkit.parse(text.replace("\r\n", "\n"))
        edit(document)
        # Among dotted keys, tomlkit can put a value in the wrong table.
        if tomllib.loads(edited := document.as_string()) == expected:
            return edited.replace("\n", "\r\n" if "\r\n" in text else "\n")
    raise ConfigError(
        f"{paths.config_file()} cannot be changed safely as it is laid out. "
        "Write each preset under a [presets.NAME] line, or make this change in an editor."
    )


def _apply(schema: Schema, changes: Json, preset: str | None, is_default: bool, top: Any) -> None:
    """The same edit on plain tables and on a document."""
    known = config_file.presets(top)
    if preset and preset not in known:
        if changes and all(value is None for value in changes.values()):
            raise ConfigError(f"There is no preset {preset!r}. {suggest(preset, known)}")
        if "presets" in top:
            top["presets"][preset] = {}
        else:
            top["presets"] = {preset: {}}
    table = top["presets"][preset] if preset else top
    for key, value in changes.items():
        if value is None and key not in table:
            schema.setting(key)  # A misspelt key can be removed, but only if it is there.
        for gone in (key,) if value is None else schema.setting(key).displaces if value else ():
            table.pop(gone, None)
    for key, value in changes.items():
        if _holds_null(value):
            raise ConfigError(f"TOML has no null, so {key} cannot be saved with one.")
        if value is not None:
            table[key] = value.reveal() if isinstance(value, Secret) else value
    if is_default:
        top["preset"] = preset


def _holds_null(value: Any) -> bool:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return any(item is None or _holds_null(item) for item in items)


def _check(
    registry: Registry, before: Json, after: Json, changes: Json, edited: str | None
) -> None:
    """A part of the file that was already unusable may stay so: faults are mended one by one."""
    old_presets = config_file.presets(before)
    for name in (None, config_file.DEFAULT_PRESET, *config_file.presets(after)):
        try:
            old = _resolved(registry, before, name if name in old_presets else None)
        except ConfigError:
            old = None
        try:
            new = _resolved(registry, after, name)
        except ConfigError:
            if old and (name != config_file.DEFAULT_PRESET or "preset" in changes):
                raise
            continue
        if old and name != config_file.DEFAULT_PRESET:
            source = f"preset {name}" if name else "config.toml"
            _check_bound(registry.schema, old, new, source, changes if name == edited else {})


def _resolved(registry: Registry, tables: Json, preset: str | None) -> Config:
    known = tables.get("presets", {})
    name = str(tables.get("preset", preset)) if preset == config_file.DEFAULT_PRESET else preset
    # A copy, since it is checked in place; of one preset, since this runs for each of them.
    part = {**tables, "presets": {name: dict(known[name])} if name in known else known}
    found = config_file.layers(registry.schema, preset, part)
    config = registry.with_environment(found)
    registry.enabled(config)
    registry.provider(config["provider"]).complete_config(config)
    return registry.schema.resolve(found)


def _check_bound(schema: Schema, old: Config, new: Config, source: str, given: Json) -> None:
    """A key that was saved for one endpoint must not pass to another unasked."""
    for key, setting in new.settings.items():
        url_key = setting.bound_to
        if not url_key or key in given or new.sources[key] != source:
            continue
        moved = [
            Layer("old", {"provider": old["provider"], url_key: old[url_key], key: True}),
            Layer("new", {"provider": new["provider"], url_key: new[url_key]}),
        ]
        if not schema.resolve(moved)[key]:
            raise ConfigError(
                f"The {key} in {source} is for {old[url_key]}, and would now go to "
                f"{new[url_key]}. Remove it first, or set it again in the same change."
            )


def _encoded(text: str, encoding: str) -> bytes:
    """In the file's own encoding, if that can hold the text and reads back the same."""
    with suppress(UnicodeEncodeError, NotText):
        if decode(data := text.encode(encoding)).text == text:
            return data
    log.warning("%s is now saved as UTF-8, which the new value needs.", paths.config_file())
    return text.encode()


def _replace(path: Path, data: bytes) -> None:
    try:
        target = path.resolve()  # The file may be a link into a folder of dotfiles.
        paths.write_private(target, data, durable=True)
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}.") from None
