"""The limits of a turn. They hold across pauses and crashes, since their use is stored."""

import json
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from turnkeep.core.converter import Converter
from turnkeep.core.events import NoticeEvent
from turnkeep.core.history import Entry
from turnkeep.core.settings import Config
from turnkeep.core.totals import Limit
from turnkeep.store.journal import Journal
from turnkeep.tools.tool import Toolbox
from turnkeep.util.jsonio import dumps

_REPEATS_BEFORE_A_WARNING = 3
_MAX_REPEATS = 8
_WARNING = (
    "You have made these same calls several times, and their results have not changed. "
    "Try another way, or say what is in the way. The turn ends if you keep repeating them."
)


class LimitReached(Exception):
    """Ends a turn cleanly, wherever its next request would have been made."""

    def __init__(self, notices: list[NoticeEvent]) -> None:
        self.notices = notices


def check_limits(journal: Journal, config: Config) -> None:
    """Call it before each request."""
    limits: dict[Limit, Any] = {
        "max_rounds": config["max_rounds"],
        "max_cost": config["max_cost"],
        "output_retries": config["output_retries"] + 1,
        "repeats": _MAX_REPEATS,
    }
    totals = journal.totals
    if (reached := totals.reached(limits)) != totals.stopped_at:
        journal.totals = replace(totals, stopped_at=reached)
    if reached:
        raise LimitReached([_notice(limit, totals.used[limit]) for limit in reached])


def _notice(limit: Limit, used: float) -> NoticeEvent:
    words = {
        "max_rounds": f"Stopped after round {used:.0f} (max_rounds).",
        "max_cost": f"Stopped at a cost of ${used:.4f} (max_cost).",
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
        if entries[-1].kind != "result":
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
