"""The calls of the latest reply that are still open, read from history alone, and their results."""

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from turnkeep.core.converter import Converter
from turnkeep.core.errors import ConfigError
from turnkeep.core.history import Entry, History
from turnkeep.core.messages import ToolCall
from turnkeep.core.records import Ask, DecisionMeta, HeldMeta, Hold, ReplyMeta
from turnkeep.store.inbox import Letter
from turnkeep.tools.values import Fitter, Outcome, describe, failed
from turnkeep.util.jsonio import Json, clean, copy, dumps

UNKNOWN = (
    "The call was interrupted, and its outcome is unknown: it may or may not have taken effect. "
    "Check before you repeat it."
)
NOT_RUN = "The turn was interrupted before this call started. It did not run."
SUPERSEDED = "Denied: the user sent a new message instead. The call did not run."
STEERED = "Not run: the user wrote again before this call started, so it did not run."
NEVER_ANSWERED = "No result came for this call before the user sent a new message."
UNFINISHED = "The sub-agent was stopped before it finished. Some of its work may have taken effect."
TOOLS_OFF = "Tools are switched off for this turn. The call did not run."


def denied(reason: str | None) -> Outcome:
    words = f"The user denied this call, and it did not run. {reason or ''}".strip()
    return Outcome(words, is_error=True, is_denied=True)


@dataclass(slots=True)
class OpenCall:
    call: ToolCall
    """As the model made it, or as a person changed it."""
    reply_id: str
    position: int
    cut_off: str | None
    """Why the call must not run, whatever its arguments look like."""
    unreadable: str | None
    """What is wrong with the text of its arguments."""
    held: Hold | None = None
    """What it waits for. While this is set, the store shows that it is not running."""
    is_repeatable: bool = False
    decision: DecisionMeta | None = None
    is_edited: bool = False
    shown: Json | None = None
    """The arguments that are up for approval, where a hook changed them."""
    ran_with: Json | None = None
    asks: dict[str, Ask] = field(default_factory=dict)
    answers: dict[str, DecisionMeta] = field(default_factory=dict)
    state: Json = field(default_factory=dict)
    """What its tool has set in `ToolContext.state`."""
    notes: list[str] = field(default_factory=list)

    @property
    def input(self) -> Json:
        """What a decision is about."""
        return self.call.input if self.shown is None else self.shown

    @property
    def pending(self) -> list[ToolCall]:
        if self.held == "child":
            open_asks = (ask for id, ask in self.asks.items() if id not in self.answers)
            return [ToolCall(**copy(ask)) for ask in open_asks]
        if self.decision is None and self.held in ("approval", "result"):
            return [replace(self.call, input=copy(self.input), waits_for=self.held)]
        return []

    def apply(self, entry: Entry) -> None:
        meta = entry.meta
        match entry.kind:
            case "decision" if "parent" in meta:
                self.answers[meta["call_id"]] = meta
            case "decision":
                self.decision = meta
                if "input" in meta:
                    self.call = replace(self.call, input=meta["input"])
                    self.is_edited, self.shown = True, None
            case "started":
                self.held, self.ran_with = None, meta.get("input")
            case "held":
                self.held, self.answers = meta["hold"], {}
                self.asks = {ask["call_id"]: ask for ask in meta.get("asks", ())}
                if meta["hold"] == "approval":
                    self.decision, self.shown = None, meta.get("input")

    def awaits(self, entry: Entry) -> bool:
        """Whether a decision or an outside result that was left for it still counts."""
        is_denial = entry.kind == "decision" and not entry.meta["allow"]
        is_pending = any(call.call_id == entry.meta["call_id"] for call in self.pending)
        return is_pending or (is_denial and self.held == "approval")

    def held_entry(self, hold: Hold, **more: Any) -> Entry[HeldMeta]:
        meta: Any = {"call_id": self.call.call_id, "hold": hold, **more}
        return Entry("held", meta=meta)

    def decision_entry(self, call_id: str, allow: bool, reason: str | None, **more: Any) -> Entry:
        """Of this call, or of one that its sub-agent asks about."""
        parent = {} if call_id == self.call.call_id else {"parent": self.call.call_id}
        meta = {"call_id": call_id, "allow": allow, "reason": reason}
        return Entry("decision", meta=meta | parent | more)

    def abandoned(self, why: str = SUPERSEDED) -> Outcome:
        """Its result when it will never be run."""
        if self.decision and not self.decision["allow"]:
            return denied(self.decision["reason"])
        by_hold = {None: UNKNOWN, "result": NEVER_ANSWERED, "child": UNFINISHED}
        words = self.cut_off or self.unreadable or by_hold.get(self.held, why)
        return Outcome(words, is_error=True, is_denied=words == SUPERSEDED)

    def result_entry(self, outcome: Outcome, converter: Converter) -> Entry:
        call, value, notes = self.call, outcome.value, self.notes
        if self.is_edited:
            note = f"[The user changed the arguments to {dumps(call.input).decode()}]"
            if isinstance(value, str):
                value = f"{note}\n{value}"
            else:
                notes = [f"{call.name}: {note}", *notes]
        metadata = {"tool_call_id": call.call_id, "name": call.name, "is_error": outcome.is_error}
        entry = converter.entry(
            "result", "tool", value, metadata | {"attachments": outcome.attachments}
        )
        entry.meta.update(call_id=call.call_id, name=call.name, position=self.position)
        given = {"state": clean(self.state), "denied": outcome.is_denied, "notes": notes}
        entry.meta.update({key: each for key, each in given.items() if each})
        if self.ran_with is not None:
            entry.meta["input"] = self.ran_with
        return entry


def calls_of(reply: Entry[ReplyMeta], converter: Converter) -> list[OpenCall]:
    meta, cut_off = reply.meta, None
    if not meta.get("call_ids"):
        return []
    if (reason := meta["stop_reason"]) != "tool_use":
        cut_off = f"The call was cut off: the reply ended early ({reason}). It did not run."
    repeatable = {*meta.get("repeatable", ())}
    return [
        OpenCall(
            ToolCall(each["id"], each["name"], each["input"]),
            reply.id,
            position,
            cut_off,
            each.get("error"),
            meta.get("waiting", {}).get(each["id"]),
            each["id"] in repeatable,
        )
        for position, each in enumerate(converter.of(reply)["metadata"].get("tool_calls", ()))
    ]


def call_id_of(entry: Entry) -> str:
    """The open call that an entry concerns, if any."""
    return str(entry.meta.get("parent") or entry.meta.get("call_id"))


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
            if each := self._by_id.get(call_id_of(entry)):
                if entry.kind == "result":
                    del self._by_id[each.call.call_id]
                each.apply(entry)
        return self._by_id


def open_calls(history: History, converter: Converter) -> list[OpenCall]:
    return list(OpenCalls().of(history, converter).values())


def take_in(calls: dict[str, OpenCall], mail: Iterable[Letter]) -> list[Entry]:
    """Apply what was settled while the turn ran. Gives the entries that count."""
    counted = []
    for entry in (letter.entry for letter in mail if letter.kind == "decision"):
        if (each := calls.get(call_id_of(entry))) and each.awaits(entry):
            counted.append(entry)
            each.apply(entry)
            if entry.kind == "result":
                del calls[each.call.call_id]
    return counted


def pending(history: History, converter: Converter) -> list[ToolCall]:
    return [call for each in open_calls(history, converter) for call in each.pending]


def waiting_call(
    calls: Mapping[str, OpenCall], call_id: object, waits_for: Container[object], what: str
) -> tuple[OpenCall, ToolCall]:
    """The pending call with this id, and the open call that it is or belongs to."""
    own = isinstance(call_id, str) and calls.get(call_id)
    for each in [own] if own else calls.values():
        for call in each.pending:
            if call.call_id == call_id and call.waits_for in waits_for:
                return each, call
    ids = [c.call_id for each in calls.values() for c in each.pending if c.waits_for in waits_for]
    raise ConfigError(f"No call {call_id!r} waits for {what}. Waiting: {', '.join(ids) or 'none'}.")


def close_calls(
    history: History, mail: Iterable[Letter], converter: Converter, why: str = SUPERSEDED
) -> list[Entry]:
    """A result for each call that has none, so that a new message may follow."""
    calls = OpenCalls().of(history, converter)
    settled = take_in(calls, mail)
    return settled + [each.result_entry(each.abandoned(why), converter) for each in calls.values()]


def outside_result(
    calls: Mapping[str, OpenCall], call_id: str, value: Any, converter: Converter, fitter: Fitter
) -> Entry:
    each, _ = waiting_call(calls, call_id, ["result"], "a result")
    outcome = fitter.fit(
        failed(describe(value)) if isinstance(value, Exception) else Outcome(value)
    )
    if call_id == each.call.call_id:
        return each.result_entry(outcome, converter)
    if outcome.attachments:
        raise ConfigError("An outside result for a sub-agent is text or data, with no attachment.")
    return each.decision_entry(call_id, True, None, result=[outcome.value, outcome.is_error])
