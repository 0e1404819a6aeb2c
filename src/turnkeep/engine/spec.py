"""All that an agent is made of, as its sessions and turns see it."""

import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from turnkeep.core import config_file
from turnkeep.core.config import Config, Layer
from turnkeep.core.errors import ConfigError
from turnkeep.core.events import Emit
from turnkeep.core.messages import ToolCall
from turnkeep.core.plugins import Extension, Provider, RequestState
from turnkeep.core.registry import Registry
from turnkeep.core.secrets import Secret, environment_secrets
from turnkeep.engine.tasks import TurnTasks
from turnkeep.engine.views import Converter
from turnkeep.local import PROFILE as LOCAL_PROFILE
from turnkeep.store.store import Store
from turnkeep.tools.tool import Toolbox
from turnkeep.util.jsonio import Json, clean

System = str | Sequence[str | Mapping[str, Any]]
Approve = Callable[[ToolCall], Any]
Courier = Callable[[Provider, RequestState, Sequence[Extension], Emit | None], Awaitable[None]]
OnToolError = Callable[[ToolCall, BaseException], Any]


@dataclass(frozen=True, slots=True, repr=False)
class AgentSpec:
    registry: Registry
    store: Store | None = None
    runs: TurnTasks = field(default_factory=TurnTasks)
    file_levels: Sequence[Layer] = ()
    agent_levels: Sequence[Layer] = ()
    system: list[Json] | None = None
    """None leaves a session's stored system prompt as it is."""
    tools: Toolbox = field(default_factory=Toolbox)
    approve: Approve | None = None
    on_tool_error: OnToolError | None = None
    courier: Courier | None = None
    """Takes each request to the provider, in place of a plain `send`."""

    def required_store(self) -> Store:
        if self.store is None:
            raise ConfigError(
                'A session with an id needs a store. Give the Agent store="sessions.db", '
                "or call session() with no id for one in memory."
            )
        return self.store

    def without(self, keys: set[str]) -> "AgentSpec":
        """With these settings unset, and with them whatever was meant for a URL among them."""
        if not keys:
            return self
        settings = self.registry.schema.settings
        levels = []
        url_is_gone: set[str] = set()
        for level in (*self.file_levels, *self.agent_levels):
            url_is_gone |= {key for key in keys if level.values.get(key) is not None}
            gone = keys | {key for key, each in settings.items() if each.bound_to in url_is_gone}
            kept = {key: value for key, value in level.values.items() if key not in gone}
            levels.append(level._replace(values=kept, unused=[*level.unused, level.values]))
        count = len(self.file_levels)
        return replace(self, file_levels=levels[:count], agent_levels=levels[count:])

    def secrets(self, config: Config) -> list[Secret]:
        """All that a tool could come upon. The longest first, as one may hold another."""
        of_the_store = self.store.database.secrets if self.store else ()
        found = [*config.secrets, *of_the_store, *environment_secrets()]
        return sorted(found, key=lambda each: -len(each.reveal()))

    def levels(self, preset: str | None = None) -> list[Layer]:
        """Everything below a session's overrides."""
        schema = self.registry.schema
        environment: Json = {}
        for provider in self.registry.providers.values():
            environment |= provider.environment(os.environ)
        files = config_file.levels(schema, preset) if preset else self.file_levels
        return [Layer("environment", environment), *files, *self.agent_levels]

    def config(self, overrides: Json | None = None, *turns: Json) -> Config:
        """A resumed turn has two levels: what it began with, and what it is resumed with."""
        chosen = [overrides or {}, *turns]
        preset = next((each["preset"] for each in reversed(chosen) if each.get("preset")), None)
        above = [Layer("session", chosen[0]), *(Layer("turn", each) for each in turns)]
        return self._resolve([*self.levels(preset), *above])

    def _resolve(self, levels: list[Layer]) -> Config:
        config = self.registry.schema.resolve(levels)
        if config["local"]:
            config["profile"] = LOCAL_PROFILE
        for plugin in (self.registry.provider(config), *self.registry.enabled(config)):
            plugin.complete_config(config)
        return config

    async def connect(self, config: Config | None = None, emit: Emit | None = None) -> Config:
        """The configuration for a request, with the local model running if it is wanted."""
        config = config or self.config()
        if not config["local"]:
            return config
        from turnkeep.local.server import serve

        endpoint = await serve(config["model"], config["context_window"], emit)
        return self._resolve([*config.levels, Layer("local", endpoint)])

    def converter(self, overrides: Json) -> Converter:
        """With every installed extension: history may hold the work of one that is now off."""
        levels = [
            overrides,
            *(each.values for each in reversed([*self.file_levels, *self.agent_levels])),
        ]
        chosen = next((values for values in levels if values.get("provider")), None)
        return Converter(self.registry.provider(chosen), self.registry.extensions)


def system_fragments(system: System | None) -> list[Json] | None:
    """Each fragment as a mapping with `text`. Its other keys are stored, and never sent."""
    if system is None:
        return None
    given = system if isinstance(system, list | tuple) else [system]
    fragments: list[Any] = [{"text": each} if isinstance(each, str) else each for each in given]
    try:
        if all(isinstance(each["text"], str) for each in fragments):
            return [clean(each) for each in fragments if each["text"].strip()]
    except (TypeError, KeyError, ValueError):
        pass
    raise ConfigError('system is a string, or a list of strings and {"text": ...} mappings.')
