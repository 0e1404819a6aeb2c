"""Usage of each reply, with running totals for its turn and its session."""

from dataclasses import replace
from typing import Any

from turnkeep.core.jsonio import Json
from turnkeep.core.messages import Message, Native
from turnkeep.core.plugins import Extension, RequestState
from turnkeep.core.usage import Usage

_KEYS = ("usage", "turn_usage", "session_usage")


class AnthropicUsageExtension(Extension):
    name = "anthropic_usage"
    required_tags = frozenset({"anthropic", "usage"})

    def finalize(self, state: RequestState) -> None:
        usage = read_usage(state["raw_usage"] or {}, state["features"].get("seconds"))
        usage = replace(usage, cost=state["features"].get("cost"))
        history = state["history"]
        totals = usage, history.usage("turn_usage") + usage, history.usage("session_usage") + usage
        for key, total in zip(_KEYS, totals, strict=True):
            state["accumulator"]["_metadata"][key] = total.known()

    def from_native(self, native: Native, message: Message) -> None:
        meta, shown = native["_metadata"], message["metadata"]
        if "usage" in meta:
            shown |= {key: Usage.from_dict(meta[key]).to_dict() for key in _KEYS}
            shown["usage_line"] = str(Usage.from_dict(meta["usage"]))
            shown["context_window"] = meta.get("context_window")


def read_usage(raw: Json, seconds: float | None = None) -> Usage:
    split = raw["cache_creation"] if isinstance(raw.get("cache_creation"), dict) else {}
    return Usage(
        input_tokens=_count(raw.get("input_tokens")),
        output_tokens=_count(raw.get("output_tokens")),
        cache_read_tokens=_count(raw.get("cache_read_input_tokens")),
        cache_write_tokens=_count(raw.get("cache_creation_input_tokens")),
        cache_write_5m_tokens=_count(split.get("ephemeral_5m_input_tokens")),
        cache_write_1h_tokens=_count(split.get("ephemeral_1h_input_tokens")),
        seconds=seconds,
    )


def _count(value: Any) -> int | None:
    return value if type(value) is int and 0 <= value < 2**53 else None
