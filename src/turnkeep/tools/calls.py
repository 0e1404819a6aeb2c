"""The calls of the latest reply that have no result yet, read from history alone."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from turnkeep.core.history import Entry, History
from turnkeep.core.messages import ToolCall
from turnkeep.engine.views import Converter
from turnkeep.tools import results
from turnkeep.tools.results import Outcome
from turnkeep.util.jsonio import Json, clean, copy

Hold = Literal["approval", "result", "order"]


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
    decision: Json | None = None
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
            return results.denied(self.decision["reason"])
        by_hold = {None: results.UNKNOWN, "result": results.NEVER_ANSWERED}
        return results.failed(
            self.cut_off or self.unreadable or by_hold.get(self.held, results.SUPERSEDED)
        )

    def result_entry(self, outcome: Outcome, converter: Converter) -> Entry:
        call = self.call
        metadata: Json = {
            "tool_call_id": call.call_id,
            "name": call.name,
            "is_error": outcome.is_error,
        }
        metadata["attachments"] = outcome.attachments
        native = converter.to_native(
            {"role": "tool", "content": outcome.value, "metadata": metadata}
        )
        meta: Json = {"call_id": call.call_id, "name": call.name, "position": self.position}
        if self.state:
            meta["state"] = clean(self.state)
        return Entry("result", native, meta | native.pop("_metadata", {}))


def calls_of(reply: Entry, converter: Converter) -> list[OpenCall]:
    metadata: dict[str, Any] = converter.of(reply)["metadata"]
    cut_off = None
    if (reason := metadata["stop_reason"]) != "tool_use":
        cut_off = f"The call was cut off: the reply ended early ({reason}). It did not run."
    return [
        OpenCall(
            ToolCall(each["id"], each["name"], each["input"]),
            position,
            cut_off,
            each.get("error"),
            reply.meta.get("waiting", {}).get(each["id"]),
        )
        for position, each in enumerate(metadata.get("tool_calls", ()))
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
            if each := self._by_id.get(entry.meta.get("call_id", "")):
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
