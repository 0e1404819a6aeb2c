"""The calls of the latest reply that are still open, read from history alone, and their results."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from turnkeep.core.converter import Converter
from turnkeep.core.errors import ConfigError
from turnkeep.core.history import Entry, History
from turnkeep.core.messages import ToolCall
from turnkeep.core.records import DecisionMeta, Hold, ReplyMeta
from turnkeep.tools.values import Fitter, Outcome, describe, failed
from turnkeep.util.jsonio import Json, clean, copy

UNKNOWN = (
    "The call was interrupted, and its outcome is unknown: it may or may not have taken effect. "
    "Check before you repeat it."
)
NOT_RUN = "The turn was interrupted before this call started. It did not run."
SUPERSEDED = "Denied: the user sent a new message instead. The call did not run."
NEVER_ANSWERED = "No result came for this call before the user sent a new message."
NEWLY_HELD = "It now needs approval. Call it again."
TOOLS_OFF = "Tools are switched off for this turn. The call did not run."


def denied(reason: str | None) -> Outcome:
    return failed(f"The user denied this call, and it did not run. {reason or ''}".strip())


@dataclass(slots=True)
class OpenCall:
    call: ToolCall
    position: int
    cut_off: str | None
    """Why the call must not run, whatever its arguments look like."""
    unreadable: str | None
    """What is wrong with the text of its arguments."""
    held: Hold | None = None
    """What it waits for. While this is set, the store shows that it has not begun to run."""
    decision: DecisionMeta | None = None
    is_over: bool = False
    """It was cancelled or timed out, so whatever still runs for it should stop."""
    state: Json = field(default_factory=dict)
    """What its tool has set in `ToolContext.state`."""

    @property
    def pending(self) -> ToolCall | None:
        if self.decision is None and self.held in ("approval", "result"):
            return replace(self.call, input=copy(self.call.input), waits_for=self.held)
        return None

    def can_be_decided(self, allow: bool) -> bool:
        """One that waits for an outside result can only be denied."""
        call = self.pending
        return call is not None and (call.waits_for == "approval" or not allow)

    def abandoned(self) -> Outcome:
        """Its result when the turn that could have run it is over."""
        if self.decision and not self.decision["allow"]:
            return denied(self.decision["reason"])
        by_hold = {None: UNKNOWN, "result": NEVER_ANSWERED}
        return failed(self.cut_off or self.unreadable or by_hold.get(self.held, SUPERSEDED))

    def result_entry(self, outcome: Outcome, converter: Converter) -> Entry:
        call = self.call
        metadata = {"tool_call_id": call.call_id, "name": call.name, "is_error": outcome.is_error}
        entry = converter.entry(
            "result", "tool", outcome.value, metadata | {"attachments": outcome.attachments}
        )
        entry.meta.update(call_id=call.call_id, name=call.name, position=self.position)
        if self.state:
            entry.meta["state"] = clean(self.state)
        return entry


def calls_of(reply: Entry[ReplyMeta], converter: Converter) -> list[OpenCall]:
    if not reply.meta.get("call_ids"):
        return []
    cut_off = None
    if (reason := reply.meta["stop_reason"]) != "tool_use":
        cut_off = f"The call was cut off: the reply ended early ({reason}). It did not run."
    return [
        OpenCall(
            ToolCall(each["id"], each["name"], each["input"]),
            position,
            cut_off,
            each.get("error"),
            reply.meta.get("waiting", {}).get(each["id"]),
        )
        for position, each in enumerate(converter.of(reply)["metadata"].get("tool_calls", ()))
    ]


class OpenCalls:
    """A fold over one History. Whoever keeps it pays only for the entries added since."""

    def __init__(self) -> None:
        self._by_id: dict[str, OpenCall] = {}
        self._consumed = 0

    def of(self, history: History, converter: Converter) -> dict[str, OpenCall]:
        reply = history.reply
        if not (reply and reply.meta.get("call_ids")) or history.last_prompt > history.last_reply:
            return {}
        if self._consumed <= history.last_reply:
            self._by_id = {each.call.call_id: each for each in calls_of(reply, converter)}
            self._consumed = history.last_reply + 1
        for entry in history.entries[self._consumed :]:
            self._consumed += 1
            if each := self._by_id.get(str(entry.meta.get("call_id"))):
                match entry.kind:
                    case "result":
                        del self._by_id[each.call.call_id]
                    case "decision":
                        each.decision = entry.meta
                    case "started":
                        each.held = None
        return self._by_id


def open_calls(history: History, converter: Converter) -> list[OpenCall]:
    return list(OpenCalls().of(history, converter).values())


def pending(history: History, converter: Converter) -> list[ToolCall]:
    return [call for each in open_calls(history, converter) if (call := each.pending)]


def decision_entry(call_id: str, allow: bool, reason: str | None) -> Entry:
    return Entry("decision", meta={"call_id": call_id, "allow": allow, "reason": reason})


def close_calls(history: History, converter: Converter) -> list[Entry]:
    """A result for each call that has none, so that a new message may follow."""
    return [
        each.result_entry(each.abandoned(), converter) for each in open_calls(history, converter)
    ]


def outside_results(
    given: Mapping[str, Any], history: History, converter: Converter, fitter: Fitter
) -> list[Entry]:
    """The results that the caller brings, and those of calls that a dead process left open."""
    calls = open_calls(history, converter)
    waiting = [each.call.call_id for each in calls if each.held == "result" and each.pending]
    if unknown := [call_id for call_id in given if call_id not in waiting]:
        raise ConfigError(
            f"No call {unknown[0]!r} waits for a result. Waiting: {', '.join(waiting) or 'none'}."
        )
    entries = []
    for each in calls:
        if each.call.call_id in given:
            value = given[each.call.call_id]
            is_error = isinstance(value, Exception)
            outcome = Outcome(describe(value) if is_error else value, is_error)
            entries.append(each.result_entry(fitter.fit(outcome), converter))
        elif not each.held:
            entries.append(each.result_entry(each.abandoned(), converter))
    return entries
