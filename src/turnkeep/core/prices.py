"""What a model charges: from the `prices` setting, else from the list bundled with genai-prices.

The list is asked once a day for each model, since its own arithmetic costs more than a round.
"""

import threading
import time
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from turnkeep.core.errors import ConfigError
from turnkeep.core.settings import Setting
from turnkeep.core.transport.loader import importer
from turnkeep.util.jsonio import Json

Mode = Literal["standard", "fast", "batch", "flex", "priority"]

_Amount = Annotated[float, msgspec.Meta(ge=0, le=1e9)]
_CONTEXTS = {"standard": {}, "fast": {"speed": "fast"}, "batch": {"processing": "batch"}} | {
    tier: {"service_tier": tier} for tier in ("flex", "priority")
}
_PER_THOUSAND_SEARCHES = 10.0
_loaded = threading.Event()


class Rates(NamedTuple):
    """US dollars for a million tokens, and for a thousand searches."""

    input: float
    output: float
    cache_read: float
    cache_write: float
    cache_write_1h: float
    web_search: float


class _Price(msgspec.Struct, forbid_unknown_fields=True):
    """A model's entry in the `prices` setting."""

    input: _Amount
    output: _Amount
    cache_read: _Amount | None = None
    cache_write: _Amount | None = None
    cache_write_1h: _Amount | None = None
    web_search: _Amount | None = None
    fast_factor: _Amount = 2.0
    batch_factor: _Amount = 0.5

    def rates(self, factor: float = 1.0) -> Rates:
        write = _given(self.cache_write, self.input)
        per_token = (
            self.input,
            self.output,
            _given(self.cache_read, self.input),
            write,
            _given(self.cache_write_1h, write),
        )
        searches = _given(self.web_search, _PER_THOUSAND_SEARCHES)
        return Rates._make([*(rate * factor for rate in per_token), searches])


def check_prices(prices: dict[str, Json]) -> dict[str, Json]:
    for pattern, price in prices.items():
        try:
            msgspec.convert(price, _Price)
        except ValueError as error:
            raise ValueError(f"in the entry for {pattern}: {error}") from None
    return prices


PRICES = Setting(
    "prices",
    dict[str, dict[str, Any]],
    "By model id or pattern, US dollars for a million tokens: `input`, `output` and more.",
    trusted=True,
    normalize=check_prices,
    operational=True,
)


def unknown_price(model: str) -> ConfigError:
    return ConfigError(
        f"max_cost cannot be kept, because the price of {model} is not known here. Give "
        f'it, in dollars for a million tokens: prices={{"{model}": '
        '{"input": 1, "output": 5}}. A free model costs 0.'
    )


def own_rates(prices: dict[str, Json], names: Sequence[str], mode: Mode) -> Rates | None:
    """Of the patterns that match, the model's own id counts, and then the longest."""
    for name in names:
        if matching := [each for each in prices if each == name or fnmatchcase(name, each)]:
            price = _Price(**prices[name if name in prices else max(matching, key=len)])
            return price.rates(
                {"fast": price.fast_factor, "batch": price.batch_factor}.get(mode, 1)
            )
    return None


def list_rates(seller: str, names: Sequence[str], mode: Mode, prompt_tokens: int) -> Rates | None:
    day = int(time.time() // 86400)  # A listed price may have a first day.
    for name in names:
        model = name.rpartition("/")[2] if name.startswith("arn:") else name
        if tiers := _tiers(seller, model, mode, day):
            return next(rates for above, rates in tiers if prompt_tokens > above)
    return None


async def load_list(seller: str, model: str) -> None:
    """Import the list off the event loop."""
    if not _loaded.is_set():
        await importer.run(list_rates, seller, [model], "standard", 0)
        _loaded.set()


@lru_cache(maxsize=256)
def listed_window(seller: str, model: str) -> int | None:
    from genai_prices import Usage, calc_price

    try:
        return calc_price(Usage(), model, provider_id=seller).model.context_window
    except LookupError:
        return None


@lru_cache(maxsize=256)
def _tiers(seller: str, model: str, mode: Mode, day: int) -> list[tuple[int, Rates]]:
    """The rates for prompts above each length, longest first. Empty if the model is not listed."""
    from genai_prices import Usage, calc_price

    try:
        found = calc_price(Usage(), model, provider_id=seller, price_context=_CONTEXTS[mode])
    except LookupError:
        return []
    keys = [f"{name}_mtok" for name in Rates._fields[:-1]] + ["web_searches_kcount"]
    listed: list[Any] = [getattr(found.model_price, key, None) for key in keys]
    if None in listed[:2]:
        return []
    starts = {tier.start for price in listed for tier in getattr(price, "tiers", ())}
    return [
        (start, _Price(*(_above(start, price) for price in listed)).rates())
        for start in sorted({-1, *starts}, reverse=True)
    ]


def _above(start: int, price: Any) -> Any:
    if hasattr(price, "tiers"):
        price = next((t.price for t in reversed(price.tiers) if t.start <= start), price.base)
    return None if price is None else float(price)


def _given(rate: float | None, otherwise: float) -> float:
    return otherwise if rate is None else rate
