"""Token counts, time and cost, of one reply or of many."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from operator import attrgetter
from typing import Any, Self

from turnkeep.util.jsonio import Json


@dataclass(frozen=True, slots=True)
class Usage:
    """What is unknown is None, never 0. `input_tokens` leaves out what the cache served or took."""

    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_tokens: int | None = None
    cache_write_tokens: int | None = None
    cache_write_5m_tokens: int | None = None
    cache_write_1h_tokens: int | None = None
    seconds: float | None = None
    cost: float | None = None
    """In US dollars."""
    estimated: bool = False
    """Part of it is turnkeep's own estimate, as for a reply that broke off."""

    @property
    def tokens_per_second(self) -> float | None:
        if self.output_tokens is None or not self.seconds:
            return None
        return self.output_tokens / self.seconds

    @property
    def prompt_tokens(self) -> int | None:
        """The whole prompt, cached or not."""
        if self.input_tokens is None:
            return None
        return self.input_tokens + (self.cache_read_tokens or 0) + (self.cache_write_tokens or 0)

    @property
    def total_tokens(self) -> int | None:
        return self.prompt_tokens and self.prompt_tokens + (self.output_tokens or 0)

    @classmethod
    def from_dict(cls, values: Mapping[str, Any] | None) -> Self:
        given = values or {}
        numbers: list[Any] = [*map(given.get, _FIELDS), bool(given.get("estimated"))]
        return cls(*numbers)

    def to_dict(self) -> Json:
        return dict.fromkeys(_FIELDS) | {"tokens_per_second": self.tokens_per_second} | self.known()

    def known(self) -> Json:
        """The short form that is stored."""
        known = {name: v for name, v in zip(_FIELDS, _values(self), strict=True) if v is not None}
        return known | {"estimated": True} if self.estimated else known

    def __add__(self, other: "Usage") -> "Usage":
        pairs = zip(_values(self), _values(other), strict=True)
        sums: list[Any] = [b if a is None else a if b is None else a + b for a, b in pairs]
        return Usage(*[*sums, self.estimated or other.estimated])

    def __str__(self) -> str:
        """One line, such as `1,204 in · 87 out · 900 cache read · 1.9 s · 46 tok/s`."""
        parts = (
            (self.input_tokens, "{:,} in"),
            (self.output_tokens, "{:,} out"),
            (self.cache_read_tokens or None, "{:,} cache read"),
            (self.cache_write_tokens or None, "{:,} cache write"),
            (self.cache_write_5m_tokens or None, "{:,} for 5m"),
            (self.cache_write_1h_tokens or None, "{:,} for 1h"),
            (self.seconds, "{:.1f} s"),
            (self.tokens_per_second, "{:,.0f} tok/s"),
            (self.cost, "${:.4f}"),
        )
        shown = [form.format(value) for value, form in parts if value is not None]
        if self.input_tokens is None and self.output_tokens is None:
            shown.insert(0, "tokens unknown")
        return " · ".join([*shown, "partly estimated"] if self.estimated else shown)


_FIELDS = tuple(field.name for field in fields(Usage) if field.name != "estimated")
_values = attrgetter(*_FIELDS)


def as_count(value: Any) -> int | None:
    """For a field that an endpoint may have filled with anything."""
    return value if type(value) is int and 0 <= value < 2**53 else None
