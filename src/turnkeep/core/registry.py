"""The plugins of one agent, and which of them are active for a request."""

import inspect
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.metadata import entry_points
from typing import Any

from turnkeep.core import ui
from turnkeep.core.config import HOST_SETTINGS, Schema, provider_of
from turnkeep.core.errors import ConfigError, suggest
from turnkeep.core.history import DEFAULT_PROVIDER
from turnkeep.core.interop import ToolInterop
from turnkeep.core.plugins import Extension, Model, Plugin, Provider
from turnkeep.core.settings import Config, Layer
from turnkeep.util.jsonio import Json

log = logging.getLogger("turnkeep")


def _checked(given: Any) -> Any:
    kind = given if isinstance(given, type) else type(given)
    if not issubclass(kind, Plugin):
        raise ConfigError(f"A plugin is a Provider or an Extension, not {given!r:.80}.")
    contract = Provider if issubclass(kind, Provider) else Extension
    for name, declared in inspect.getmembers(contract, inspect.isfunction):
        hook, wants_async = getattr(kind, name, declared), inspect.iscoroutinefunction(declared)
        is_async = inspect.iscoroutinefunction(hook) or inspect.isasyncgenfunction(hook)
        # A hook that is called for its effect has none if it only makes a generator.
        is_inert = inspect.isgeneratorfunction(hook) and not declared.__annotations__["return"]
        if is_async != wants_async or is_inert:
            how = "async def" if wants_async else "a plain def, with no yield"
            raise ConfigError(f"{kind.__name__}.{name} would never run. Write it as {how}.")
    return given


@cache
def installed_plugins() -> tuple[type[Plugin], ...]:
    """The classes in the `turnkeep.plugins` entry-point group, in the order of their names."""
    found = []
    for point in sorted(entry_points(group="turnkeep.plugins"), key=lambda point: point.name):
        try:
            found.append(_checked(point.load()))
        except Exception as error:  # One broken package must not lock users out of their sessions.
            log.warning("The plugin %s did not load, and is left out: %r", point.name, error)
    return tuple(found)


@dataclass(frozen=True, slots=True)
class Active:
    """Who takes part in a request: the outcome of tag resolution."""

    config: Config
    provider: Provider
    extensions: tuple[Extension, ...]
    model: Model
    tags: frozenset[str]
    idle: tuple[Extension, ...]
    """Enabled, but lacking a tag."""
    tool_interop: ToolInterop

    @property
    def plugins(self) -> tuple[Plugin, ...]:
        return self.provider, *self.extensions

    def ignored_settings(self) -> Iterator[str]:
        """A sentence for each setting that was given to no effect."""
        config = self.config
        for key in config.foreign:
            yield f"{key} has no effect here: the provider {self.provider.name} lacks it."
        for extension in self.idle:
            for setting in extension.settings:
                if config[setting.key] and config[setting.key] != setting.default:
                    missing = ", ".join(sorted(extension.required_tags - self.tags))
                    yield f"{setting.key} has no effect here: it needs the capability {missing}."


class Registry:
    def __init__(self, plugins: Iterable[Plugin | type[Plugin]] | None = None) -> None:
        if not isinstance(plugins, Iterable | None):
            raise ConfigError("plugins takes a list: write plugins=[MyProvider].")
        given = installed_plugins() if plugins is None else map(_checked, plugins)
        made = [plugin() if isinstance(plugin, type) else plugin for plugin in given]
        self.providers = {each.name: each for each in made if isinstance(each, Provider)}
        self.extensions = [each for each in made if isinstance(each, Extension)]
        names = {DEFAULT_PROVIDER, *self.providers}
        self.extensions_of = {
            name: [e for e in self.extensions if e.required_tags & names <= {name, *provider.tags}]
            for name, provider in self.providers.items()
        }
        """One that requires a provider's name as a tag serves no other."""
        self.schema = Schema(
            {
                name: [s for each in (provider, *self.extensions_of[name]) for s in each.settings]
                for name, provider in self.providers.items()
            }
        )
        self._interop = ToolInterop(repair for each in made for repair in each.argument_repairs)

    def provider(self, name: str) -> Provider:
        if name not in self.providers:
            raise ConfigError(f"No provider {name!r} is installed. {suggest(name, self.providers)}")
        return self.providers[name]

    def with_environment(self, layers: Sequence[Layer]) -> Config:
        """The layers over the environment, of which only the provider in force has a say."""
        provider, others = self.provider(provider_of(layers)), []
        for other in self.providers.values():
            with suppress(ConfigError):
                others += [] if other is provider else [other.environment(os.environ)]
        environment = Layer("environment", provider.environment(os.environ), others)
        return self.schema.resolve([environment, *(x for x in layers if x.source != "environment")])

    def resolve(self, layers: Sequence[Layer]) -> Config:
        """The configuration in force, checked and completed by the plugins."""
        config = self.with_environment(layers)
        for plugin in (self.providers[config["provider"]], *self.enabled(config)):
            plugin.complete_config(config)
        return config

    def revise(self, below: Sequence[Layer], stored: Json, changes: Json) -> Json:
        return self.schema.revise(below, stored, changes, self.with_environment)

    def enabled(self, config: Config) -> list[Extension]:
        own, disabled = self.extensions_of[config["provider"]], config["disabled_extensions"]
        names = {extension.name for extension in self.extensions} if disabled else set()
        for name in set(disabled) - names:
            raise ConfigError(f"No extension {name!r} is installed. {suggest(name, names)}")
        return [each for each in own if each.name not in disabled]

    def describe(self, config: Config, models: list[Model]) -> list[Model]:
        for extension in self.enabled(config):
            models = extension.get_models(config, models)
        return models

    def activate(self, config: Config, model: Model) -> Active:
        """An active extension's tags may activate others, which then run after it."""
        provider = self.provider(config["provider"])
        [model] = self.describe(config, [model])
        tags = set(provider.get_tags(config, model))
        active: list[Extension] = []
        waiting = self.enabled(config)
        while ready := [each for each in waiting if each.required_tags <= tags]:
            active += ready
            waiting = [each for each in waiting if each not in ready]
            tags.update(tag for each in ready for tag in each.get_tags(config, model))
        return Active(
            config, provider, tuple(active), model, frozenset(tags), tuple(waiting), self._interop
        )

    async def ui_elements(self, config: Config) -> list[Json]:
        """An element for each setting in force, with its `value`."""
        provider = self.provider(config["provider"])
        models = [] if config["local"] else await provider.get_models(config)
        active = self.activate(config, provider.select_model(config, models))
        drawn = [
            element
            for plugin in (provider, *active.extensions)
            for element in plugin.get_ui_elements(config, active.model, models)
        ]
        drawn += ui.elements(HOST_SETTINGS)
        return [{"value": config.get(element.get("key", "")), **element} for element in drawn]
