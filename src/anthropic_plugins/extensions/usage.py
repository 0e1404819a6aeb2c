"""Usage of each reply, with running totals for its turn and its session."""

from typing import Any

from turnkeep.core.jsonio import Json
from turnkeep.core.messages import Message, Native
from turnkeep.core.plugins import Extension, RequestState
from turnkeep.core.usage import Usage

_OWN_PASSES = ("message", "fallback_message")
_KEYS = ("usage", "turn_usage", "session_usage")


class AnthropicUsageExtension(Extension):
    name = "anthropic_usage"
    required_tags = frozenset({"anthropic", "usage"})

    def finalize(self, state: RequestState) -> None:
        features = state["features"]
        usage = read_usage(state["raw_usage"] or {}, features.get("seconds"), features.get("cost"))
        history = state["history"]
        # A summary that is stored with this reply was paid for too.
        on_trial = state["amendments"][len(history.amendments) :]
        spent = sum([Usage.from_dict(each.get("usage")) for each in on_trial], usage)
        totals = usage, history.usage("turn_usage") + spent, history.usage("session_usage") + spent
        meta = state["accumulator"]["_metadata"]
        meta |= {key: total.known() for key, total in zip(_KEYS, totals, strict=True)}
        if tokens := _context_tokens(state["raw_usage"] or {}):
            meta["context_tokens"] = tokens

    def from_native(self, native: Native, message: Message) -> None:
        meta, shown = native["_metadata"], message["metadata"]
        if "usage" in meta:
            usages = {key: Usage.from_dict(meta[key]) for key in _KEYS}
            shown |= {key: usage.to_dict() for key, usage in usages.items()}
            shown["usage_line"] = str(usages["usage"])
            shown["context_window"] = meta.get("context_window")


def read_usage(raw: Json, seconds: float | None = None, cost: float | None = None) -> Usage:
    split = raw["cache_creation"] if isinstance(raw.get("cache_creation"), dict) else {}
    return Usage(
        input_tokens=_count(raw.get("input_tokens")),
        output_tokens=_count(raw.get("output_tokens")),
        cache_read_tokens=_count(raw.get("cache_read_input_tokens")),
        cache_write_tokens=_count(raw.get("cache_creation_input_tokens")),
        cache_write_5m_tokens=_count(split.get("ephemeral_5m_input_tokens")),
        cache_write_1h_tokens=_count(split.get("ephemeral_1h_input_tokens")),
        seconds=seconds,
        cost=cost,
    )


def iterations_of(raw: Json) -> list[Json]:
    given = raw["iterations"] if isinstance(raw.get("iterations"), list) else []
    return [each for each in given if isinstance(each, dict)]


def searches_in(raw: Json) -> int:
    calls = raw.get("server_tool_use")
    return (isinstance(calls, dict) and _count(calls.get("web_search_requests"))) or 0


def _context_tokens(raw: Json) -> int | None:
    """With server tools the counts are sums over several passes; the last is the context."""
    passes = [each for each in iterations_of(raw) if each.get("type") in _OWN_PASSES]
    calls = raw.get("server_tool_use")
    if not passes and isinstance(calls, dict) and any(calls.values()):
        return None
    usage = read_usage(passes[-1] if passes else raw)
    return usage.prompt_tokens and usage.prompt_tokens + (usage.output_tokens or 0)


def _count(value: Any) -> int | None:
    return value if type(value) is int and 0 <= value < 2**53 else None
