"""A prompt cache that follows the API's documentation, and the bill that comes of it."""

import hashlib
import json
import re
import threading
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from turnkeep.testing.rules import all_blocks, blocks_of
from turnkeep.util.jsonio import Json

_IMAGE_TOKENS = 1600
_THINKING = ("thinking", "redacted_thinking")
_DROPS_EARLIER_THINKING = re.compile(r"claude-(haiku|sonnet)-4-5")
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


class Prefix(NamedTuple):
    digest: bytes
    tokens: int
    position: int
    """For the look-back, to which a run of calls, or of results, is one block."""
    ttl: str | None
    """Set if a breakpoint ends it."""


def prefixes_of(body: Json, bytes_per_token: float) -> list[Prefix]:
    """A request as the cache sees it: one prefix for each block of tools, system and messages."""
    digest, tokens, position, previous = hashlib.sha256(), 0, 0, None
    prefixes: list[Prefix] = []
    last_eligible = None
    for context, block in _blocks(body):
        content = {key: value for key, value in block.items() if key != "cache_control"}
        digest.update(json.dumps([context, content], sort_keys=True).encode())
        kind = block.get("type")
        tokens += _block_tokens(content, bytes_per_token)
        position += not (kind == previous and kind in ("tool_use", "tool_result"))
        previous = kind
        if kind not in _THINKING and block.get("text") != "":
            last_eligible = len(prefixes)
        prefixes.append(Prefix(digest.digest(), tokens, position, _ttl(block)))
    if (ttl := _ttl(body)) and last_eligible is not None:
        prefixes[last_eligible] = prefixes[last_eligible]._replace(ttl=ttl)
    return prefixes


def _blocks(body: Json) -> Iterator[tuple[Any, Json]]:
    """Each block, with the settings whose change voids the cache from there on."""
    tools = [tool for tool in body.get("tools", ()) if not tool.get("defer_loading")]
    web = [tool for tool in tools if str(tool.get("type")).startswith("web_")]
    every = [block for _, block in all_blocks(body)]
    output, thinking = body.get("output_config", {}), body.get("thinking", {})
    cites = any(b["type"] != "text" and (b.get("citations") or {}).get("enabled") for b in every)
    for_system = [body["model"], body.get("speed", "standard"), cites, output.get("format")]
    for_messages = [
        *for_system,
        body.get("tool_choice", {"type": "auto"}),
        any(block["type"] == "image" for block in every),
        [thinking.get("type"), thinking.get("budget_tokens"), output.get("effort")],
    ]
    yield from ((body["model"], tool) for tool in tools if tool not in web)
    yield from ((for_system, block) for block in (*web, *blocks_of(body.get("system"))))
    said = [(each["role"], b) for each in body["messages"] for b in blocks_of(each["content"])]
    thinks_from = 0
    if _DROPS_EARLIER_THINKING.search(body["model"]):
        prompts = (
            at for at, (role, b) in enumerate(said) if role == "user" and b["type"] != "tool_result"
        )
        thinks_from = max(prompts, default=0)
    for at, (role, block) in enumerate(said):
        if at >= thinks_from or block["type"] not in _THINKING:
            yield [role, for_messages], block


def _ttl(holder: Json) -> str | None:
    control = holder.get("cache_control")
    return control.get("ttl", "5m") if control else None


def _block_tokens(block: Json, bytes_per_token: float) -> int:
    match block:
        case {"type": "image"}:
            return _IMAGE_TOKENS
        case {"type": "tool_result", "content": content}:
            return 1 + sum(_block_tokens(each, bytes_per_token) for each in blocks_of(content))
    text = block.get("text") or json.dumps(block, ensure_ascii=False)
    return 1 + int(len(text.encode(errors="replace")) / bytes_per_token)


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
