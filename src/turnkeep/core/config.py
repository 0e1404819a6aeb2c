"""Levels of settings, and the one place where they become the configuration in force."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from itertools import chain
from typing import Annotated, Any, NamedTuple
from urllib.parse import urlsplit

from msgspec import Meta

from turnkeep.core.errors import ConfigError, suggest
from turnkeep.core.secrets import Secret
from turnkeep.core.settings import Amount, Count, Name, Positive, Setting
from turnkeep.util.jsonio import Json

HOST_SETTINGS = (
    Setting("provider", Name, "The provider plugin.", "anthropic", trusted=True),
    Setting(
        "preset",
        Name,
        "A preset of config.toml, in place of the agent's.",
        trusted=True,
        operational=True,
    ),
    Setting(
        "local",
        bool,
        "Run the model on this machine: the built-in one, or the .gguf file that `model` names.",
        False,
        trusted=True,
        displaces=("model",),
    ),
    Setting("disabled_extensions", list[str], "Extensions to leave out, by name.", ()),
    Setting(
        "max_rounds",
        Positive,
        "Tool rounds in one turn.",
        250,
        label="Tool rounds",
        operational=True,
    ),
    Setting(
        "max_tool_output",
        Positive,
        "Characters of a tool's result that are kept.",
        100_000,
        label="Tool output limit",
    ),
    Setting(
        "max_cost",
        Amount,
        "Dollars after which a turn makes no further request.",
        label="Cost limit",
        operational=True,
    ),
    Setting(
        "output_retries", Count, "Further tries at a valid structured answer.", 2, operational=True
    ),
    Setting(
        "auto_compact",
        bool,
        "Whether old turns are summarized when the window is nearly full.",
        True,
        label="Automatic compaction",
        operational=True,
    ),
    Setting(
        "compact_at",
        Annotated[float, Meta(gt=0, le=1)],
        "How full the window may get before that.",
        0.8,
        operational=True,
    ),
    Setting(
        "telemetry",
        bool,
        "Whether OpenTelemetry spans are made.",
        False,
        trusted=True,
        operational=True,
    ),
    Setting(
        "telemetry_content",
        bool,
        "Whether spans hold prompts, answers and tool data.",
        False,
        trusted=True,
        operational=True,
    ),
    Setting(
        "tool_choice",
        Name | dict[str, Any],
        "`auto`, `none`, `any` or a tool's name. A forced choice holds for a turn's first request.",
    ),
)


class Layer(NamedTuple):
    """Checked values from one source, such as `environment`, `agent`, `session` or `turn`."""

    source: str
    values: Mapping[str, Any]
    unused: Sequence[Mapping[str, Any]] = ()
    """Unchecked tables of the same source that are not in force. Their keys are secret too."""


class Config(dict[str, Any]):
    """Every key with its value in force. `sources` names the level that each came from."""

    sources: dict[str, str]
    levels: Sequence[Layer] = ()
    other_secrets: Sequence[Secret] = ()
    """Those that the levels hold for other endpoints. A tool could still come upon one."""

    @cached_property
    def secrets(self) -> list[Secret]:
        """One by one, since a secret setting may be a mapping of them."""
        given = [*self.values(), *self.other_secrets]
        held = [value.reveal() for value in given if isinstance(value, Secret)]
        parts = (each.values() if isinstance(each, dict) else [each] for each in held)
        return [Secret(value) for value in dict.fromkeys(chain.from_iterable(parts))]

    def __setitem__(self, key: str, value: Any) -> None:
        self.__dict__.pop("secrets", None)
        super().__setitem__(key, value)


class Schema:
    """All the settings of the host and its plugins."""

    def __init__(self, settings: Iterable[Setting]) -> None:
        self.settings = {setting.key: setting for setting in (*HOST_SETTINGS, *settings)}
        self._defaults = {key: setting.default for key, setting in self.settings.items()}

    def setting(self, key: str) -> Setting:
        if key not in self.settings:
            raise ConfigError(f"Unknown setting {key!r}. {suggest(key, self.settings)}")
        return self.settings[key]

    def check(self, values: Json) -> Json:
        """Check the values in place, so that no frame keeps a bare secret. None means unset."""
        try:
            for key in values:
                setting = self.setting(key)
                values[key] = None if values[key] is None else setting.check(values[key])
        except ConfigError:
            values.clear()
            raise
        return values

    def resolve(self, levels: Sequence[Layer]) -> Config:
        """Lay the levels over the defaults, lowest first."""
        config = Config(self._defaults)
        config.sources, config.levels = dict.fromkeys(config, "default"), levels
        given = [(level, settings) for level in levels if (settings := self._given(level))]
        bound = []
        for level, settings in given:
            self._apply(config, level, [s for s in settings if not s.bound_to])
            bound.append(
                (level, [(s, s.bound_to, config[s.bound_to]) for s in settings if s.bound_to])
            )
        for level, settings_with_urls in bound:
            at_home = [
                s for s, key, url in settings_with_urls if _origin(url) == _origin(config[key])
            ]
            self._apply(config, level, at_home)
        tables = [table for level in levels for table in (level.values, *level.unused)]
        config.other_secrets = [secret for table in tables for secret in self._secrets_in(table)]
        return config

    def _secrets_in(self, table: Mapping[str, Any]) -> Iterator[Secret]:
        for key, value in table.items():
            setting = self.settings.get(key)
            if isinstance(value, Secret):
                yield value
            elif isinstance(value, str) and (
                setting.names_secret if setting else key[-4:] == "_env"
            ):
                yield Secret(os.environ.get(value, "").strip())

    def revise(self, below: Sequence[Layer], stored: Json, changes: Json) -> Json:
        """A session's overrides after `changes`, in which None removes one."""
        if secret := next((k for k, v in changes.items() if isinstance(v, Secret)), None):
            raise ConfigError(
                f"{secret} is a secret, and a session never stores one. "
                "Give it to the Agent, or name its variable with api_key_env."
            )
        displaced = {
            other
            for key, value in changes.items()
            if value and value != stored.get(key)
            for other in self.settings[key].displaces
        }
        kept = {key: value for key, value in stored.items() if key not in displaced}
        revised = {key: value for key, value in (kept | changes).items() if value is not None}
        level = Layer("session", revised)
        after = self.resolve([*below, level])
        for setting in self._given(level):
            if not (url_key := setting.bound_to):
                continue
            if setting.key in changes or _origin(stored.get(url_key)) == _origin(after[url_key]):
                revised[url_key] = after[url_key]  # The levels below may name another next time.
            else:
                del revised[setting.key]
        return revised

    def _given(self, level: Layer) -> list[Setting]:
        # A stored key may outlive the plugin that owned it.
        values = level.values
        return [self.settings[k] for k in values if values[k] is not None and k in self.settings]

    def _apply(self, config: Config, level: Layer, settings: list[Setting]) -> None:
        for setting in settings:
            for other in setting.displaces if level.values[setting.key] else ():
                config[other], config.sources[other] = self._defaults.get(other), "default"
        for setting in settings:
            config[setting.key] = level.values[setting.key]
            config.sources[setting.key] = level.source


@lru_cache(maxsize=256)
def _origin(url: str | None) -> tuple[str, str | None, int | None]:
    parts = urlsplit(url or "")
    return parts.scheme, parts.hostname, parts.port or {"http": 80, "https": 443}.get(parts.scheme)
