"""A conversation. Each method that does I/O has an async twin, over the same code."""

import asyncio
import os
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from queue import SimpleQueue
from typing import Any, TypeVar

from turnkeep.agent import views
from turnkeep.agent.adoption import adopt
from turnkeep.agent.journal import Journal
from turnkeep.agent.open_calls import decision_entry, pending
from turnkeep.agent.opening import Order, close_calls
from turnkeep.agent.runs import Run
from turnkeep.agent.runtime import Runtime
from turnkeep.agent.streams import AsyncStream, Mailbox, Stream
from turnkeep.agent.sync_loop import background_loop, wait_for
from turnkeep.agent.turn import Turn
from turnkeep.core import ui
from turnkeep.core.config import HOST_SETTINGS, Config
from turnkeep.core.errors import ConfigError
from turnkeep.core.events import Emit, Event
from turnkeep.core.history import History, new_id
from turnkeep.core.jsonio import Json, clean_text, copy
from turnkeep.core.messages import Message, Native, Reply, ToolCall
from turnkeep.core.text import one_line
from turnkeep.core.usage import Usage

T = TypeVar("T")


def new_session_id() -> str:
    return os.urandom(6).hex()


class Session:
    """Get one from `Agent.session`."""

    def __init__(self, runtime: Runtime, journal: Journal) -> None:
        self._runtime = runtime
        self._journal = journal
        self._streamed: Run | None = None

    def __repr__(self) -> str:
        return f"Session({self.id!r})"

    # Turns

    def send(self, prompt: str | None, **options: Any) -> Reply[Any]:
        """Run one whole turn, tool rounds included.

        Takes `request_id`, `context`, `idempotency_key`, and any setting, for this turn alone.
        """
        reply: Reply[Any] = self._start(background_loop(), None, prompt, options).result()
        return reply

    async def asend(self, prompt: str | None, **options: Any) -> Reply[Any]:
        run = self._start(asyncio.get_running_loop(), None, prompt, options)
        reply: Reply[Any] = await run.aresult()
        return reply

    def stream(self, prompt: str | None, *, detach: bool = False, **options: Any) -> Stream:
        """The same turn as events. It starts at once; with `detach`, it outlives its reader."""
        queue: SimpleQueue[Event | None] = SimpleQueue()
        return Stream(self._start(background_loop(), queue.put, prompt, options, detach), queue)

    def astream(self, prompt: str | None, *, detach: bool = False, **options: Any) -> AsyncStream:
        mailbox = Mailbox()
        run = self._start(asyncio.get_running_loop(), mailbox.put, prompt, options, detach)
        return AsyncStream(run, mailbox)

    def resume(self, results: Mapping[str, Any] | None = None, **options: Any) -> Reply[Any]:
        """Go on with a turn that failed, was interrupted or is paused."""
        return self.send(None, results=results, **options)

    async def aresume(self, results: Mapping[str, Any] | None = None, **options: Any) -> Reply[Any]:
        return await self.asend(None, results=results, **options)

    def decide(self, call_id: str, allow: bool, reason: str | None = None) -> None:
        """Allow or deny a pending call. The next `resume` acts on it."""
        self._blocking(self._decide, call_id, allow, reason)

    async def adecide(self, call_id: str, allow: bool, reason: str | None = None) -> None:
        await self._awaiting(self._decide, call_id, allow, reason)

    # What it holds

    @property
    def id(self) -> str | None:
        """None for a session in memory."""
        return self._journal.row.id or None

    @property
    def owner(self) -> str | None:
        return self._journal.row.owner

    @property
    def title(self) -> str | None:
        return self._journal.row.title

    @property
    def messages(self) -> list[Message]:
        return views.messages(self._history().entries, self._converter())

    @property
    def native_messages(self) -> list[Native]:
        return views.native_messages(self._history().entries)

    @property
    def system(self) -> list[Json]:
        """The system prompt as last stored, in fragments, each with its source data."""
        setup = self._history().setup
        return list(copy(setup["system"])) if setup else []

    @property
    def pending(self) -> list[ToolCall]:
        """Calls that wait for an approval or an outside result."""
        return pending(self._history(), self._converter())

    @property
    def usage(self) -> Usage:
        return self._history().usage("session_usage")

    @property
    def overrides(self) -> Json:
        self._history()
        return dict(copy(self._journal.row.overrides))

    @property
    def config(self) -> Config:
        """The settings in force, with the source of each."""
        return self._runtime.config(self.overrides)

    def last_messages(self, count: int) -> list[Message]:
        """The end of `messages`, at a cost that depends little on the rest."""
        entries = self._history().entries
        prompts = [
            at for at, entry in enumerate(entries[: -count or None]) if entry.kind == "prompt"
        ]
        start = prompts[-1] if prompts else 0
        while len(found := views.messages(entries, self._converter(), start)) < count and start:
            start = max((at for at in prompts if at <= 2 * start - len(entries)), default=0)
        return found[-count:] if count else []

    async def amessages(self, last: int | None = None) -> list[Message]:
        return await self._awaiting(
            lambda: self.messages if last is None else self.last_messages(last)
        )

    async def apending(self) -> list[ToolCall]:
        return await self._awaiting(lambda: self.pending)

    def all_messages(self) -> list[Message]:
        """The messages, with failed and rewound ones (marked `set_aside`) among them."""
        entries, store, converter = self._history().entries, self._journal.store, self._converter()
        live = {m["metadata"]["entry"]: m for m in views.messages(entries, converter)}
        written = store.written_by(self._journal.row) if store else []
        every = sorted({e.id: e for e in (*entries, *written)}.values(), key=lambda e: e.created)
        return [
            live.get(entry.id) or views.set_aside(entry, converter)
            for entry in every
            if entry.message or entry.kind == "failure"
        ]

    def check_ready(self) -> None:
        """Raise ConfigError if no request could be made with these settings, as without a key."""
        config = self.config
        self._runtime.registry.provider(config).check_ready(config)

    # Changes

    def configure(self, **overrides: Any) -> None:
        """Store settings with the session. None removes one; a secret is refused."""
        self._configure(self._runtime.registry.schema.check(overrides))

    async def aconfigure(self, **overrides: Any) -> None:
        await self._journal.run(self._configure, self._runtime.registry.schema.check(overrides))

    def rename(self, title: str) -> None:
        self._journal.update(title=one_line(clean_text(title), 200) or None)

    async def arename(self, title: str) -> None:
        await self._journal.run(self.rename, title)

    def extend(self, messages: Iterable[Any]) -> None:
        """Append a history made elsewhere: core messages, native mappings or SDK objects."""
        self._blocking(self._extend, messages)

    async def aextend(self, messages: Iterable[Any]) -> None:
        await self._awaiting(self._extend, messages)

    def fork(self, at: int | None = None, *, id: str | None = None) -> "Session":
        """A new session that shares the first `at` turns (negative: all but the last few)."""
        return self._blocking(self._fork, at, id)

    async def afork(self, at: int | None = None, *, id: str | None = None) -> "Session":
        return await self._awaiting(self._fork, at, id)

    def rewind(self, to: int = -1) -> None:
        """Keep the first `to` turns (negative: drop the last few). The rest stays in the store."""
        self._blocking(self._rewind, to)

    async def arewind(self, to: int = -1) -> None:
        await self._awaiting(self._rewind, to)

    def ui_elements(self) -> list[Json]:
        """An element for each setting in force, with its `value`."""
        return wait_for(self.aui_elements())

    async def aui_elements(self) -> list[Json]:
        registry = self._runtime.registry
        config = await self._journal.run(lambda: self.config)
        models = [] if config["local"] else await registry.provider(config).get_models(config)
        active = registry.activate(config, registry.provider(config).select_model(config, models))
        drawn = [
            element
            for plugin in (active.provider, *active.extensions)
            for element in plugin.get_ui_elements(config, active.model, models)
        ]
        drawn += ui.elements(HOST_SETTINGS)
        return [{"value": config.get(element.get("key", "")), **element} for element in drawn]

    # The code that the twins share

    def _start(
        self,
        loop: asyncio.AbstractEventLoop,
        reader: Emit | None,
        prompt: str | None,
        options: Json,
        detach: bool = False,
    ) -> Run:
        request_id = options.pop("request_id", None) or f"turn_{new_id()}"
        order = Order.of(prompt, options, self._runtime.registry.schema)
        if self._streamed:
            self._streamed.cancel()
        run = Run(request_id, self._journal.row.key, loop)
        run.detached = detach
        self._streamed = run if reader and not detach else None
        self._runtime.runs.start(
            run, Turn(self._runtime, self._journal, order, run, reader).perform
        )
        return run

    def _blocking(self, function: Callable[..., T], *arguments: Any) -> T:
        self._outwait_cancelled()
        return function(*arguments)

    async def _awaiting(self, function: Callable[..., T], *arguments: Any) -> T:
        for run in self._runtime.runs.ending(self._journal.row.key):
            await run.over()
        return await self._journal.run(function, *arguments)

    def _outwait_cancelled(self) -> None:
        for run in self._runtime.runs.ending(self._journal.row.key):
            run.join()

    def _history(self) -> History:
        return self._blocking(self._journal.refresh)

    def _converter(self) -> views.Converter:
        return self._runtime.converter(self._journal.row.overrides)

    def _decide(self, call_id: str, allow: bool, reason: str | None) -> None:
        if not isinstance(allow, bool):
            raise ConfigError("allow is True or False.")
        with self._journal.claimed() as history:
            calls = pending(history, self._converter())
            waiting = [call.call_id for call in calls if call.waits_for == "approval" or not allow]
            if call_id not in waiting:
                raise ConfigError(
                    f"No call {call_id!r} waits for a decision. "
                    f"Waiting: {', '.join(waiting) or 'none'}."
                )
            self._journal.append([decision_entry(call_id, allow, reason and clean_text(reason))])

    def _configure(self, changes: Json) -> None:
        runtime = self._runtime

        def revise(stored: Json) -> Json:
            below = runtime.levels((stored | changes).get("preset"))
            revised = runtime.registry.schema.revise(below, stored, changes)
            runtime.config(revised)
            return dict(copy(revised))

        self._journal.revise_overrides(revise)

    def _extend(self, messages: Iterable[Any]) -> None:
        with self._journal.claimed() as history:
            converter = self._converter()
            origin = converter.provider.origin(self._runtime.config(self._journal.row.overrides))
            if entries := adopt(messages, history, converter, origin):
                self._journal.append([*close_calls(history, converter), *entries])

    def _fork(self, at: int | None, session_id: str | None) -> "Session":
        history, store, row = self._journal.refresh(), self._journal.store, self._journal.row
        entries = history.entries[: history.end_of_turns(at)]
        now = time.time()
        forked = replace(
            row,
            id=checked_id(session_id or new_session_id()) if store else "",
            key=new_id(),
            head=entries[-1].id if entries else None,
            aside=None,
            created=now,
            updated=now,
        )
        if store and not store.fork(row, forked):
            raise ConfigError(f"Session {forked.id!r} exists already. Choose another id.")
        return Session(self._runtime, Journal(store, forked, entries))

    def _rewind(self, to: int) -> None:
        with self._journal.claimed() as history:
            if (end := history.end_of_turns(to)) < len(history.entries):
                self._journal.rewind(end)


def checked_id(session_id: object) -> str:
    if isinstance(session_id, str) and 0 < len(session_id) <= 200 and session_id.isprintable():
        return session_id
    raise ConfigError("A session id is a string of 1 to 200 printable characters.")
