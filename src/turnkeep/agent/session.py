"""A conversation. Each method that does I/O has an async twin, over the same code."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Mapping, Sequence
from contextlib import aclosing, suppress
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, TypeVar, overload

from turnkeep.agent.assets import Assets
from turnkeep.agent.streams import AsyncStream, Mailbox, Stream
from turnkeep.core.attachments import AttachmentLike
from turnkeep.core.converter import Converter
from turnkeep.core.errors import ConfigError, SessionBusy
from turnkeep.core.events import Emit, Event
from turnkeep.core.history import History, Status, new_id
from turnkeep.core.inputs import checked_name
from turnkeep.core.messages import Message, Native, Out, Reply, ToolCall
from turnkeep.core.secrets import redact_content
from turnkeep.core.settings import Config
from turnkeep.core.usage import Usage
from turnkeep.engine import compaction, control, edits, views
from turnkeep.engine import follow as following
from turnkeep.engine.preview import count_tokens, request_body
from turnkeep.engine.spec import AgentSpec
from turnkeep.engine.tasks import TurnTask
from turnkeep.engine.tokens import TokenCount, context_tokens
from turnkeep.engine.turn import Turn
from turnkeep.engine.turn_input import Prompt, Remembered, TurnInput, unsent
from turnkeep.store.journal import Journal
from turnkeep.util.jsonio import Json, clean_text, copy
from turnkeep.util.sync_loop import background_loop, wait_for
from turnkeep.util.text import one_line
from turnkeep.util.threads import in_thread, to_the_end

if TYPE_CHECKING:
    from typing_extensions import TypeForm

T = TypeVar("T")
Results = Mapping[str, Any] | None


class Session:
    """One conversation, which runs one turn at a time. Get one from `Agent.session`.

    Properties such as `messages` read the store, so they block. On an event loop, use
    `amessages`, `apending`, `astatus` and `aunfinished`.
    """

    def __init__(self, spec: AgentSpec, journal: Journal) -> None:
        self._spec, self._layers, self._journal = spec, spec.layers, journal
        self._streamed: TurnTask | None = None
        self._remembered: Remembered = {}

    def __repr__(self) -> str:
        return f"Session({self.id!r})"

    # Turns

    @overload
    def send(
        self, prompt: Prompt, *, output: "TypeForm[Out]", instructions: str | None = None,
        attachments: Sequence[AttachmentLike] = (), idempotency_key: str | None = None,
        request_id: str | None = None,
        model: str | None = None, max_tokens: int | None = None, max_rounds: int | None = None,
        max_cost: float | None = None, max_seconds: float | None = None, **options: Any,
    ) -> Reply[Out]: ...  # fmt: skip
    @overload
    def send(
        self, prompt: Prompt, *, instructions: str | None = None,
        attachments: Sequence[AttachmentLike] = (), idempotency_key: str | None = None,
        request_id: str | None = None,
        model: str | None = None, max_tokens: int | None = None, max_rounds: int | None = None,
        max_cost: float | None = None, max_seconds: float | None = None, **options: Any,
    ) -> Reply[Any]: ...  # fmt: skip
    def send(self, prompt: Prompt, **options: Any) -> Any:
        """Run one whole turn, tool rounds included. Any setting given holds for this turn alone.

        Args:
            prompt: A string, or a list of blocks in the provider's format.
            request_id: The name by which `Agent.cancel` and `follow` find the turn.
            attachments: Images, PDFs and text files, as paths, bytes or URLs.
            output: A type or a JSON schema, for structured output.
            instructions: Text for this turn alone. It leaves the cached prefix as it is.
            outside_tools: Tools for this turn alone, which wait for outside results.
            context: Any object, for tools and hooks. It is never stored or sent.
            idempotency_key: A repeat gives that turn's reply, or finishes the turn. The same key
                with another prompt, model or setup raises ConfigError.
        """
        return self._start(background_loop(), prompt or "", options).result()

    @overload
    async def asend(
        self, prompt: Prompt, *, output: "TypeForm[Out]", instructions: str | None = None,
        attachments: Sequence[AttachmentLike] = (), idempotency_key: str | None = None,
        request_id: str | None = None,
        model: str | None = None, max_tokens: int | None = None, max_rounds: int | None = None,
        max_cost: float | None = None, max_seconds: float | None = None, **options: Any,
    ) -> Reply[Out]: ...  # fmt: skip
    @overload
    async def asend(
        self, prompt: Prompt, *, instructions: str | None = None,
        attachments: Sequence[AttachmentLike] = (), idempotency_key: str | None = None,
        request_id: str | None = None,
        model: str | None = None, max_tokens: int | None = None, max_rounds: int | None = None,
        max_cost: float | None = None, max_seconds: float | None = None, **options: Any,
    ) -> Reply[Any]: ...  # fmt: skip
    async def asend(self, prompt: Prompt, **options: Any) -> Any:
        return await self._start(asyncio.get_running_loop(), prompt or "", options).aresult()

    @overload
    def stream(
        self, prompt: Prompt | None, *, output: "TypeForm[Out]",
        detach: bool = False, discards: bool = False,
        model: str | None = None, max_tokens: int | None = None, max_rounds: int | None = None,
        max_cost: float | None = None, max_seconds: float | None = None, **options: Any,
    ) -> Stream[Out]: ...  # fmt: skip
    @overload
    def stream(
        self, prompt: Prompt | None, *,
        detach: bool = False, discards: bool = False,
        model: str | None = None, max_tokens: int | None = None, max_rounds: int | None = None,
        max_cost: float | None = None, max_seconds: float | None = None, **options: Any,
    ) -> Stream[Any]: ...  # fmt: skip
    def stream(self, prompt: Prompt | None, **options: Any) -> Any:
        """The same turn as events. It starts at once. A prompt of None resumes.

        With `detach`, it outlives its reader. With `discards`, a reply that broke off is asked for
        again, after a `discard` event.
        """
        queue: SimpleQueue[Event | None] = SimpleQueue()
        return Stream(self._start(background_loop(), prompt, options, queue.put), queue)

    @overload
    def astream(
        self, prompt: Prompt | None, *, output: "TypeForm[Out]",
        detach: bool = False, discards: bool = False,
        model: str | None = None, max_tokens: int | None = None, max_rounds: int | None = None,
        max_cost: float | None = None, max_seconds: float | None = None, **options: Any,
    ) -> AsyncStream[Out]: ...  # fmt: skip
    @overload
    def astream(
        self, prompt: Prompt | None, *,
        detach: bool = False, discards: bool = False,
        model: str | None = None, max_tokens: int | None = None, max_rounds: int | None = None,
        max_cost: float | None = None, max_seconds: float | None = None, **options: Any,
    ) -> AsyncStream[Any]: ...  # fmt: skip
    def astream(self, prompt: Prompt | None, **options: Any) -> Any:
        mailbox, loop = Mailbox(), asyncio.get_running_loop()
        return AsyncStream(self._start(loop, prompt, options, mailbox.put), mailbox)

    @overload
    def resume(
        self, results: Results = None, *, output: "TypeForm[Out]",
        model: str | None = None, max_tokens: int | None = None, max_rounds: int | None = None,
        max_cost: float | None = None, max_seconds: float | None = None, **options: Any,
    ) -> Reply[Out]: ...  # fmt: skip
    @overload
    def resume(
        self, results: Results = None, *,
        model: str | None = None, max_tokens: int | None = None, max_rounds: int | None = None,
        max_cost: float | None = None, max_seconds: float | None = None, **options: Any,
    ) -> Reply[Any]: ...  # fmt: skip
    def resume(self, results: Results = None, **options: Any) -> Any:
        """Go on with a turn that failed, was interrupted or is paused.

        `results` has outside results, by call id. If the turn is over, its reply is given again.
        """
        options["results"] = results
        return self._start(background_loop(), None, options).result()

    @overload
    async def aresume(
        self, results: Results = None, *, output: "TypeForm[Out]",
        model: str | None = None, max_tokens: int | None = None, max_rounds: int | None = None,
        max_cost: float | None = None, max_seconds: float | None = None, **options: Any,
    ) -> Reply[Out]: ...  # fmt: skip
    @overload
    async def aresume(
        self, results: Results = None, *,
        model: str | None = None, max_tokens: int | None = None, max_rounds: int | None = None,
        max_cost: float | None = None, max_seconds: float | None = None, **options: Any,
    ) -> Reply[Any]: ...  # fmt: skip
    async def aresume(self, results: Results = None, **options: Any) -> Any:
        options["results"] = results
        return await self._start(asyncio.get_running_loop(), None, options).aresult()

    # A turn, from outside

    def submit(self, prompt: Prompt, **options: Any) -> str:
        """Store a turn for a worker to run, and return its request id."""
        return control.submit(self._spec, self._journal, prompt, options)

    async def asubmit(self, prompt: Prompt, **options: Any) -> str:
        return await self._apart(control.submit, self._spec, self._journal, prompt, options)

    def follow(self, request_id: str | None = None) -> Generator[Event, None, None]:
        """A turn's events from its start, wherever it runs. By default the current or next one."""
        self._wait_until_begun()
        turn = request_id or following.current_turn(self._journal.progress())
        return _blocking_events(self._batches(turn) if turn else None)

    def afollow(self, request_id: str | None = None) -> AsyncGenerator[Event, None]:
        here = [task for task in self._spec.tasks.of(self._journal.row.key) if task.can_drain]

        async def events() -> AsyncGenerator[Event, None]:
            await self._await_begun()
            turn = request_id or next((task.request_id for task in here), None)
            if turn := turn or following.current_turn(
                await self._journal.run(self._journal.progress)
            ):
                async with aclosing(self._batches(turn)) as batches:
                    async for batch in batches:
                        for event in batch:
                            yield event

        return events()

    def steer(self, text: str) -> bool:
        """Give words to the running turn, for its next request. False if none is running."""
        self._wait_until_begun()
        return control.steer(self._layers, self._journal, text)

    async def asteer(self, text: str) -> bool:
        await self._await_begun()
        return await self._journal.run(control.steer, self._layers, self._journal, text)

    @property
    def undelivered(self) -> list[str]:
        """Steering that came too late for its turn. A resume of that turn delivers it."""
        return [*map(self._converter().text, self._blocking(self._journal.undelivered))]

    def take_undelivered(self) -> list[str]:
        """The same, after which the session forgets it."""
        take = partial(self._journal.undelivered, forget=True)
        return [*map(self._converter().text, self._blocking(take))]

    async def atake_undelivered(self) -> list[str]:
        return await self._awaiting(self.take_undelivered)

    def cancel(self) -> bool:
        """Stop whatever runs, is queued or is paused. Returns whether there was something."""
        was_stored = control.cancel(self._layers, self._journal)
        were_here = [task.end() for task in self._spec.tasks.of(self._journal.row.key)]
        return was_stored or any(were_here)

    async def acancel(self) -> bool:
        return await self._apart(self.cancel)

    def decide(
        self, call_id: str, allow: bool, reason: str | None = None, input: Json | None = None
    ) -> None:
        """Allow or deny a pending call, perhaps with other arguments."""
        self._blocking(control.decide, self._spec, self._journal, call_id, allow, reason, input)

    async def adecide(
        self, call_id: str, allow: bool, reason: str | None = None, input: Json | None = None
    ) -> None:
        await self._spec.tasks.outwait(self._journal.row.key)
        await self._apart(control.decide, self._spec, self._journal, call_id, allow, reason, input)

    def answer(self, call_id: str, result: Any) -> None:
        """Store a pending call's outside result. An exception is an error result."""
        self._blocking(control.answer, self._layers, self._journal, call_id, result)

    async def aanswer(self, call_id: str, result: Any) -> None:
        await self._spec.tasks.outwait(self._journal.row.key)
        await self._apart(control.answer, self._layers, self._journal, call_id, result)

    @property
    def status(self) -> Status:
        return self._blocking(self._journal.progress).status

    async def astatus(self) -> Status:
        return (await self._awaiting(self._journal.progress)).status

    @property
    def unfinished(self) -> list[str]:
        """The request ids of the turn under way and of the submitted ones, in order."""
        return following.unfinished(self._blocking(self._journal.progress))

    async def aunfinished(self) -> list[str]:
        return following.unfinished(await self._awaiting(self._journal.progress))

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
        """The first prompt, until the session is renamed."""
        return self._journal.row.title

    @property
    def messages(self) -> list[Message]:
        """The conversation as core messages. Changing them changes no history."""
        return views.messages(self._history().entries, self._converter())

    @property
    def native_messages(self) -> list[Native]:
        """The conversation as stored, in the provider's format."""
        return views.native_messages(self._history().entries)

    def request_body(self) -> Json:
        """The history, model and options, as keywords that the provider's own SDK can send."""
        return self._blocking(request_body, self._layers, self._journal)

    async def arequest_body(self) -> Json:
        return await self._awaiting(self.request_body)

    @property
    def system(self) -> list[Json]:
        """The system prompt as last stored, in fragments, each with its source data."""
        setup = self._history().setup
        return list(copy(setup["system"])) if setup else []

    @property
    def pending(self) -> list[ToolCall]:
        """Calls that wait for an approval or an outside result."""
        return self._blocking(control.pending, self._layers, self._journal)

    @property
    def usage(self) -> Usage:
        """The total of all its turns."""
        self._history()
        return self._journal.totals.session

    @property
    def assets(self) -> Assets:
        """Its images and documents."""
        return Assets(self._spec.tasks, self._journal, self._converter())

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
        return await count_tokens(self._spec, self._journal, prompt)

    @property
    def overrides(self) -> Json:
        """The settings that are stored with it."""
        self._history()
        return dict(copy(self._journal.row.overrides))

    @property
    def config(self) -> Config:
        """The settings in force, with the source of each."""
        return self._layers.config(self.overrides)

    def last_messages(self, count: int) -> list[Message]:
        """The end of `messages`, at a cost that depends little on the rest."""
        return views.last_messages(self._history().entries, self._converter(), count)

    async def amessages(self, last: int | None = None) -> list[Message]:
        return await self._awaiting(
            lambda: self.messages if last is None else self.last_messages(last)
        )

    async def apending(self) -> list[ToolCall]:
        return await self._awaiting(lambda: self.pending)

    def all_messages(self) -> list[Message]:
        """The messages, with failed and rewound ones (marked `set_aside`) among them."""
        entries, store = self._history().entries, self._journal.store
        written = store.written_by(self._journal.row) if store else []
        return views.all_messages(entries, written, self._converter())

    def check_ready(self) -> None:
        """Raise ConfigError if no request could be made with these settings, as without a key."""
        config = self.config
        self._layers.registry.provider(config["provider"]).check_ready(config)

    def redactor(self) -> Callable[[str], str]:
        """What takes the known secrets out of text, as `context.redact` does for a tool."""
        return partial(redact_content, secrets=self._journal.secrets(self.config))

    # Changes

    def configure(self, **overrides: Any) -> None:
        """Store settings with the session. None removes one; a secret is refused."""
        changes = self._layers.registry.schema.check(overrides)
        edits.configure(self._layers, self._journal, changes)

    async def aconfigure(self, **overrides: Any) -> None:
        changes = self._layers.registry.schema.check(overrides)
        await self._journal.run(edits.configure, self._layers, self._journal, changes)

    def compact(
        self, *, instructions: str | None = None, request_id: str | None = None
    ) -> str | None:
        """Put a summary in place of the old turns, and return it. None if there are none."""
        summary: str | None = self._compaction(background_loop(), request_id, instructions).result()
        return summary

    async def acompact(
        self, *, instructions: str | None = None, request_id: str | None = None
    ) -> str | None:
        task = self._compaction(asyncio.get_running_loop(), request_id, instructions)
        summary: str | None = await task.aresult()
        return summary

    def rename(self, title: str) -> None:
        if not isinstance(title, str):
            raise ConfigError('A title is a string. To remove it, give "".')
        self._journal.update(title=one_line(clean_text(title), 200) or None)

    async def arename(self, title: str) -> None:
        await self._journal.run(self.rename, title)

    def extend(self, messages: Iterable[Any]) -> None:
        """Append a history made elsewhere: core messages, native mappings or SDK objects."""
        self._blocking(edits.extend, self._layers, self._journal, messages)

    async def aextend(self, messages: Iterable[Any]) -> None:
        await self._awaiting(edits.extend, self._layers, self._journal, messages)

    def fork(self, at: int | None = None, *, id: str | None = None) -> "Session":
        """A new session that shares the first `at` turns (negative: all but the last few)."""
        return Session(self._spec, self._blocking(edits.fork, self._journal, at, id))

    async def afork(self, at: int | None = None, *, id: str | None = None) -> "Session":
        return Session(self._spec, await self._awaiting(edits.fork, self._journal, at, id))

    def rewind(self, to: int = -1) -> None:
        """Keep the first `to` turns (negative: drop the last few). The rest stays in the store."""
        self._blocking(edits.rewind, self._journal, to)

    async def arewind(self, to: int = -1) -> None:
        await self._awaiting(edits.rewind, self._journal, to)

    def ui_elements(self) -> list[Json]:
        """An element for each setting in force, with its `value`."""
        return wait_for(self.aui_elements())

    async def aui_elements(self) -> list[Json]:
        config = await self._journal.run(lambda: self.config)
        return await self._layers.registry.ui_elements(config)

    def _history(self) -> History:
        return self._blocking(self._journal.refresh)

    def _converter(self) -> Converter:
        return self._layers.converter(self._journal.row.overrides)

    def _start(
        self,
        loop: asyncio.AbstractEventLoop,
        prompt: Prompt | None,
        options: Json,
        reader: Emit | None = None,
    ) -> TurnTask:
        """The options are checked in place, so that no frame keeps a bare secret."""
        spec, journal, began = self._spec, self._journal, time.time()
        try:
            request_id = options.pop("request_id", None) or f"turn_{new_id()}"
            is_detached = bool(reader and options.pop("detach", False))
            if reader:
                options.setdefault("discards", False)
            given = TurnInput.of(prompt, options, spec)
            if self._streamed:
                self._streamed.cancel()
            ending = spec.tasks.ending(journal.row.key)
            if any(each.loop is not loop and not each.can_end_while_blocking() for each in ending):
                raise SessionBusy(
                    "A cancelled async turn of this session has yet to end on its event loop. "
                    "Await its stream's aclose() first, or use asend."
                )
            task = TurnTask(checked_name(request_id, "request_id"), journal.row.key, loop)
            task.detached, task.can_drain = is_detached, True
            self._streamed = task if reader and not is_detached else None
            spec.tasks.start(task, Turn(spec, journal, given, task, reader, self._remembered).run)
        except BaseException as error:
            if prompt is not None:
                unsent.note(journal.row.key, began, error)
            raise
        return task

    def _compaction(
        self, loop: asyncio.AbstractEventLoop, request_id: str | None, instructions: str | None
    ) -> TurnTask:
        name = checked_name(request_id or f"compaction_{new_id()}", "request_id")
        task = TurnTask(name, self._journal.row.key, loop)

        async def work() -> str | None:
            await self._spec.tasks.outwait(task.session_key, task)
            return await compaction.compact(self._spec, self._journal, task, instructions)

        self._spec.tasks.start(task, work)
        return task

    def _batches(self, request_id: str) -> AsyncGenerator[list[Event], None]:
        turn = checked_name(request_id, "request_id")
        return following.follow(self._journal, self._converter(), turn, self._spec.output)

    def _unbegun(self) -> list[TurnTask]:
        """Turns that were started here a moment ago, and that the store does not show yet."""
        return [
            t for t in self._spec.tasks.of(self._journal.row.key) if t.can_drain and not t.has_begun
        ]

    def _wait_until_begun(self) -> None:
        while any(task.can_end_while_blocking() for task in self._unbegun()):
            time.sleep(0.001)

    async def _await_begun(self) -> None:
        while any(task.loop.is_running() for task in self._unbegun()):
            await asyncio.sleep(0.001)

    async def _apart(self, function: Callable[..., T], *arguments: Any) -> T:
        """For what may wait for a writer, who needs the store's own threads."""
        return await to_the_end(in_thread(function, *arguments))

    def _blocking(self, function: Callable[..., T], *arguments: Any) -> T:
        """All but a turn waits until a cancelled turn is over."""
        self._spec.tasks.join_ending(self._journal.row.key)
        return function(*arguments)

    async def _awaiting(self, function: Callable[..., T], *arguments: Any) -> T:
        await self._spec.tasks.outwait(self._journal.row.key)
        return await self._journal.run(function, *arguments)


def _blocking_events(
    batches: AsyncGenerator[list[Event], None] | None,
) -> Generator[Event, None, None]:
    async def step() -> list[Event]:
        return await anext(batches, []) if batches else []

    loop = background_loop()
    try:
        while batch := wait_for(step()):
            yield from batch
    finally:
        if batches:  # The collector may get here on the loop's own thread, so nothing waits.
            asyncio.run_coroutine_threadsafe(_close(batches), loop)


async def _close(batches: AsyncGenerator[list[Event], None]) -> None:
    with suppress(RuntimeError):  # After Ctrl-C, its last step is still being cancelled.
        await batches.aclose()
