"""Noticing a model that goes round in circles."""

import json
from collections.abc import Sequence

from turnkeep.core.history import Entry, History
from turnkeep.engine.views import Converter
from turnkeep.tools.tool import Toolbox
from turnkeep.util.jsonio import dumps

WARNING = (
    "You have made these same calls several times, and their results have not changed. "
    "Try another way, or say what is in the way. The turn ends if you keep repeating them."
)


class Repeats:
    """A round is a repeat if the turn has seen each of its calls before, with the same result."""

    def __init__(self, history: History, converter: Converter) -> None:
        self._history, self._converter = history, converter
        self._seen: set[int] = set()
        self._consumed = history.last_prompt

    def is_repeat(self, tools: Toolbox) -> bool:
        """Of the latest round, once each of its calls has a result."""
        entries, start = self._history.entries, self._history.last_reply
        self._seen.update(self._outcomes(entries[self._consumed : start], tools))
        outcomes = self._outcomes(entries[start:], tools)
        is_repeat = bool(outcomes) and outcomes <= self._seen
        self._seen |= outcomes
        self._consumed = len(entries)
        return is_repeat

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
