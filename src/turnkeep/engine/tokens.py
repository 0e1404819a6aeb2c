"""How much of the model's window a conversation takes."""

from collections.abc import Sequence
from typing import Any, Self

from turnkeep.core.converter import Converter
from turnkeep.core.history import Entry, History
from turnkeep.core.messages import Asset, as_text
from turnkeep.core.records import Summary
from turnkeep.core.usage import Usage
from turnkeep.util.jsonio import dumps

BYTES_PER_TOKEN = 3.5  # On the safe side for prose; about right for code and for CJK.
_ENVELOPE_TOKENS = 9
_TOKENS_PER_IMAGE = 1600
_BYTES_PER_DOCUMENT_TOKEN = 40


class TokenCount(int):
    """A number of tokens. `is_estimate` says that it is turnkeep's own, and not the endpoint's."""

    is_estimate: bool

    def __new__(cls, count: int, is_estimate: bool = False) -> Self:
        made = super().__new__(cls, count)
        made.is_estimate = is_estimate
        return made


def tokens_of(entry: Entry, converter: Converter) -> int:
    """An estimate from the entry's size. With no usage reported, each round needs them all."""
    if entry.id not in converter.sizes:
        converter.sizes[entry.id] = _estimate(entry, converter)
    return converter.sizes[entry.id]


def _estimate(entry: Entry, converter: Converter) -> int:
    if not entry.message or entry.kind == "failure" or entry.meta.get("discarded"):
        return 0
    if entry.kind == "reply":
        return _tokens_in(entry.message) - _ENVELOPE_TOKENS
    view = converter.glance(entry)
    assets = view["metadata"].get("attachments", ())
    return _tokens_in(as_text(view["content"], named=False)) + sum(map(_tokens_of_asset, assets))


def context_tokens(history: History, converter: Converter, summary: Summary | None = None) -> int:
    """The endpoint's count at the latest reply, if it still holds, plus an estimated rest."""
    summary = summary or history.summary
    reply = history.reply
    is_stale = summary and history.position(summary.get("made_at")) >= history.last_reply
    if reply and (counted := reply.meta.get("context_tokens")) and not is_stale:
        return counted + _sum(history.unanswered, converter)
    start = history.position(summary["through"]) + 1 if summary else 0
    fixed = _tokens_in([history.setup, summary and summary["text"]])
    return fixed + _sum(history.entries[start:], converter)


def estimated_usage(history: History, converter: Converter, output_size: int = 0) -> Usage:
    """Of the history's next request, for when the endpoint does not tell."""
    tokens = context_tokens(history, converter)
    last = Usage.from_dict(history.reply.meta.get("usage") if history.reply else None)
    cached = min(tokens, (last.cache_read_tokens or 0) + (last.cache_write_tokens or 0))
    output = int(output_size / BYTES_PER_TOKEN)
    return Usage(tokens - cached, output, cached or None, estimated=True)


def _sum(entries: Sequence[Entry], converter: Converter) -> int:
    return sum([tokens_of(each, converter) for each in entries])


def _tokens_in(value: Any) -> int:
    return int(len(dumps(value)) / BYTES_PER_TOKEN) + 4


def _tokens_of_asset(asset: Asset) -> int:
    size = asset["size"] or 0
    if asset["media_type"] == "text/plain":
        return int(size / BYTES_PER_TOKEN)
    return max(_TOKENS_PER_IMAGE, size // _BYTES_PER_DOCUMENT_TOKEN * (asset["type"] != "image"))
