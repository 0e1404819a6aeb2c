"""A sub-agent's turn, inside its parent's call. Its own session makes it as durable."""

from collections.abc import Iterator
from dataclasses import dataclass

from turnkeep.core.converter import Converter
from turnkeep.core.history import Entry, History
from turnkeep.core.messages import Reply
from turnkeep.core.records import is_answer
from turnkeep.engine.feed import Feed
from turnkeep.engine.limits import Limits
from turnkeep.tools.calls import OpenCall, open_calls, pending
from turnkeep.tools.executor import Guards, Paused, ask_of
from turnkeep.tools.tool import ToolError
from turnkeep.tools.values import Outcome
from turnkeep.util.jsonio import Json

MAX_DEPTH = 8


@dataclass(frozen=True, slots=True)
class Parent:
    """What a sub-agent's turn gets from its parent's."""

    call: OpenCall
    feed: Feed
    limits: Limits
    guards: Guards
    overrides: Json | None = None
    """The parent session's settings, for a sub-agent that inherits them."""


def handed_down(call: OpenCall, history: History, converter: Converter) -> Iterator[Entry]:
    """What was settled at the root, as the child's own entries."""
    for each in open_calls(history, converter) if call.answers else ():
        for waiting in each.pending:
            ask = ask_of(call, waiting)
            # It may be asking about other arguments by now.
            if call.asks.get(ask["call_id"]) != ask or not (
                answer := call.answers.get(ask["call_id"])
            ):
                continue
            if "result" in answer and waiting.call_id == each.call.call_id:
                yield each.result_entry(Outcome(*answer["result"]), converter)
            else:
                more = {key: value for key, value in answer.items() if key in ("input", "result")}
                yield each.decision_entry(
                    waiting.call_id, answer["allow"], answer["reason"], **more
                )


def result_of(call: OpenCall, reply: Reply, history: History, converter: Converter) -> str:
    """Raises Paused if the child waits, and ToolError if it ended short of an answer."""
    if waiting := pending(history, converter):
        raise Paused(call.held_entry("child", asks=[ask_of(call, each) for each in waiting]))
    last = history.reply
    if last and is_answer(last.meta) and reply.stop_reason in ("end_turn", "stop_sequence"):
        return reply.text
    why = "a limit" if history.needs_reply else reply.stop_reason
    raise ToolError(f"The sub-agent stopped before it finished ({why}). {reply.text}".strip())
