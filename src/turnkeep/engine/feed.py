"""A turn's events, on their way to its reader, its followers and its parent.

No delta is kept until somebody follows, and none is made until somebody reads. When a follower
joins, the provider gives what has arrived once more.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from turnkeep.core.converter import Converter
from turnkeep.core.events import (
    DiscardEvent,
    Emit,
    Event,
    JsonPreview,
    OutputEvent,
    RoundEndEvent,
    RoundStartEvent,
    SubagentEvent,
    ToolCallEvent,
)
from turnkeep.core.history import Entry, History, new_id
from turnkeep.core.messages import OUTPUT_TOOL
from turnkeep.core.records import ReplyMeta
from turnkeep.core.request import RequestState
from turnkeep.core.usage import Usage
from turnkeep.engine.output_route import OutputRoute
from turnkeep.store.channel import Attempt, Channel
from turnkeep.util.jsonio import copy

# Progress and sub-agents could fill a round without end. Followers are kept only the latest.
_MAX_PASSING_EVENTS = 2000


class Feed:
    def __init__(
        self, channel: Channel, reader: Emit | None, parent: "tuple[Feed, str] | None" = None
    ) -> None:
        """A sub-agent's `parent` is its parent's feed, and the call that it serves."""
        self._channel, self._reader, self._parent = channel, reader, parent
        self._children: set[Feed] = set()
        self.attempt = Attempt("", "", 0)
        self._events, self._round = self.attempt.events, 0
        self._passing = 0
        self._unheard: RequestState | None = None
        """The request under way, if its deltas are not being kept."""
        self._has_streamed = self._reader_has_it = False
        self.route: OutputRoute | None = None
        self._preview, self._value = JsonPreview(), None

    @property
    def is_heard(self) -> bool:
        if self._parent:
            return self._parent[0].is_heard
        return bool(self._reader) or self._is_followed

    @property
    def _is_followed(self) -> bool:
        return bool(self._channel.followers) or self._channel.is_published

    def open(self, turn: str, history: History) -> None:
        loop, channel = asyncio.get_running_loop(), self._channel

        def on_follow() -> None:
            with suppress(RuntimeError):  # The loop is closed.
                loop.call_soon_threadsafe(self._listen)

        if self._parent:
            self._parent[0]._children.add(self)
        channel.attempts, channel.is_published, channel.on_follow = (), False, on_follow
        last = history.reply.id if history.reply and history.rounds else ""
        self._begin(Attempt(turn, last, history.rounds))
        channel.changed()

    def close(self, outcome: Any) -> None:
        """Call it once the claim is released."""
        channel = self._channel
        if self._parent:
            self._parent[0]._children.discard(self)
        if channel.attempts and channel.attempts[-1] is self.attempt:  # Or the next turn has begun.
            channel.on_follow = None
            if not channel.followers:
                channel.attempts = ()
        is_wanted = channel.followers and outcome is not None
        channel.outcome = (self.attempt.turn, outcome) if is_wanted else None
        channel.changed()

    def emit(self, event: Event) -> None:
        event.round = self._round
        self._events.append(event)
        if self._channel.waiters:
            self._channel.wake()
        if self._reader:
            self._reader(event)
        elif self._parent:
            self._tell_parent(event)

    def emit_from_a_call(self, event: Event) -> None:
        self._passing += 1
        if self._passing > _MAX_PASSING_EVENTS:
            self._next(self.attempt.id, self._round)
        self.emit(event)

    # A round

    def start_round(self) -> None:
        self._next(new_id(), self._round + 1)
        event = RoundStartEvent(round=self._round)  # A follower makes its own.
        if self._reader:
            self._reader(event)
        elif self._parent:
            self._tell_parent(event)

    def deltas(self, state: RequestState) -> Emit | None:
        """What a provider is to emit to."""
        reader, round = self._reader, self._round
        self._reader_has_it = bool(reader and not (self.route or self._is_followed))
        self._has_streamed = self.is_heard and not self._reader_has_it
        self._unheard = None if self._has_streamed else state

        def to_the_reader_alone(event: Event) -> None:
            event.round = round
            reader(event)  # type: ignore[misc]

        if self._reader_has_it:
            return to_the_reader_alone
        return (self._emit_delta if self.route else self.emit) if self._has_streamed else None

    def end_request(self) -> None:
        self._unheard = None

    def discard(self) -> None:
        self.emit(DiscardEvent())
        self._next(new_id(), self._round)

    def end_round(self, reply: Entry[ReplyMeta], converter: Converter) -> None:
        if not self._has_streamed and (self._is_followed if self._reader_has_it else self.is_heard):
            with self._catching_up():
                for piece in converter.pieces(reply):
                    self._emit_delta(piece)
        if self.route and self.is_heard:
            self._show_output(self.route.output.plain(converter.of(reply)))
        for event in after_a_reply(reply, converter):
            self.emit(event)

    def _next(self, reply_id: str, round: int) -> None:
        last = self.attempt
        if reply_id != last.id:
            self._has_streamed = self._reader_has_it = False
            self._preview, self._value = JsonPreview(), None
        self._begin(Attempt(last.turn, reply_id, round, last.number + 1, len(last.events)))

    def _begin(self, attempt: Attempt) -> None:
        self.attempt, self._events, self._round = attempt, attempt.events, attempt.round
        self._passing = 0
        self._channel.begin(attempt)

    def _listen(self) -> None:
        if (state := self._unheard) and (listen := state.get("listen")):
            self._unheard, self._has_streamed = None, True
            with self._catching_up():
                listen(self._emit_delta)
        for child in self._children:
            child._listen()

    @contextmanager
    def _catching_up(self) -> Iterator[None]:
        reader = self._reader
        self._reader = None if self._reader_has_it else reader
        try:
            yield
        finally:
            self._reader = reader

    def _tell_parent(self, event: Event) -> None:
        assert self._parent
        feed, call_id = self._parent
        if event.type != "approval" and feed.is_heard:  # The root asks, under an id of its own.
            feed.emit_from_a_call(SubagentEvent(call_id, event))

    def _emit_delta(self, event: Event) -> None:
        self.emit(event)
        if not (route := self.route):
            return
        if event.type == "text" and route.is_enforced:
            self._preview.add(event.text)
            self._show_output(self._preview(self._preview.length))
        elif event.type == "tool_input" and event.name == OUTPUT_TOOL:
            self._show_output(route.output.unwrapped(event.input))

    def _show_output(self, value: Any) -> None:
        if value is not None and value is not self._value and value != self._value:
            self._value = value
            self.emit(OutputEvent(value))


def after_a_reply(reply: Entry[ReplyMeta], converter: Converter) -> Iterator[Event]:
    meta = reply.meta
    yield RoundEndEvent(Usage.from_dict(meta.get("usage")), meta["stop_reason"])
    for call in converter.of(reply)["metadata"].get("tool_calls", ()) if "call_ids" in meta else ():
        yield ToolCallEvent(call["id"], call["name"], copy(call["input"]))
    if meta.get("invalid"):
        yield DiscardEvent()
