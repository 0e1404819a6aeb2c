"""The plugins of one agent, and which of them are active for a request."""

import inspect
import logging
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from importlib.metadata import entry_points
from typing import Any

from turnkeep.core import ui
from turnkeep.core.config import HOST_SETTINGS, Config, Schema
from turnkeep.core.errors import ConfigError, suggest
from turnkeep.core.interop import ToolInterop
from turnkeep.core.plugins import Extension, Model, Plugin, Provider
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
    """The outcome of tag resolution."""

    provider: Provider
    extensions: tuple[Extension, ...]
    model: Model
    tags: frozenset[str]
    idle: tuple[Extension, ...]
    """Enabled, but lacking a tag."""

    def ignored_settings(self, config: Config) -> Iterator[str]:
        """A sentence for each setting that was given to no effect."""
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
        self.schema = Schema(setting for each in made for setting in each.settings)
        self.tool_interop = ToolInterop(repair for each in made for repair in each.argument_repairs)

    def provider(self, config: Mapping[str, Any] | None) -> Provider:
        name = config["provider"] if config else self.schema.settings["provider"].default
        if name not in self.providers:
            raise ConfigError(f"No provider {name!r} is installed. {suggest(name, self.providers)}")
        return self.providers[name]

    def enabled(self, config: Config) -> list[Extension]:
        if not config["disabled_extensions"]:
            return list(self.extensions)
        names = {extension.name for extension in self.extensions}
        for name in set(config["disabled_extensions"]) - names:
            raise ConfigError(f"No extension {name!r} is installed. {suggest(name, names)}")
        return [each for each in self.extensions if each.name not in config["disabled_extensions"]]

    def describe(self, config: Config, models: list[Model]) -> list[Model]:
        for extension in self.enabled(config):
            models = extension.get_models(config, models)
        return models

    def activate(self, config: Config, model: Model) -> Active:
        """An active extension's tags may activate others, which then run after it."""
        provider = self.provider(config)
        [model] = self.describe(config, [model])
        tags = set(provider.get_tags(config, model))
        active: list[Extension] = []
        waiting = self.enabled(config)
        while ready := [each for each in waiting if each.required_tags <= tags]:
            active += ready
            waiting = [each for each in waiting if each not in ready]
            tags.update(tag for each in ready for tag in each.get_tags(config, model))
        return Active(provider, tuple(active), model, frozenset(tags), tuple(waiting))

    async def ui_elements(self, config: Config) -> list[Json]:
        """An element for each setting in force, with its `value`."""
        provider = self.provider(config)
        models = [] if config["local"] else await provider.get_models(config)
        active = self.activate(config, provider.select_model(config, models))
        drawn = [
            element
            for plugin in (provider, *active.extensions)
            for element in plugin.get_ui_elements(config, active.model, models)
        ]
        drawn += ui.elements(HOST_SETTINGS)
        return [{"value": config.get(element.get("key", "")), **element} for element in drawn]
