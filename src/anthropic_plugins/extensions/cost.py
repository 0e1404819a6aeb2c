"""The cost of each reply: by the `prices` setting, else by the list bundled with genai-prices."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from anthropic_plugins.endpoints.profiles import profile_of
from anthropic_plugins.extensions.usage import read_usage, searches_in
from turnkeep.core.plugins import Extension, RequestState
from turnkeep.core.prices import (
    PRICES,
    Mode,
    Rates,
    list_rates,
    load_list,
    own_rates,
    unknown_price,
)
from turnkeep.core.settings import Config
from turnkeep.core.usage import Usage
from turnkeep.util.jsonio import Json, as_mapping, mappings_in

# A refusal that comes before any output is free, but for these categories.
_BILLED_REFUSALS = ("bio", "frontier_llm", "reasoning_extraction")
_US_ONLY_FACTOR = _REGIONAL_FACTOR = 1.1
_BEFORE_REGIONAL_PRICES = re.compile(r"claude-(3-|[a-z]+-4(-[01])?(@|$))")


class _Run(NamedTuple):
    """One pass of one model. A reply has several after a compaction, an advisor or a fallback."""

    names: tuple[str, ...]
    """The ids under which its price is looked for."""
    mode: Mode
    usage: Usage
    is_billed: bool


class AnthropicCostExtension(Extension):
    name = "anthropic_cost"
    required_tags = frozenset({"anthropic", "token_counts"})
    settings = (PRICES,)

    async def load(self, config: Config) -> None:
        if seller := profile_of(config).priced_as:
            await load_list(seller, config["model"] or "")

    def prepare(self, state: RequestState) -> None:
        config, model = state["config"], state["model"]["id"]
        if config.get("max_cost") is None or config["local"]:
            return
        if _rates(config, (model,), "standard", 0) is None:
            raise unknown_price(model)

    def account(self, state: RequestState, usage: Usage) -> Usage:
        config = state["config"]
        if not (config["prices"] or profile_of(config).priced_as):
            return usage
        if not usage.estimated:
            return replace(usage, cost=_cost(state, state["raw_usage"] or {}))
        mode = _mode(state, {}, {}, is_last_model=True)
        rates = _rates(config, (state["model"]["id"],), mode, usage.prompt_tokens or 0)
        return replace(usage, cost=_for_tokens(usage, rates, config)) if rates else usage


def _cost(state: RequestState, raw: Json) -> float | None:
    """None unless every part is known: a part of a bill would pass for the whole."""
    config, for_tokens, per_thousand_searches = state["config"], 0.0, 0.0
    for names, mode, usage, is_billed in _runs(state, raw):
        if usage.prompt_tokens is None or usage.output_tokens is None:
            return None
        if (rates := _rates(config, names, mode, usage.prompt_tokens)) is None:
            return None
        for_tokens += _for_tokens(usage, rates, config) if is_billed else 0
        per_thousand_searches = rates.web_search
    if raw.get("inference_geo") == "us":
        for_tokens *= _US_ONLY_FACTOR
    return round(for_tokens + searches_in(raw) * per_thousand_searches / 1000, 12)


def _rates(config: Config, names: tuple[str, ...], mode: Mode, prompt_tokens: int) -> Rates | None:
    if config["prices"] and (own := own_rates(config["prices"], names, mode)):
        return own
    seller = profile_of(config).priced_as
    rates = list_rates(seller, names, mode, prompt_tokens) if seller else None
    # The list has Vertex's global prices. Bedrock's ids say for themselves where they run.
    is_regional = profile_of(config).cloud == "vertex" and config["cloud_region"] != "global"
    if rates and is_regional and not _BEFORE_REGIONAL_PRICES.search(names[0]):
        return Rates._make([*(rate * _REGIONAL_FACTOR for rate in rates[:-1]), rates.web_search])
    return rates


def _for_tokens(usage: Usage, rates: Rates, config: Config) -> float:
    written, for_an_hour = usage.cache_write_tokens or 0, usage.cache_write_1h_tokens
    if for_an_hour is None:
        was_asked = usage.cache_write_5m_tokens is None and config.get("prompt_cache_ttl") == "1h"
        for_an_hour = written if was_asked else 0
    # A stream gives the split only at its start. What server tools write later lasts five minutes.
    for_minutes = max(written - for_an_hour, usage.cache_write_5m_tokens or 0)
    return (
        (usage.input_tokens or 0) * rates.input
        + (usage.output_tokens or 0) * rates.output
        + (usage.cache_read_tokens or 0) * rates.cache_read
        + for_minutes * rates.cache_write
        + for_an_hour * rates.cache_write_1h
    ) / 1_000_000


def _runs(state: RequestState, raw: Json) -> Iterator[_Run]:
    reply, asked = state["accumulator"], state["model"]["id"]
    response = reply["_metadata"].get("response", {})
    served = str(response.get("model") or asked)
    parts = mappings_in(raw.get("iterations")) or [raw]
    switches = [block for block in reply["content"] if block["type"] == "fallback"]
    fell_back = bool(switches) or any(each.get("type") == "fallback_message" for each in parts)
    # A cloud prices by the id that it was asked for, and answers with the model's plain one.
    as_asked = (asked,) if fell_back else (asked, served)
    refusals = {
        str(as_mapping(each.get("from")).get("model")): each.get("trigger") for each in switches
    }
    for part in parts:
        model = str(part.get("model") or (served if fell_back and part is parts[-1] else asked))
        is_asked = model == asked or re.fullmatch(rf"{re.escape(asked)}(-\d{{8}})?", model)
        names = as_asked if is_asked or (model == served and not fell_back) else (model,)
        if part is parts[-1]:
            was_refused = reply["_metadata"].get("stop_reason") == "refusal"
            refusal = response.get("stop_details")
        else:
            declined = asked if is_asked and model not in refusals else model
            was_refused, refusal = declined in refusals, refusals.get(declined)
        usage = read_usage(part)
        is_free = was_refused and as_mapping(refusal).get("category") not in _BILLED_REFUSALS
        mode = _mode(state, raw, part, is_last_model=model == served or not fell_back)
        yield _Run(names, mode, usage, is_billed=bool(usage.output_tokens) or not is_free)


def _mode(state: RequestState, raw: Json, part: Json, *, is_last_model: bool) -> Mode:
    if state["features"].get("batch") or raw.get("service_tier") == "batch":
        return "batch"
    # Usage tells the speed of the model that answered, and not of those that declined.
    speed = (is_last_model and raw.get("speed")) or state["request"]["payload"].get("speed")
    return "fast" if speed == "fast" and part.get("type") != "advisor_message" else "standard"
