"""A conversation. Each method that does I/O has an async twin, over the same code."""

import asyncio
from collections.abc import Iterable, Mapping, Sequence
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, cast

from turnkeep.agent.assets import Assets
from turnkeep.agent.driver import Driver
from turnkeep.agent.streams import AsyncStream, Mailbox, Stream
from turnkeep.core.attachments import AttachmentLike
from turnkeep.core.config import Config
from turnkeep.core.errors import ConfigError
from turnkeep.core.events import Event
from turnkeep.core.history import History
from turnkeep.core.messages import Message, Native, Reply, ToolCall
from turnkeep.core.usage import Usage
from turnkeep.engine import edits, upkeep, views
from turnkeep.engine.journal import Journal
from turnkeep.engine.spec import AgentSpec
from turnkeep.engine.tokens import TokenCount, context_tokens
from turnkeep.tools.calls import pending
from turnkeep.util.jsonio import Json, clean_text, copy
from turnkeep.util.sync_loop import background_loop, wait_for
from turnkeep.util.text import one_line

if TYPE_CHECKING:
    import typing_extensions

    Out = typing_extensions.TypeVar("Out", default=Any)


class Session:
    """Get one from `Agent.session`."""

    def __init__(self, runtime: AgentSpec, journal: Journal) -> None:
        self._runtime = runtime
        self._journal = journal
        self._driver = Driver(runtime, journal)

    def __repr__(self) -> str:
        return f"Session({self.id!r})"

    # Turns

    def send(
        self,
        prompt: str,
        *,
        request_id: str | None = None,
        attachments: Sequence[AttachmentLike] = (),
        output: "type[Out] | Json | None" = None,
        context: Any = None,
        idempotency_key: str | None = None,
        **config: Any,
    ) -> "Reply[Out]":
        """Run one whole turn, tool rounds included. `config` holds for this turn alone."""
        _add_options(config, request_id, attachments, output, context, idempotency_key)
        return cast(
            "Reply[Out]", self._driver.turn(background_loop(), prompt or "", config).result()
        )

    async def asend(
        self,
        prompt: str,
        *,
        request_id: str | None = None,
        attachments: Sequence[AttachmentLike] = (),
        output: "type[Out] | Json | None" = None,
        context: Any = None,
        idempotency_key: str | None = None,
        **config: Any,
    ) -> "Reply[Out]":
        _add_options(config, request_id, attachments, output, context, idempotency_key)
        run = self._driver.turn(asyncio.get_running_loop(), prompt or "", config)
        return cast("Reply[Out]", await run.aresult())

    def stream(self, prompt: str | None, *, detach: bool = False, **options: Any) -> Stream:
        """The same turn as events, with the options of `send`. It starts at once.

        With `detach`, it finishes without its reader.
        """
        queue: SimpleQueue[Event | None] = SimpleQueue()
        return Stream(
            self._driver.turn(background_loop(), prompt, options, queue.put, detach), queue
        )

    def astream(self, prompt: str | None, *, detach: bool = False, **options: Any) -> AsyncStream:
        mailbox, loop = Mailbox(), asyncio.get_running_loop()
        return AsyncStream(self._driver.turn(loop, prompt, options, mailbox.put, detach), mailbox)

    def resume(self, results: Mapping[str, Any] | None = None, **options: Any) -> Reply[Any]:
        """Go on with a turn that failed, was interrupted or is paused."""
        options["results"] = results
        return cast(Reply[Any], self._driver.turn(background_loop(), None, options).result())

    async def aresume(self, results: Mapping[str, Any] | None = None, **options: Any) -> Reply[Any]:
        options["results"] = results
        run = self._driver.turn(asyncio.get_running_loop(), None, options)
        return cast(Reply[Any], await run.aresult())

    def decide(self, call_id: str, allow: bool, reason: str | None = None) -> None:
        """Allow or deny a pending call. The next `resume` acts on it."""
        self._driver.blocking(edits.decide, self._runtime, self._journal, call_id, allow, reason)

    async def adecide(self, call_id: str, allow: bool, reason: str | None = None) -> None:
        await self._driver.awaiting(
            edits.decide, self._runtime, self._journal, call_id, allow, reason
        )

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
        self._history()
        return self._journal.totals.session

    @property
    def assets(self) -> Assets:
        return Assets(self._driver, self._journal, self._converter())

    @property
    def context_fill(self) -> float | None:
        """The share of the model's window in use. None until a reply has shown its size."""
        history = self._history()
        window = history.reply and history.reply.meta.get("context_window")
        return min(1.0, context_tokens(history, self._converter()) / window) if window else None

    def count_tokens(self, prompt: str | None = None) -> TokenCount:
        """The size of the next request, `prompt` included: the endpoint's count, or an estimate."""
        return wait_for(self.acount_tokens(prompt))

    async def acount_tokens(self, prompt: str | None = None) -> TokenCount:
        return await upkeep.count_tokens(self._runtime, self._journal, prompt)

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
        return views.last_messages(self._history().entries, self._converter(), count)

    async def amessages(self, last: int | None = None) -> list[Message]:
        return await self._driver.awaiting(
            lambda: self.messages if last is None else self.last_messages(last)
        )

    async def apending(self) -> list[ToolCall]:
        return await self._driver.awaiting(lambda: self.pending)

    def all_messages(self) -> list[Message]:
        """The messages, with failed and rewound ones (marked `set_aside`) among them."""
        entries, store = self._history().entries, self._journal.store
        written = store.written_by(self._journal.row) if store else []
        return views.all_messages(entries, written, self._converter())

    def check_ready(self) -> None:
        """Raise ConfigError if no request could be made with these settings, as without a key."""
        config = self.config
        self._runtime.registry.provider(config).check_ready(config)

    # Changes

    def configure(self, **overrides: Any) -> None:
        """Store settings with the session. None removes one; a secret is refused."""
        changes = self._runtime.registry.schema.check(overrides)
        edits.configure(self._runtime, self._journal, changes)

    async def aconfigure(self, **overrides: Any) -> None:
        changes = self._runtime.registry.schema.check(overrides)
        await self._journal.run(edits.configure, self._runtime, self._journal, changes)

    def compact(self, *, request_id: str | None = None) -> str | None:
        """Put a summary in place of the old turns, and return it. None if there are none."""
        summary: str | None = self._driver.compaction(background_loop(), request_id).result()
        return summary

    async def acompact(self, *, request_id: str | None = None) -> str | None:
        run = self._driver.compaction(asyncio.get_running_loop(), request_id)
        summary: str | None = await run.aresult()
        return summary

    def rename(self, title: str) -> None:
        if not isinstance(title, str):
            raise ConfigError('A title is a string. To remove it, give "".')
        self._journal.update(title=one_line(clean_text(title), 200) or None)

    async def arename(self, title: str) -> None:
        await self._journal.run(self.rename, title)

    def extend(self, messages: Iterable[Any]) -> None:
        """Append a history made elsewhere: core messages, native mappings or SDK objects."""
        self._driver.blocking(edits.extend, self._runtime, self._journal, messages)

    async def aextend(self, messages: Iterable[Any]) -> None:
        await self._driver.awaiting(edits.extend, self._runtime, self._journal, messages)

    def fork(self, at: int | None = None, *, id: str | None = None) -> "Session":
        """A new session that shares the first `at` turns (negative: all but the last few)."""
        return Session(self._runtime, self._driver.blocking(edits.fork, self._journal, at, id))

    async def afork(self, at: int | None = None, *, id: str | None = None) -> "Session":
        return Session(
            self._runtime, await self._driver.awaiting(edits.fork, self._journal, at, id)
        )

    def rewind(self, to: int = -1) -> None:
        """Keep the first `to` turns (negative: drop the last few). The rest stays in the store."""
        self._driver.blocking(edits.rewind, self._journal, to)

    async def arewind(self, to: int = -1) -> None:
        await self._driver.awaiting(edits.rewind, self._journal, to)

    def ui_elements(self) -> list[Json]:
        """An element for each setting in force, with its `value`."""
        return wait_for(self.aui_elements())

    async def aui_elements(self) -> list[Json]:
        config = await self._journal.run(lambda: self.config)
        return await self._runtime.registry.ui_elements(config)

    def _history(self) -> History:
        return self._driver.blocking(self._journal.refresh)

    def _converter(self) -> views.Converter:
        return self._runtime.converter(self._journal.row.overrides)


def _add_options(config: Json, *values: Any) -> None:
    """In place, since settings are checked in place, so that no frame keeps a bare secret."""
    names = "request_id", "attachments", "output", "context", "idempotency_key"
    config.update(zip(names, values, strict=True))
