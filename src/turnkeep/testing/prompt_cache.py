"""A prompt cache that follows the API's documentation, and the bill that comes of it."""

import re
import threading
import time
from collections import Counter
from dataclasses import dataclass

from turnkeep.testing.prefixes import Prefix, prefixes_of
from turnkeep.util.jsonio import Json

_LOOKBACK = 20
_SECONDS = {"5m": 300, "1h": 3600}
_WRITE_PRICES = {"5m": 1.25, "1h": 2.0}
# By the first pattern that is found in the model's id.
_READ_PRICES = {"(fable|mythos)-5-[12]": 0.025, "(opus|sonnet)-5-[56]": 0.05, "": 0.1}
_MIN_TOKENS = {
    "opus-4-[56]|haiku-4-5": 4096,
    "opus-4-7": 2048,
    r"opus-4|sonnet-4|sonnet-5(?!-\d\b)": 1024,
    "": 512,
}


@dataclass(frozen=True)
class Lookup:
    """What one request found in the cache, and what it leaves there once its reply begins."""

    model: str
    prefixes: list[Prefix]
    usage: Json
    entries: dict[bytes, str]


class PromptCache:
    """Bills are in plain input tokens: times the model's input price, they are money."""

    def __init__(self, *, bytes_per_token: float = 4) -> None:
        self._bytes_per_token = bytes_per_token
        self._entries: dict[bytes, tuple[float, str]] = {}
        self._lookups: list[Lookup] = []
        self._skipped = 0.0
        self._lock = threading.Lock()

    @property
    def usages(self) -> list[Json]:
        """The input counts of each request whose reply began, as the API reports them."""
        return [each.usage for each in self._lookups]

    @property
    def bill(self) -> float:
        return sum(map(_price, self._lookups))

    @property
    def least_bill(self) -> float:
        """For the same requests: each shared prefix written once and then read, the rest plain."""
        uses = Counter(prefix.digest for each in self._lookups for prefix in each.prefixes)
        written: set[bytes] = set()
        total = 0.0
        for each in self._lookups:
            minimum = _min_tokens(each.model)
            cached = [p for p in each.prefixes if uses[p.digest] > 1 and p.tokens >= minimum]
            read = _tokens([prefix for prefix in cached if prefix.digest in written])
            total += read * _read_price(each.model) + (_tokens(cached) - read) * _WRITE_PRICES["5m"]
            total += _tokens(each.prefixes) - _tokens(cached)
            written.update(prefix.digest for prefix in cached)
        return total

    def advance(self, seconds: float) -> None:
        """Let time pass, so that entries expire."""
        self._skipped += seconds

    def look_up(self, body: Json) -> Lookup:
        prefixes = prefixes_of(body, self._bytes_per_token)
        minimum = _min_tokens(body["model"])
        long_enough = [each for each in prefixes if each.tokens >= minimum]
        marks = [each for each in long_enough if each.ttl]
        with self._lock:
            hits = [
                each
                for each in long_enough
                if self._entries.get(each.digest, (0, ""))[0] > self._now()
                and any(
                    each.tokens <= mark.tokens and mark.position - each.position < _LOOKBACK
                    for mark in marks
                )
            ]
            renewed = {each.digest: self._entries[each.digest][1] for each in hits[-1:]}
        read = _tokens(hits)
        for_an_hour = max(read, _tokens([each for each in marks if each.ttl == "1h"]))
        usage = {
            "input_tokens": _tokens(prefixes) - _tokens(marks),
            "cache_read_input_tokens": read,
            "cache_creation_input_tokens": _tokens(marks) - read,
            "cache_creation": {
                "ephemeral_5m_input_tokens": _tokens(marks) - for_an_hour,
                "ephemeral_1h_input_tokens": for_an_hour - read,
            },
        }
        entries = {each.digest: str(each.ttl) for each in marks} | renewed
        return Lookup(body["model"], prefixes, usage, entries)

    def begin(self, lookup: Lookup) -> None:
        """The reply has begun, so other requests can now read what this one wrote."""
        with self._lock:
            self._lookups.append(lookup)
            for digest, ttl in lookup.entries.items():
                self._entries[digest] = self._now() + _SECONDS[ttl], ttl

    def _now(self) -> float:
        return time.monotonic() + self._skipped


def _tokens(prefixes: list[Prefix]) -> int:
    """Of the longest."""
    return prefixes[-1].tokens if prefixes else 0


def _price(lookup: Lookup) -> float:
    usage, writes = lookup.usage, lookup.usage["cache_creation"]
    return float(
        usage["input_tokens"]
        + usage["cache_read_input_tokens"] * _read_price(lookup.model)
        + sum(writes[f"ephemeral_{ttl}_input_tokens"] * by for ttl, by in _WRITE_PRICES.items())
    )


def _read_price(model: str) -> float:
    return next(price for pattern, price in _READ_PRICES.items() if re.search(pattern, model))


def _min_tokens(model: str) -> int:
    return next(tokens for pattern, tokens in _MIN_TOKENS.items() if re.search(pattern, model))
