"""Stored entries as users see them. Every view is a copy, so no reader can alter history."""

from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from typing import Any, cast

from turnkeep.core.converter import Converter
from turnkeep.core.errors import ConfigError
from turnkeep.core.history import Entry, History
from turnkeep.core.messages import Message, Native, Reply, StopReason
from turnkeep.core.usage import Usage
from turnkeep.store.journal import Journal
from turnkeep.tools.calls import pending
from turnkeep.util.jsonio import copy


def native_messages(entries: Sequence[Entry]) -> list[Native]:
    natives = copy([entry.native for entry in _shown(entries) if entry.kind != "failure"])
    for native in natives:
        native["_metadata"].pop("request_id", None)  # It names a call, and is no part of a message.
    return list(natives)


def messages(entries: Sequence[Entry], converter: Converter, start: int = 0) -> list[Message]:
    """The core messages of `entries[start:]`, with their places in the whole native history."""
    return _numbered(entries[start:], converter, sum(entry.is_sent for entry in entries[:start]))


def tail(history: History, converter: Converter, start: int) -> list[Message]:
    """The same, at a cost that does not depend on what comes before."""
    entries = history.entries[start:]
    return _numbered(entries, converter, history.sent - sum(entry.is_sent for entry in entries))


def _numbered(entries: Sequence[Entry], converter: Converter, index: int) -> list[Message]:
    viewed = []
    for entry in _shown(entries):
        viewed.append(view(entry, converter, [] if entry.kind == "failure" else [index]))
        index += entry.kind != "failure"
    return viewed


def read_once(entries: Sequence[Entry], converter: Converter) -> Iterator[Message]:
    """The messages, a turn at a time. None is kept, so the collector never has them all to walk."""
    starts = [at for at, entry in enumerate(entries) if entry.kind == "prompt"]
    for start, end in pairwise([0, *starts, len(entries)]):
        yield from messages(entries[start:end], converter.fresh())


def last_messages(entries: Sequence[Entry], converter: Converter, count: int) -> list[Message]:
    """It converts from ever earlier prompts on, until it has enough."""
    if not isinstance(count, int) or count < 0:
        raise ConfigError(f"A count of messages is 0 or more, not {count!r}.")
    prompts = [at for at, entry in enumerate(entries[: -count or None]) if entry.kind == "prompt"]
    start = prompts[-1] if prompts else 0
    while len(found := messages(entries, converter, start)) < count and start:
        start = max((at for at in prompts if at <= 2 * start - len(entries)), default=0)
    return found[-count:] if count else []


def all_messages(
    branch: Sequence[Entry], written: Sequence[Entry], converter: Converter
) -> list[Message]:
    """Those of the branch, and among them by time what else the session has written."""
    live = {each["metadata"]["entry"]: each for each in messages(branch, converter)}
    every = {entry.id: entry for entry in (*branch, *written)}.values()
    return [
        live.get(entry.id) or set_aside(entry, converter)
        for entry in sorted(every, key=lambda entry: entry.created)
        if entry.message or entry.kind == "failure"
    ]


def view(entry: Entry, converter: Converter, native_indices: list[int]) -> Message:
    message = converter.of(entry)
    message["metadata"].update({"native_indices": native_indices, "entry": entry.id})
    if entry.kind == "prompt" and "request_id" in entry.meta:
        message["metadata"]["request_id"] = entry.meta["request_id"]
    elif entry.kind == "nudge" and entry.meta.get("steering"):
        message["metadata"]["steering"] = True
    elif entry.kind == "nudge":
        message["metadata"]["nudge"] = True
    if entry.kind == "failure":
        message["metadata"].update(copy(entry.meta | {"partial": True}))
    return message


def set_aside(entry: Entry, converter: Converter) -> Message:
    """An entry that is off the branch, or a failure that left no output."""
    message = view(entry, converter, [])
    message["metadata"]["set_aside"] = True
    return message


def stored_reply(
    journal: Journal, history: History, converter: Converter, start: int, end: int | None
) -> Reply[Any]:
    """Of a turn that is over. The totals are the latest turn's, even if that was set aside."""
    spent = None if end or journal.row.aside else journal.totals.turn
    return reply(history, converter, spent, start, end)


def reply(
    history: History, converter: Converter, spent: Usage | None, start: int, end: int | None = None
) -> Reply[Any]:
    """The turn whose prompt is at `start`. With no `end` it is the latest."""
    added = (
        messages(history.entries[:end], converter, start)
        if end
        else tail(history, converter, start)
    )
    is_paused = not end and any(c.waits_for == "approval" for c in pending(history, converter))
    replies = [m for m in added if m["role"] == "assistant" and "partial" not in m["metadata"]]
    if not replies:  # It stopped at a limit first.
        return Reply("", "", "other", spent or Usage(), added)
    final = replies[-1]["metadata"]
    # An answer that the model paused in comes as several messages.
    first = len(replies) - 1
    while first and replies[first - 1]["metadata"].get("continues"):
        first -= 1
    return Reply(
        text="".join(message["content"] for message in replies[first:]),
        reasoning="\n\n".join(filter(None, (m["metadata"].get("reasoning") for m in replies))),
        stop_reason="approval" if is_paused else cast(StopReason, final["stop_reason"]),
        usage=spent or Usage.from_dict(final.get("turn_usage")),
        messages=added,
    )


def _shown(entries: Sequence[Entry]) -> Iterator[Entry]:
    """Results in call order, whichever ended first; partial output unless a resume replaced it."""
    kept: list[Entry] = []
    for entry in entries:
        if not entry.is_sent and not (entry.kind == "failure" and entry.message):
            continue
        if kept and kept[-1].kind == "failure" and entry.kind in ("reply", "failure"):
            kept.pop()
        kept.append(entry)
    for _, run in groupby(kept, key=lambda entry: entry.kind):
        yield from sorted(
            run, key=lambda entry: entry.meta.get("position", 0) if entry.kind == "result" else 0
        )
