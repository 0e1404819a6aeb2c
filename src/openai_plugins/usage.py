"""The tokens and the cost of one try."""

from dataclasses import replace

from openai_plugins.models import is_openais
from turnkeep.core import prices
from turnkeep.core.plugins import RequestState
from turnkeep.core.usage import Usage, as_count
from turnkeep.util.jsonio import as_mapping

_MODES: dict[str, prices.Mode] = {
    "auto": "standard",
    "default": "standard",
    "flex": "flex",
    "priority": "priority",
    "fast": "priority",
}


def account(state: RequestState, estimate: Usage) -> Usage:
    """A stream tells its usage only at its end, so the estimate stands for one that broke off."""
    raw = state["raw_usage"] or {}
    usage = estimate
    if raw or not estimate.estimated:
        details = as_mapping(raw.get("input_tokens_details"))
        read, written = (as_count(details.get(k)) for k in ("cached_tokens", "cache_write_tokens"))
        prompt = as_count(raw.get("input_tokens"))  # Unlike ours, it includes those two.
        fresh = prompt and max(0, prompt - (read or 0) - (written or 0))
        seconds = state["features"].get("seconds")
        usage = Usage(fresh, as_count(raw.get("output_tokens")), read, written, seconds=seconds)
    if usage.prompt_tokens is None or usage.output_tokens is None:
        return usage
    if (rates := rates_of(state, usage.prompt_tokens)) is None:
        return usage
    per_million = (
        (usage.input_tokens or 0) * rates.input
        + usage.output_tokens * rates.output
        + (usage.cache_read_tokens or 0) * rates.cache_read
        + (usage.cache_write_tokens or 0) * rates.cache_write
    )
    return replace(usage, cost=round(per_million / 1_000_000, 12))


def rates_of(state: RequestState, prompt_tokens: int) -> prices.Rates | None:
    config, asked = state["config"], state["model"]["id"]
    response = state["accumulator"]["_metadata"].get("response", {})
    tier = (response or config["openai_request_options"] or {}).get("service_tier")
    if not (mode := _MODES.get(str(tier or "default"))):
        return None
    names = asked, str(response.get("model") or asked)
    if own := prices.own_rates(config["prices"] or {}, names, mode):
        return own
    return prices.list_rates("openai", names, mode, prompt_tokens) if is_openais(asked) else None
