"""Usage of each reply, read from the endpoint's counts. The host adds it up."""

from dataclasses import replace

from turnkeep.core.plugins import Extension, RequestState
from turnkeep.core.usage import Usage, as_count
from turnkeep.util.jsonio import Json, as_mapping, mappings_in

_OWN_PASSES = ("message", "fallback_message")


class AnthropicUsageExtension(Extension):
    name = "anthropic_usage"
    required_tags = frozenset({"anthropic", "usage"})
    tags = frozenset({"token_counts"})

    def account(self, state: RequestState, usage: Usage) -> Usage:
        told = read_usage(state["raw_usage"] or {}, state["features"].get("seconds"), usage.cost)
        if not usage.estimated:
            return told
        # A stream tells its input at the start, and its output only at the end.
        known = usage if told.input_tokens is None else replace(told, estimated=True)
        return replace(known, output_tokens=max(told.output_tokens or 0, usage.output_tokens or 0))

    def finalize(self, state: RequestState) -> None:
        tokens = _context_tokens(state["raw_usage"] or {})
        state["accumulator"]["_metadata"]["context_tokens"] = tokens


def read_usage(raw: Json, seconds: float | None = None, cost: float | None = None) -> Usage:
    split = as_mapping(raw.get("cache_creation"))
    return Usage(
        input_tokens=as_count(raw.get("input_tokens")),
        output_tokens=as_count(raw.get("output_tokens")),
        cache_read_tokens=as_count(raw.get("cache_read_input_tokens")),
        cache_write_tokens=as_count(raw.get("cache_creation_input_tokens")),
        cache_write_5m_tokens=as_count(split.get("ephemeral_5m_input_tokens")),
        cache_write_1h_tokens=as_count(split.get("ephemeral_1h_input_tokens")),
        seconds=seconds,
        cost=cost,
    )


def searches_in(raw: Json) -> int:
    return as_count(as_mapping(raw.get("server_tool_use")).get("web_search_requests")) or 0


def _context_tokens(raw: Json) -> int | None:
    """With server tools the counts are sums over several passes; the last is the context."""
    passes = [p for p in mappings_in(raw.get("iterations")) if p.get("type") in _OWN_PASSES]
    if not passes and any(as_mapping(raw.get("server_tool_use")).values()):
        return None
    return read_usage(passes[-1] if passes else raw).total_tokens
