"""The host's settings, and the one place where layers become the configuration in force."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any

from msgspec import Meta

from turnkeep.core.endpoints import SHARED, origin_of
from turnkeep.core.errors import ConfigError, suggest
from turnkeep.core.history import DEFAULT_PROVIDER
from turnkeep.core.secrets import Secret
from turnkeep.core.settings import Amount, Config, Count, Layer, Name, Positive, Setting
from turnkeep.util.jsonio import Json

HOST_SETTINGS = (
    Setting(
        "provider",
        Name,
        "The provider plugin: `anthropic`, `openai` or your own.",
        DEFAULT_PROVIDER,
        trusted=True,
    ),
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
        "max_seconds", Amount, "Seconds that a turn may run, pauses not counted.", operational=True
    ),
    Setting(
        "max_queued", Positive, "Unfinished submitted turns of one owner.", 10_000, operational=True
    ),
    Setting("max_attempts", Positive, "Tries of a submitted turn by workers.", 5, operational=True),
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
        "The share of the window at which old turns are summarized.",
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


# Of the settings that every provider has, those that mean the same at any endpoint.
_PORTABLE = {"timeout", "max_retries", "streaming"}


def provider_of(layers: Sequence[Layer]) -> str:
    named = (each.values.get("provider") for each in reversed(layers))
    return next(filter(None, named), DEFAULT_PROVIDER)


class Schema:
    """All the settings of the host and its plugins."""

    def __init__(self, by_provider: Mapping[str, Sequence[Setting]]) -> None:
        self._by_provider = {
            name: {each.key: each for each in (*HOST_SETTINGS, *SHARED.values(), *declared)}
            for name, declared in by_provider.items()
        }
        self.settings = {each.key: each for each in HOST_SETTINGS}
        self.scoped = SHARED.keys() - _PORTABLE
        """Keys that several providers have. A value holds for the one in force where it is set."""
        self._checked_late: set[str] = set()
        for name in sorted(by_provider, key=lambda name: name != DEFAULT_PROVIDER):
            for key, own in self._by_provider[name].items():
                first = self.settings.setdefault(key, own)
                if first is not own and key not in _PORTABLE:
                    self.scoped.add(key)
                if (first.type, first.normalize) != (own.type, own.normalize):
                    self._checked_late.add(key)
                    self.settings[key] = replace(first, secret=first.secret or own.secret)
        self._defaults = {
            name: dict.fromkeys(self.settings) | {key: each.default for key, each in own.items()}
            for name, own in self._by_provider.items()
        }

    def setting(self, key: str) -> Setting:
        if key not in self.settings:
            raise ConfigError(f"Unknown setting {key!r}. {suggest(key, self.settings)}")
        return self.settings[key]

    def check(self, values: Json) -> Json:
        """Check the values in place, so that no frame keeps a bare secret. None means unset."""
        try:
            for key in values:
                setting = self.setting(key)
                if key in self._checked_late:  # By the provider that turns out to be in force.
                    setting = replace(setting, type=Any, normalize=None)
                values[key] = None if values[key] is None else setting.check(values[key])
        except ConfigError:
            values.clear()
            raise
        return values

    def resolve(self, layers: Sequence[Layer]) -> Config:
        """Lay the layers over the defaults, lowest first."""
        provider = provider_of(layers)
        config = Config(self._defaults[provider])
        config.sources, config.layers = dict.fromkeys(config, "default"), layers
        config.settings = own = self._by_provider[provider]
        bound, in_force, foreign = [], DEFAULT_PROVIDER, []
        for layer in layers:
            in_force = layer.values.get("provider") or in_force
            keys = [key for key, value in layer.values.items() if value is not None]
            if in_force != provider and layer.source != "environment":
                keys = [key for key in keys if key not in self.scoped]
            else:  # A stored key may also outlive the plugin that owned it.
                foreign += [key for key in keys if key not in own and key in self.settings]
            if given := [own[key] for key in keys if key in own]:
                self._apply(config, layer, [each for each in given if not each.bound_to])
                bound.append(
                    (layer, [(s, s.bound_to, config[s.bound_to]) for s in given if s.bound_to])
                )
        for layer, with_urls in bound:
            at_home = [s for s, key, url in with_urls if origin_of(url) == origin_of(config[key])]
            self._apply(config, layer, at_home)
        tables = [table for layer in layers for table in (layer.values, *layer.unused)]
        config.other_secrets = [secret for table in tables for secret in self._secrets_in(table)]
        config.foreign = foreign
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

    def revise(
        self,
        below: Sequence[Layer],
        stored: Json,
        changes: Json,
        resolve: Callable[[list[Layer]], Config],
    ) -> Json:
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
        was, now = (provider_of([*below, Layer("", each)]) for each in (stored, stored | changes))
        displaced |= self.scoped if was != now else set()
        kept = {key: value for key, value in stored.items() if key not in displaced}
        revised = {key: value for key, value in (kept | changes).items() if value is not None}
        after = resolve([*below, Layer("session", revised)])
        for key in [key for key in revised if key in after.settings]:
            if not (url_key := after.settings[key].bound_to):
                continue
            if key in changes or origin_of(stored.get(url_key)) == origin_of(after[url_key]):
                revised[url_key] = after[url_key]  # The layers below may name another next time.
            else:
                del revised[key]
        return revised

    def _apply(self, config: Config, layer: Layer, settings: list[Setting]) -> None:
        for setting in settings:
            for other in setting.displaces if layer.values[setting.key] else ():
                config[other], config.sources[other] = config.settings[other].default, "default"
        for setting in settings:
            key, value = setting.key, layer.values[setting.key]
            config[key] = setting.check(value) if key in self._checked_late else value
            config.sources[key] = layer.source
