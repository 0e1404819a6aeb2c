"""The limits of a turn. They hold across pauses and crashes, since their use is stored."""

import asyncio
import json
import time
from collections.abc import Awaitable, Sequence
from typing import Any, TypeVar

from msgspec.structs import replace

from turnkeep.core.converter import Converter
from turnkeep.core.events import NoticeEvent
from turnkeep.core.history import Entry
from turnkeep.core.settings import Config
from turnkeep.core.totals import Limit
from turnkeep.engine.tasks import TurnTask
from turnkeep.store.journal import Journal
from turnkeep.tools.executor import Halt
from turnkeep.tools.tool import Toolbox
from turnkeep.util.jsonio import dumps
from turnkeep.util.threads import checkpoint

T = TypeVar("T")

_REPEATS_BEFORE_A_WARNING = 3
_MAX_REPEATS = 8
_WARNING = (
    "You have made these same calls several times, and their results have not changed. "
    "Try another way, or say what is in the way. The turn ends if you keep repeating them."
)


class LimitReached(Halt):
    def __init__(self, limits: "Limits", notices: list[NoticeEvent]) -> None:
        self.limits, self.notices = limits, notices


class Drained(Halt):
    """The process is shutting down."""


class Limits:
    """A sub-agent is held to its own, and to those of each ancestor."""

    def __init__(
        self, journal: Journal, config: Config, task: TurnTask, parent: "Limits | None"
    ) -> None:
        self._journal, self._task, self._parent = journal, task, parent
        # The default is there to stop one model's loop, and would be too few for a wide tree.
        self._counts_children = config.sources["max_rounds"] != "default"
        self._counted_until = time.monotonic()
        self._most: dict[Limit, Any] = {
            "max_rounds": config["max_rounds"],
            "max_cost": config["max_cost"],
            "max_seconds": config["max_seconds"],
            "output_retries": config["output_retries"] + 1,
            "repeats": _MAX_REPEATS,
        }

    def check(self) -> None:
        """Call it before each request."""
        if self._parent:
            self._parent.check()
        elif self._task.is_draining:
            raise Drained
        self._count_time()
        totals = self._journal.totals
        if (reached := totals.reached(self._most)) != totals.stopped_at:
            self._journal.totals = replace(totals, stopped_at=reached)
        if reached:
            raise LimitReached(self, [_notice(limit, totals.used[limit]) for limit in reached])

    def count_round(self, *, is_own: bool = True) -> None:
        if is_own or self._counts_children:
            self._journal.totals = self._journal.totals.using("max_rounds")
        if self._parent:
            self._parent.count_round(is_own=False)

    async def in_time(self, work: Awaitable[T]) -> T:
        """Pings alone can keep a request alive, so `max_seconds` also ends one under way."""
        if (most := self._most["max_seconds"]) is None:
            return await work
        try:
            async with asyncio.timeout(
                most - self._journal.totals.used.get("max_seconds", 0)
            ) as limit:
                value = await work
                await checkpoint()  # The time may have run out during the last commit.
                return value
        except TimeoutError:
            if not limit.expired():
                raise
            self._journal.totals = replace(self._journal.totals, stopped_at=("max_seconds",))
            raise LimitReached(self, [_notice("max_seconds", most)]) from None
        finally:
            self._count_time()

    def _count_time(self) -> None:
        if self._most["max_seconds"] is not None:
            since, self._counted_until = self._counted_until, time.monotonic()
            self._journal.totals = self._journal.totals.using(
                "max_seconds", self._counted_until - since
            )


def _notice(limit: Limit, used: float) -> NoticeEvent:
    words = {
        "max_rounds": f"Stopped after round {used:.0f} (max_rounds).",
        "max_cost": f"Stopped at a cost of ${used:.4f} (max_cost).",
        "max_seconds": f"Stopped after {used:.3g} s (max_seconds).",
        "output_retries": f"Stopped after {used:.0f} invalid answers (output_retries).",
        "repeats": "Stopped, since the model keeps repeating calls that give the same results. "
        "If a tool is meant to be polled, give it Tool(polled=True).",
    }
    return NoticeEvent("limit", words[limit], {"limit": limit})


class Repeats:
    """A round is a repeat if the turn has seen each of its calls before, with the same result."""

    def __init__(self, journal: Journal, converter: Converter) -> None:
        self._journal, self._converter = journal, converter
        self._seen: set[int] = set()
        self._consumed = journal.history.last_prompt

    async def take_in_round(self, tools: Toolbox) -> None:
        """Once each of its calls has a result."""
        journal = self._journal
        entries, start = journal.history.entries, journal.history.last_reply
        if entries[-1].kind != "result" or self._consumed == len(entries):
            return
        self._seen.update(self._outcomes(entries[self._consumed : start], tools))
        outcomes, self._consumed = self._outcomes(entries[start:], tools), len(entries)
        if outcomes and outcomes <= self._seen:
            journal.totals = journal.totals.using("repeats")
            if journal.totals.used["repeats"] == _REPEATS_BEFORE_A_WARNING:
                await journal.commit([self._converter.entry("nudge", "user", _WARNING)])
        elif journal.totals.used.get("repeats"):
            journal.totals = journal.totals.renewed(["repeats"])
        self._seen |= outcomes

    def _outcomes(self, entries: Sequence[Entry], tools: Toolbox) -> set[int]:
        calls, outcomes = {}, set()
        for entry in entries:
            if entry.kind == "reply":
                made = self._converter.of(entry)["metadata"].get("tool_calls", ())
                calls = {call["id"]: call for call in made}
            elif entry.kind == "result" and (call := calls.get(entry.meta["call_id"])):
                tool = tools.by_name.get(call["name"])
                asked = call["id"] if tool and tool.polled else call["input"]
                given = dumps(self._converter.of(entry)["content"])
                outcomes.add(hash((call["name"], json.dumps(asked, sort_keys=True), given)))
        return outcomes
