"""The way in: a model, a system prompt, tools and a store."""

import asyncio
import os
import re
import signal
import threading
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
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
from turnkeep.core.errors import ConfigError, ProviderRequestCancelled
from turnkeep.core.history import new_id
from turnkeep.core.inputs import checked_name
from turnkeep.core.messages import Out
from turnkeep.core.plugins import Model, Plugin
from turnkeep.core.registry import Registry
from turnkeep.core.settings import Config, Layer, Setting
from turnkeep.engine import control
from turnkeep.engine.edits import checked_id
from turnkeep.engine.layers import Layers
from turnkeep.engine.spec import AgentSpec, System, system_fragments
from turnkeep.engine.subagents import SubAgent
from turnkeep.engine.tasks import TurnTask
from turnkeep.engine.worker import TurnInfo, Worker
from turnkeep.store.commits import Steps, without_a_store
from turnkeep.store.journal import Journal
from turnkeep.store.listing import not_found
from turnkeep.store.sessions import SessionRow, checked_owner
from turnkeep.store.store import open_store
from turnkeep.tools.executor import Approve, OnToolError
from turnkeep.tools.hooks import Hooks
from turnkeep.tools.output import Output
from turnkeep.tools.tool import Tool, Toolbox, ToolLike, Toolset
from turnkeep.util import threads
from turnkeep.util.jsonio import Json, clean_text, copy
from turnkeep.util.sync_loop import background_loop, wait_for
from turnkeep.util.threads import in_thread

if TYPE_CHECKING:
    from typing_extensions import TypeForm


Prepare = Callable[[TurnInfo], Any]

_GRACE_SECONDS = 25.0


class JobOptions(TypedDict, total=False):
    concurrency: int
    job: str | None
    batch: bool


class Agent:
    """A model, a system prompt, tools and a store.

    It is immutable, and safe to share between threads and tasks. Making one does no network I/O.
    """

    def __init__(
        self,
        *,
        system: System | None = None,
        tools: Iterable[ToolLike] | Toolset = (),
        store: str | os.PathLike[str] | None = None,
        preset: str | None = None,
        approve: Approve | None = None,
        on_tool_error: OnToolError | None = None,
        hooks: Iterable[object] = (),
        output: Any = None,
        name: str | None = None,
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
        """Any setting is a keyword too. A wrong one raises ConfigError.

        Args:
            system: A string, or a list of strings and `{"text": ..., "source": ...}` mappings, of
                which only the text is sent. Without it a session keeps its own; `""` clears that.
            tools: Functions, `Tool` and `Toolset` objects, or definitions in the API's format.
            store: A SQLite path, a `postgresql://` URL, or `"default"` for the command line's.
            preset: A preset of config.toml. Without one, the file is not read.
            approve: Decides on a `ToolCall`. True allows it; False or a reason denies it.
            on_tool_error: Gets a call and its exception. It returns words for the model, or raises.
            hooks: Objects with `wrap_turn`, `wrap_tool` or `wrap_request`.
            output: The default type of structured output.
            name: What workers and parent agents know it by.
            plugins: Plugins to use in place of the installed ones.
        """
        given = locals()
        parts = {part: given[part] for part in _PARTS}
        config |= {key: given[key] for key in _TYPED_SETTINGS if given[key] is not None}
        self._spec = _changed(AgentSpec(Layers(Registry(plugins))), parts, config)
        self._is_derived = False
        self._workers: list[TurnTask] = []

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
        derived._is_derived, derived._workers = True, []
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
    def toolsets(self) -> list[Toolset]:
        return list(self._spec.tools.toolsets)

    @property
    def hooks(self) -> list[object]:
        return list(self._spec.hooks.all)

    @property
    def system(self) -> list[Json]:
        """The system prompt's fragments."""
        return list(copy(self._spec.system or []))

    @property
    def name(self) -> str | None:
        return self._spec.name

    def as_tool(
        self,
        name: str | None = None,
        description: str | None = None,
        *,
        inherit: bool = False,
        **options: Any,
    ) -> Tool:
        """This agent as a sub-agent. `options` are a Tool's, such as `approval` and `timeout`.

        With `inherit`, the calling turn's settings, key included, take the place of its own.
        """

        async def delegate(task: str) -> str:
            return task

        words = "Hand a task to a sub-agent, and get its answer. It sees nothing but the task."
        tool = Tool(
            delegate,
            name=name or re.sub(r"[^\w-]", "_", self._spec.name or "agent", flags=re.ASCII),
            description=description or words,
            **{"idempotent": True, **options},  # It goes on where it was.
        )
        tool.agent = SubAgent(self._spec, inherit)
        return tool

    @property
    def sessions(self) -> Sessions:
        """Lists, searches, exports, imports and deletes stored sessions."""
        return Sessions(self._spec)

    def session(
        self,
        id: str | None = None,
        *,
        create: bool = True,
        owner: str | None = None,
        folder: str | None = None,
    ) -> Session:
        """With an id, a stored session, opened or created. Without, one in memory.

        Pass the `owner` that created the session, or omit it if there was none. Another owner
        raises SessionNotFound, as a missing session does with `create=False`. A new session is
        listed under `folder`, by default the working folder.
        """
        steps = self._open_steps(id, create, owner, folder)
        if id is None:
            return without_a_store(steps)
        return self._spec.required_store().commits.perform(steps)

    async def asession(
        self,
        id: str | None = None,
        *,
        create: bool = True,
        owner: str | None = None,
        folder: str | None = None,
    ) -> Session:
        steps = self._open_steps(id, create, owner, folder)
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
        """The endpoint's Files API."""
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
        """Many independent prompts, by key. Yields `(key, Reply or TurnkeepError)` as each ends.

        `inputs` is a mapping by key, `(key, input)` pairs, or plain inputs, numbered from 0. An
        input is a prompt, or a mapping with `prompt`, `attachments` and `context`. At most
        `concurrency` (8) run at once, and none starts while that many results are unread. `job`
        names the work, so that a second run asks only for the rest. `batch` uses Message Batches.
        """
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
        """What was spent, by day, model, session or owner.

        It takes `owner`, and `since` and `until` as dates, datetimes or ISO text. Days come in
        order, and other rows with the most expensive first.
        """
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

    def work(
        self,
        concurrency: int = 64,
        per_owner: int | None = None,
        prepare: Prepare | None = None,
        *,
        grace: float = _GRACE_SECONDS,
    ) -> None:
        """Run the turns submitted under this agent's name, until it is closed or gets SIGTERM."""
        task = self._start_worker(background_loop(), concurrency, per_owner, prepare, grace)
        with _drained_on_sigterm(task), suppress(ProviderRequestCancelled):
            task.result()

    async def awork(
        self,
        concurrency: int = 64,
        per_owner: int | None = None,
        prepare: Prepare | None = None,
        *,
        grace: float = _GRACE_SECONDS,
    ) -> None:
        task = self._start_worker(
            asyncio.get_running_loop(), concurrency, per_owner, prepare, grace
        )
        with _drained_on_sigterm(task), suppress(ProviderRequestCancelled):
            await task.aresult()

    def cancel(self, request_id: str) -> bool:
        """Stop a turn, here or in another worker of the store. False if there is no such turn."""
        store = self._spec.store
        if self._spec.tasks.cancel(request_id):
            return True
        if not (store and store.database.exists()):
            return False
        journals = [Journal.of(store, row) for row in store.queue.sessions_with(str(request_id))]
        was_submitted = [control.cancel(self._spec.layers, each, request_id) for each in journals]
        ask = partial(store.claims.request_cancel, column="request_id", value=request_id)
        return any(was_submitted) or bool(store.database.write(ask))

    async def acancel(self, request_id: str) -> bool:
        return self._spec.tasks.cancel(request_id) or await in_thread(self.cancel, request_id)

    def close(self, drain: bool = False) -> None:
        """Let detached turns finish, cancel the others, and disconnect. The agent stays usable.

        With `drain`, each turn stops at its next round boundary. A submitted turn is never
        cancelled by this, but passes to another worker. A derived agent stops only its workers.
        """
        for task in self._closing(drain):
            task.join()
        if not self._is_derived:
            wait_for(self._disconnect())

    async def aclose(self, drain: bool = False) -> None:
        for task in self._closing(drain):
            await (task.stop() if task.cancelled else task.over())
        if not self._is_derived:
            await self._disconnect()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def _open_steps(
        self, id: str | None, create: bool, owner: str | None, folder: str | None
    ) -> Steps[Session]:
        checked_owner(owner)
        if id is None:
            return Session(self._spec, Journal(None, SessionRow(id="", owner=owner)))
        store = self._spec.required_store()
        fresh = SessionRow(id=checked_id(id), owner=owner, folder=_folder(folder))
        row = yield from store.open_steps(fresh, create=create)
        if row is None or row.root or row.owner != owner:
            raise not_found(id)
        return Session(self._spec, Journal.of(store, row))

    def _start_worker(
        self,
        loop: asyncio.AbstractEventLoop,
        concurrency: int,
        per_owner: int | None,
        prepare: Prepare | None,
        grace: float,
    ) -> TurnTask:
        if not all(
            type(n) is int and n > 0 for n in (concurrency, 1 if per_owner is None else per_owner)
        ):
            raise ConfigError("concurrency and per_owner are whole numbers, 1 or more.")
        if not (prepare is None or callable(prepare)):
            raise ConfigError("prepare is a function from a turn's info to (agent, options).")

        async def prepared(info: TurnInfo) -> tuple[AgentSpec, Json]:
            match prepare and await threads.call(prepare, info):
                case None:
                    return self._spec, {}
                case (Agent() | None as agent, dict() | None as options):
                    return (agent or self)._spec, dict(options or {})
                case Agent() as agent:
                    return agent._spec, {}
            raise ConfigError("prepare returns (agent, options), or None.")

        worker = Worker(self._spec, concurrency, per_owner, prepared, grace)
        task = TurnTask(f"worker_{new_id()}", new_id(), loop)
        task.can_drain = True
        self._workers = [*(each for each in self._workers if not each.outcome.done()), task]
        self._spec.tasks.start(task, partial(worker.run, task))
        return task

    def _closing(self, drain: bool) -> list[TurnTask]:
        """All that a derived agent uses is its parent's, but for its own workers."""
        tasks = self._workers if self._is_derived else self._spec.tasks.active()
        for task in tasks:
            task.close(drain=drain)
        return tasks

    async def _disconnect(self) -> None:
        for provider in self._spec.layers.registry.providers.values():
            await provider.aclose()
        if store := self._spec.store:
            await store.workers.run(store.database.close)


_PARTS = (
    "system",
    "tools",
    "store",
    "preset",
    "approve",
    "on_tool_error",
    "hooks",
    "output",
    "name",
)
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
            case "hooks":
                fields[name] = Hooks(() if value is None else value)
            case "output":
                fields[name] = None if value is None else Output(value)
            case "name":
                fields[name] = None if value is None else checked_name(value, "An agent's name")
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


@contextmanager
def _drained_on_sigterm(worker: TurnTask) -> Iterator[None]:
    """Unless the program, or a server around it, handles that signal itself."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, lambda *_: worker.drain())
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _folder(given: str | None) -> str | None:
    with suppress(OSError):
        return clean_text(str(Path(given or "").absolute()))
    return None
