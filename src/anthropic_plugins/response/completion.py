"""The one finalization of a reply, streamed or not: is it whole, and what did it end with."""

from anthropic_plugins.content.blocks import client_calls
from anthropic_plugins.endpoints.profiles import Profile
from anthropic_plugins.response.reducer import Reducer
from turnkeep.core.errors import ProtocolError
from turnkeep.core.messages import Native, StopReason, unique_call_ids
from turnkeep.core.plugins import RequestState
from turnkeep.util.jsonio import Json, clean

_STOP_REASONS: dict[str, StopReason] = {
    "end_turn": "end_turn",
    "tool_use": "tool_use",
    "max_tokens": "max_tokens",
    "stop_sequence": "stop_sequence",
    "refusal": "refusal",
    "model_context_window_exceeded": "context_window",
}
_ALL_BLOCKS_CLOSED = ("end_turn", "tool_use", "pause_turn")
_CONTINUES = ("pause_turn", "compaction")
_DISCARDED = ("refusal", "schema_enforcement_failed")


def complete(state: RequestState, reducer: Reducer, profile: Profile) -> None:
    """Fill the accumulator, or raise ProtocolError if the reply did not truly end."""
    raw_reason = _raw_stop_reason(reducer, profile)
    blocks, unreadable = reducer.content()
    try:
        content, fields, usage = clean([blocks, reducer.fields, reducer.usage])
    except ValueError as error:
        raise ProtocolError(f"The reply cannot be kept: {error}.") from None
    state["raw_usage"] = usage
    del fields["stop_reason"]

    meta: Json = {
        "stop_reason": _STOP_REASONS.get(raw_reason, "other"),
        "raw_stop_reason": raw_reason,
    }
    calls = [] if raw_reason in _DISCARDED else client_calls(content)
    if raw_reason == "end_turn" and fields.get("stop_sequence"):
        meta["stop_reason"] = "stop_sequence"  # llama-server names the match, but not the reason.
    elif calls and raw_reason in _ALL_BLOCKS_CLOSED:
        meta["stop_reason"] = "tool_use"
    elif raw_reason in _CONTINUES:
        meta["continues"] = True
    elif raw_reason in _DISCARDED:
        meta["discarded"] = True
    if calls:
        given = [block.get("id") or "" for _, block in calls]
        meta["call_ids"] = unique_call_ids(given, state["history"].call_ids)
    if unreadable:
        meta["raw_inputs"] = clean(unreadable)
    state["accumulator"]["content"] = content
    state["accumulator"]["_metadata"] |= meta | {"response": fields, "raw_usage": usage}


def partial_content(reducer: Reducer) -> list[Native]:
    """What was shown of a reply that broke off. Its calls are left out: they will never run."""
    shown = (b for b in reducer.content()[0] if b["type"] in ("text", "thinking"))
    return [clean({"type": b["type"], b["type"]: b[b["type"]]}) for b in shown if b.get(b["type"])]


def _raw_stop_reason(reducer: Reducer, profile: Profile) -> str:
    reason = reducer.fields.get("stop_reason")
    if not reducer.stopped and (profile.requires_message_stop or not reason):
        hint = " If this endpoint never sends one, see requires_message_stop." if reason else ""
        words = f"The stream ended before message_stop, so the reply is unfinished.{hint}"
        raise ProtocolError(words, retryable=not reason)
    if not reason or not isinstance(reason, str):
        raise ProtocolError("The reply has no stop reason, so the endpoint gave up part-way.")
    if reducer.has_open_blocks and (reason in _ALL_BLOCKS_CLOSED or not reducer.stopped):
        raise ProtocolError("The reply ended with a block still open, so it is unfinished.")
    return str(clean(reason[:64]))
