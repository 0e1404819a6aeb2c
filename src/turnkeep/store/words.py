"""Text as the words of the search index. Made here, they are the same on each engine."""

import re
import unicodedata
from collections.abc import Iterator
from typing import Any

from turnkeep.core.history import Entry

# How many characters of an entry are indexed. Tools' output would otherwise swamp the index.
INDEXED = {"prompt": 1_000_000, "reply": 1_000_000, "result": 10_000}
_LONGEST_WORD = 40
_MOST_QUERY_WORDS = 32

# Thai, Lao, Burmese, Khmer, kana, Han and Hangul, in which a space need not end a word.
_UNSPACED = (
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3005\u3041-\u30fa\u30fc-\u30ff\u3400-\u9fff"
    "\uac00-\ud7af\U00020000-\U000323af]+"
)
# The vowel signs of Indic scripts are no letters to `\w`. An emoji is a word by itself.
_WORD = "[\\w\u0900-\u0963\u0966-\u0dff]+|[\u2600-\u27bf\U0001f300-\U0001faff]"
_ACCENTS = "[\u0300-\u036f]"


def of_entry(entry: Entry) -> list[str]:
    room = INDEXED.get(entry.kind)
    return of_text(" ".join(text[:room] for text in _said(entry.message))[:room]) if room else []


def of_text(text: str) -> list[str]:
    """Each word once. An unspaced run gives the pair that starts at each of its characters."""
    words, runs = _split(text)
    pairs = (run[at : at + 2] for run in runs for at in range(len(run)))
    return list(dict.fromkeys((*words, *pairs)))


def of_query(text: str) -> list[str]:
    words, runs = _split(text[:10_000])
    pairs = (run[at : at + 2] for run in runs for at in range(max(1, len(run) - 1)))
    return list(dict.fromkeys((*words, *pairs)))[:_MOST_QUERY_WORDS]


def _split(text: str) -> tuple[list[str], list[str]]:
    if text.isascii():
        words, runs = re.findall("[a-z0-9]+", text.lower()), []
    else:
        bare = re.sub(_ACCENTS, "", unicodedata.normalize("NFKD", text).casefold())
        parts = re.split(f"({_UNSPACED})", unicodedata.normalize("NFC", bare).replace("_", " "))
        words, runs = re.findall(_WORD, " ".join(parts[::2])), parts[1::2]
    return [word[:_LONGEST_WORD] for word in words], runs


def _said(value: Any) -> Iterator[str]:
    """The strings under `text` and `content`, whatever type of block holds them."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for each in value:
            yield from _said(each)
    elif isinstance(value, dict):
        yield from _said(value.get("text"))
        yield from _said(value.get("content"))
