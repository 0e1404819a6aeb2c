"""The way in: a model, a system prompt, tools and a store."""

import contextlib
import os
from collections.abc import AsyncGenerator, Generator, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypedDict, Unpack, overload

from turnkeep.agent import spending
from turnkeep.agent.files import Files
from turnkeep.agent.session import Session
from turnkeep.agent.sessions import Sessions
from turnkeep.agent.spending import Grouping, Spending
from turnkeep.bulk import Bulk, Inputs, Result
from turnkeep.core import config_file
from turnkeep.core.errors import ConfigError
from turnkeep.core.messages import Out
from turnkeep.core.plugins import Model, Plugin
from turnkeep.core.registry import Registry
from turnkeep.core.settings import Config, Layer, Setting
from turnkeep.engine.edits import checked_id
from turnkeep.engine.layers import Layers
from turnkeep.engine.spec import AgentSpec, System, system_fragments
from turnkeep.store.commits import Steps, without_a_store
from turnkeep.store.journal import Journal
from turnkeep.store.listing import not_found
from turnkeep.store.sessions import SessionRow, checked_owner
from turnkeep.store.store import open_store
from turnkeep.tools.executor import Approve, OnToolError
from turnkeep.tools.tool import Tool, Toolbox, ToolLike
from turnkeep.util.jsonio import Json, clean_text, copy
from turnkeep.util.sync_loop import wait_for
from turnkeep.util.threads import in_thread

if TYPE_CHECKING:
    from typing_extensions import TypeForm


class JobOptions(TypedDict, total=False):
    concurrency: int
    job: str | None
    batch: bool


class Agent:
    """Immutable, and safe to share between threads and tasks. Making one does no network I/O."""

    def __init__(
        self,
        *,
        system: System | None = None,
        tools: Iterable[ToolLike] = (),
        store: str | os.PathLike[str] | None = None,
        preset: str | None = None,
        approve: Approve | None = None,
        on_tool_error: OnToolError | None = None,
        plugins: Iterable[Plugin | type[Plugin]] | None = None,
        provider: str | None = None,
        model: str | None = None,
        max_tokens: int | None = None,
        max_rounds: int | None = None,
        max_cost: float | None = None,
        max_retries: int | None = None,
        timeout: float | None = None,
        **config: Any,
    ) -> None:
        """`plugins` takes the place of the installed ones. `config` takes any setting."""
        given = locals()
        parts = {name: given[name] for name in _PARTS}
        config |= {key: given[key] for key in _TYPED_SETTINGS if given[key] is not None}
        self._spec = _changed(AgentSpec(Layers(Registry(plugins))), parts, config)
        self._is_derived = False

    def derive(self, **changes: Any) -> "Agent":
        """Another agent on the same connections and store. It takes this one's arguments.

        None unsets a setting that this one was given.
        """
        parts = {name: changes.pop(name) for name in _PARTS if name in changes}
        derived = object.__new__(Agent)
        unset = {key for key, value in changes.items() if value is None}
        derived._spec = _changed(
            replace(self._spec, layers=self._spec.layers.without(unset)), parts, changes
        )
        derived._is_derived = True
        return derived

    @property
    def config(self) -> Config:
        """The settings in force, with the source of each."""
        return self._spec.layers.config()

    @property
    def settings(self) -> dict[str, Setting]:
        """Every setting of the host and its plugins, by key."""
        return {**self._spec.layers.registry.schema.settings, **self.config.settings}

    @property
    def tools(self) -> list[Tool]:
        return list(self._spec.tools.by_name.values())

    @property
    def sessions(self) -> Sessions:
        return Sessions(self._spec)

    def session(
        self, id: str | None = None, *, create: bool = True, owner: str | None = None
    ) -> Session:
        """With an id, a durable session, opened or created. Without, one in memory."""
        steps = self._open_steps(id, create, owner)
        if id is None:
            return without_a_store(steps)
        return self._spec.required_store().commits.perform(steps)

    async def asession(
        self, id: str | None = None, *, create: bool = True, owner: str | None = None
    ) -> Session:
        steps = self._open_steps(id, create, owner)
        if id is None:
            return without_a_store(steps)
        return await self._spec.required_store().commits.aperform(steps, steps)

    def models(self) -> list[Model]:
        """The endpoint's models, or `[]` if they cannot be listed."""
        return wait_for(self.amodels())

    async def amodels(self) -> list[Model]:
        registry, config = self._spec.layers.registry, await self._spec.layers.connect(self.config)
        return list(
            copy(
                registry.describe(
                    config, await registry.provider(config["provider"]).get_models(config)
                )
            )
        )

    @property
    def files(self) -> Files:
        return Files(self._spec.layers)

    @overload
    def map(
        self, inputs: Inputs, *, output: "TypeForm[Out]", **options: Unpack[JobOptions]
    ) -> Generator[Result[Out], None, None]: ...
    @overload
    def map(
        self, inputs: Inputs, *, output: Json | None = None, **options: Unpack[JobOptions]
    ) -> Generator[Result[Any], None, None]: ...
    def map(self, inputs: Inputs, **options: Any) -> Any:
        """Many independent prompts, by key. Yields `(key, Reply or TurnkeepError)` as each ends."""
        return Bulk(self._spec, inputs, **options).blocking()

    @overload
    def amap(
        self, inputs: Inputs, *, output: "TypeForm[Out]", **options: Unpack[JobOptions]
    ) -> AsyncGenerator[Result[Out], None]: ...
    @overload
    def amap(
        self, inputs: Inputs, *, output: Json | None = None, **options: Unpack[JobOptions]
    ) -> AsyncGenerator[Result[Any], None]: ...
    def amap(self, inputs: Inputs, **options: Any) -> Any:
        return Bulk(self._spec, inputs, **options).results()

    def usage(self, by: Grouping = "day", **filters: Any) -> list[Spending]:
        """What was spent, by day, model, session or owner. Takes since, until and owner."""
        return spending.summarize(self._spec.required_store(), by, **filters)

    async def ausage(self, by: Grouping = "day", **filters: Any) -> list[Spending]:
        return await self._spec.required_store().workers.run(partial(self.usage, by, **filters))

    def warm_up(self) -> None:
        """Load now what the first request would have to, such as the SDK. It sends nothing."""
        wait_for(self.awarm_up())

    async def awarm_up(self) -> None:
        registry, config = self._spec.layers.registry, self.config
        await registry.provider(config["provider"]).warm_up()
        for extension in registry.enabled(config):
            await extension.load(config)

    def cancel(self, request_id: str) -> bool:
        """Stop a turn, here or in another worker of the store. False if there is no such turn."""
        tasks, store = self._spec.tasks, self._spec.store
        return tasks.cancel(request_id) or bool(store and store.claims.request_cancel(request_id))

    async def acancel(self, request_id: str) -> bool:
        return self._spec.tasks.cancel(request_id) or await in_thread(self.cancel, request_id)

    def close(self) -> None:
        """Let detached turns finish, cancel the others, and disconnect. The agent stays usable.

        On a derived agent it does nothing, since all that it uses is its parent's.
        """
        if self._is_derived:
            return
        for task in self._spec.tasks.active():
            if not task.detached:
                task.cancel()
            task.join()
        wait_for(self._disconnect())

    async def aclose(self) -> None:
        if self._is_derived:
            return
        for task in self._spec.tasks.active():
            await (task.over() if task.detached else task.stop())
        await self._disconnect()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def _open_steps(self, id: str | None, create: bool, owner: str | None) -> Steps[Session]:
        checked_owner(owner)
        if id is None:
            return Session(self._spec, Journal(None, SessionRow(id="", owner=owner)))
        store = self._spec.required_store()
        fresh = SessionRow(id=checked_id(id), owner=owner, folder=_working_folder())
        row = yield from store.open_steps(fresh, create=create)
        if row is None or row.owner != owner:
            raise not_found(id)
        return Session(self._spec, Journal(store, row))

    async def _disconnect(self) -> None:
        for provider in self._spec.layers.registry.providers.values():
            await provider.aclose()
        if store := self._spec.store:
            await store.workers.run(store.database.close)


_PARTS = ("system", "tools", "store", "preset", "approve", "on_tool_error")
_TYPED_SETTINGS = (
    "provider",
    "model",
    "max_tokens",
    "max_rounds",
    "max_cost",
    "max_retries",
    "timeout",
)


def _changed(spec: AgentSpec, parts: Json, config: Json) -> AgentSpec:
    schema = spec.layers.registry.schema
    # A layer of its own, so that a derived agent with another base_url inherits no credential.
    layers = replace(
        spec.layers, of_agent=[*spec.layers.of_agent, Layer("agent", schema.check(config))]
    )
    fields: Json = {}
    for name, value in parts.items():
        match name:
            case "system":
                fields[name] = system_fragments(value)
            case "tools":
                fields[name] = Toolbox(value)
            case "store":
                fields[name] = None if value is None else open_store(value)
            case "preset":
                schema.check({"preset": value or None})
                layers = replace(layers, of_file=config_file.layers(schema, value) if value else ())
            case _ if value is not None and not callable(value):
                raise ConfigError(f"{name} takes a function, not {type(value).__name__}.")
            case _:
                fields[name] = value
    layers.config()  # So that wrong settings are refused now.
    return replace(spec, layers=layers, **fields)


def _working_folder() -> str | None:
    with contextlib.suppress(OSError):
        return clean_text(str(Path.cwd()))
    return None
