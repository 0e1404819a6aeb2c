"""Following a turn from anywhere: stored rounds from its entries, and the rest from its channel.

The two sources overlap, and either may be ahead. `_Told` lets each piece through once.
"""

import asyncio
from collections import Counter
from collections.abc import AsyncGenerator, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from turnkeep.core import errors
from turnkeep.core.converter import Converter
from turnkeep.core.errors import ProviderRequestCancelled, TurnInterrupted
from turnkeep.core.events import ApprovalEvent, DiscardEvent, DoneEvent, Event, RoundStartEvent
from turnkeep.core.history import Entry, History, Status
from turnkeep.core.messages import Reply
from turnkeep.engine import views
from turnkeep.engine.feed import after_a_reply
from turnkeep.store.channel import Attempt
from turnkeep.store.journal import Journal
from turnkeep.store.queue import UNFINISHED, Progress
from turnkeep.tools.calls import calls_of, pending
from turnkeep.tools.executor import result_event
from turnkeep.tools.output import Output


class _Stored(NamedTuple):
    """A turn, as the store has it now."""

    entries: Sequence[Entry] = ()
    is_live: bool = False
    status: Status | None = None
    """The session's, if this is its latest turn."""
    span: tuple[int, int | None] | None = None
    """Where it is in `history`, if it is on the branch."""
    history: History | None = None


def unfinished(progress: Progress) -> list[str]:
    has_begun = progress.status in UNFINISHED
    begun = [progress.request_id] if has_begun and progress.request_id else []
    return [*dict.fromkeys([*begun, *progress.queue])]


def current_turn(progress: Progress) -> str | None:
    has_died = progress.status == "interrupted" and not progress.queue
    if (progress.status == "running" or has_died) and progress.request_id:
        return progress.request_id
    return progress.queue[0] if progress.queue and progress.status != "waiting" else None


async def follow(
    journal: Journal, converter: Converter, request_id: str, output: Output | None
) -> AsyncGenerator[list[Event], None]:
    channel, follower = journal.channel, _Follower(journal, converter, request_id)
    channel.followers.add(follower)
    try:
        if journal.store:
            journal.store.mirror.add(journal.row.key, channel)
        if listen := channel.on_follow:
            listen()
        while True:
            channel.waiters.append(waiter := asyncio.get_running_loop().create_future())
            if events := await follower.news():
                yield events
            if not follower.stored.is_live:
                break
            await waiter
        if reply := follower.outcome_here() or await journal.run(follower.outcome, output):
            yield [DoneEvent.of(reply)]
    finally:
        channel.followers.discard(follower)
        channel.wake()


class _Follower:
    def __init__(self, journal: Journal, converter: Converter, request_id: str) -> None:
        self._journal, self._converter, self._turn = journal, converter, request_id
        self.stored = _Stored()
        self._told = _Told()
        self._changes = -1
        self._attempt: Attempt | None = None
        self._read = 0
        self._offsets: Counter[str] = Counter()
        self._was_live = False

    async def news(self) -> list[Event]:
        channel = self._journal.channel
        changes, was_answered = channel.changes, self._was_answered_here()
        attempts = channel.attempts
        events = self._rest_of_attempt()
        new = list(
            attempts[attempts.index(self._attempt) + 1 :] if self._attempt in attempts else attempts
        )
        if len(new) == 2 and new[0].round == new[1].round and new[0].id != new[1].id:
            del new[0]  # It is void.
        is_next = not new or bool(
            self._attempt
            and (new[0].number, new[0].previous_length) == (self._attempt.number + 1, self._read)
        )
        is_new_here = any(each.turn == self._turn for each in new) or self._changes < 0
        is_written_here = channel.on_follow and attempts and attempts[-1].turn == self._turn
        if is_written_here and not self._journal.history.rounds:  # The store has nothing to add.
            self._changes, self._was_live, self.stored = changes, True, _Stored((), True)
        elif is_next and was_answered:
            self.stored = _Stored()
        elif changes != self._changes or (is_new_here and not is_next):
            self._changes = changes
            events += await self._journal.run(self._catch_up)
        for attempt in new:
            if attempt.turn == self._turn:
                self._attempt, self._read, self._offsets = attempt, 0, Counter()
                events += self._rest_of_attempt()
        return events

    def _was_answered_here(self) -> bool:
        channel = self._journal.channel
        turn, reply = channel.outcome or ("", None)
        is_answer = isinstance(reply, Reply) and reply.stop_reason == "end_turn"
        is_heard = self._attempt and channel.attempts and channel.attempts[-1].turn == turn
        return bool(turn == self._turn and is_answer and is_heard and not channel.on_follow)

    def outcome_here(self) -> Reply[Any] | None:
        """What the turn gave, if it ended in this process while it was followed."""
        turn, outcome = self._journal.channel.outcome or ("", None)
        if turn != self._turn or not self._was_live:
            return None
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    def outcome(self, output: Output | None) -> Reply[Any] | None:
        stored, journal = self.stored, self._journal
        if stored.status == "interrupted":
            raise TurnInterrupted(f"The writer of turn {self._turn} is gone. Resume the session.")
        ends = (each for each in reversed(stored.entries) if each.kind in ("reply", "failure"))
        last, has_gone_on = next(ends, None), stored.status in ("idle", "waiting")
        if last and last.kind == "failure" and not (last.meta.get("limit") or has_gone_on):
            if last.meta["stop_reason"] == "cancelled":
                raise ProviderRequestCancelled(f"Request {self._turn} was cancelled.")
            raise errors.from_dict(last.meta.get("error", {"message": "The turn failed."}))
        if not stored.entries:
            return None
        if stored.span and stored.history:
            reply = views.stored_reply(
                journal, stored.history, self._converter.fresh(), *stored.span
            )
        else:
            reply = views.reply(History(stored.entries), self._converter.fresh(), None, 0)
        try:
            return output.fill(reply) if output else reply
        except errors.OutputError:
            if last and last.meta.get("invalid") and stored.status != "waiting":
                raise
            return reply  # The turn may have asked for another type, or none.

    def _rest_of_attempt(self) -> list[Event]:
        if not (attempt := self._attempt):
            return []
        events = attempt.events[self._read :]
        self._read += len(events)
        return self._told.merge(attempt.id, attempt.round, events, self._offsets)

    def _catch_up(self) -> list[Event]:
        self.stored = self._look_up()
        self._was_live |= self.stored.is_live
        entries, told, events = self.stored.entries, self._told, []
        starts = [at for at, each in enumerate(entries) if each.kind == "reply"]
        for round in range(max(1, told.round), len(starts) + 1):
            rest = entries[starts[round - 1] : starts[round] if round < len(starts) else None]
            events += told.merge(
                rest[0].id, round, _replayed(rest, self._converter.fresh()), Counter()
            )
        if (
            not self.stored.is_live
            and entries
            and (last := entries[-1]).kind == "failure"
            and last.message
        ):
            events += told.merge(last.id, len(starts) + 1, self._converter.pieces(last), Counter())
        elif not self.stored.is_live and starts:
            waiting = pending(History(entries), self._converter.fresh())
            asked = [
                ApprovalEvent(c.call_id, c.name, c.input)
                for c in waiting
                if c.waits_for == "approval"
            ]
            events += told.merge(entries[starts[-1]].id, len(starts), asked, Counter())
        return events

    def _look_up(self) -> _Stored:
        journal = self._journal
        progress = journal.progress()  # First, so that the history is at least as new.
        history = journal.refresh()
        entries, start = history.entries, history.turn_by_request.get(self._turn)
        if progress.running_as == self._turn:  # A resume, which is followed as its turn.
            self._turn = progress.request_id or self._turn
            start = history.turn_by_request.get(self._turn)
        is_latest = progress.request_id == self._turn
        is_live = (is_latest and progress.status == "running") or (
            self._turn in progress.queue and not (is_latest and progress.status == "waiting")
        )
        status = progress.status if is_latest else None
        if start is not None:
            self._turn = entries[start].meta.get("request_id", self._turn)
            end = history.end_of_turn(start)
            return _Stored(entries[start:end], is_live, status, (start, end), history)
        if is_live:
            return _Stored((), True)
        aside = journal.written()  # By time, so one cancelled in the queue is amid another's.
        if unbegun := [each for each in aside if each.meta.get("unbegun") == self._turn]:
            return _Stored(unbegun)
        written = History([each for each in aside if "unbegun" not in each.meta])
        start = written.turn_by_request.get(self._turn)
        return _Stored(() if start is None else written.entries[start : written.end_of_turn(start)])


def _replayed(round: Sequence[Entry], converter: Converter) -> Iterator[Event]:
    reply, *rest = round
    yield from converter.pieces(reply)
    yield from after_a_reply(reply, converter)
    calls = {each.call.call_id: each.call for each in calls_of(reply, converter)}
    for entry in rest:
        if entry.kind == "result" and (call := calls.get(entry.meta["call_id"])):
            yield result_event(call, entry, converter)


class _Told:
    """What one follower has been given, of the round that it is in."""

    def __init__(self) -> None:
        self.round, self._id = 0, ""
        self._is_stored = True
        self._characters: Counter[str] = Counter()
        self._keys: set[object] = set()

    def merge(self, id: str, round: int, events: Any, offsets: Counter[str]) -> list[Event]:
        """What is new among these. `offsets` is how much text their source gave before them."""
        if round < self.round or (round == self.round and id != self._id and self._is_stored):
            return []
        news: list[Event] = []
        if id != self._id:
            if self._characters and not self._is_stored:
                news.append(DiscardEvent(round=self.round))
            if round > self.round:
                news.append(RoundStartEvent(round=round))
            self.round, self._id, self._is_stored = round, id, False
            self._characters, self._keys = Counter(), set()
        for event in events:
            if event := self._if_new(event, offsets):
                event.round = round
                news.append(event)
        return news

    def _if_new(self, event: Event, offsets: Counter[str]) -> Event | None:
        match event.type:
            case "text" | "reasoning" | "tool_input":
                end = offsets[event.type] = offsets[event.type] + len(event.text)
                if self._is_stored or (unseen := end - self._characters[event.type]) <= 0:
                    return None
                self._characters[event.type] = end
                return (
                    event
                    if unseen >= len(event.text)
                    else replace(event, text=event.text[-unseen:])
                )
            case "discard" if not self._is_stored:
                self._characters = Counter()
                return event
            case "round_end" | "discard":
                key: object = event.type
                self._is_stored = True
            case "tool_call" | "tool_result":
                key = event.type, event.call_id
            case "approval":
                key = event.type, event.call_id, str(event.input)
            case _:
                return event
        if key in self._keys:
            return None
        self._keys.add(key)
        return event
