"""Text as the words of the search index. Made here, they are the same on each engine."""

import re
import unicodedata

_MAX_WORD_LENGTH = 40
_MAX_QUERY_WORDS = 32

# Thai, Lao, Burmese, Khmer, kana, Han and Hangul, in which a space need not end a word.
_UNSPACED = (
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3005\u3041-\u30fa\u30fc-\u30ff\u3400-\u9fff"
    "\uac00-\ud7af\U00020000-\U000323af]+"
)
# The vowel signs of Indic scripts are no letters to `\w`. An emoji is a word by itself.
_WORD = "[\\w\u0900-\u0963\u0966-\u0dff]+|[\u2600-\u27bf\U0001f300-\U0001faff]"
_ACCENTS = "[\u0300-\u036f]"
# Latin letters that are no plain letter with an accent, such as ł and ø, and typographic marks.
_LATIN = re.compile("[\u00c0-\u02bc\u1e00-\u1eff\u00ad\u2010\u2011\u2018\u2019]+")
_COMPOUND = re.compile(r"\b[^\W\d_]++(?:[-'][^\W\d_]++)+")


def of_text(text: str) -> list[str]:
    """Each word once. An unspaced run gives the pair that starts at each of its characters."""
    words, runs = _split(folded := _folded(text))
    pairs = (run[at : at + 2] for run in runs for at in range(len(run)))
    return list(dict.fromkeys((*words, *pairs, *map(_joined, _COMPOUND.findall(folded)))))


def of_query(text: str) -> list[list[list[str]]]:
    """Each term with its spellings: `e-mail` is the word `email`, or the words `e` and `mail`."""
    folded = _folded(text[:10_000])
    terms = [[[_joined(each)], _split(each)[0]] for each in _COMPOUND.findall(folded)]
    words, runs = _split(_COMPOUND.sub(" ", folded))
    pairs = (run[at : at + 2] for run in runs for at in range(max(1, len(run) - 1)))
    terms += [[[word]] for word in dict.fromkeys((*words, *pairs))]
    return [[each for each in term if each] for term in terms[:_MAX_QUERY_WORDS]]


def _folded(text: str) -> str:
    if text.isascii():
        return text.lower()
    from anyascii import anyascii

    bare = re.sub(_ACCENTS, "", unicodedata.normalize("NFKD", text).casefold())
    return _LATIN.sub(lambda found: anyascii(found[0]).lower(), unicodedata.normalize("NFC", bare))


def _joined(compound: str) -> str:
    return re.sub("[-']", "", compound)[:_MAX_WORD_LENGTH]


def _split(folded: str) -> tuple[list[str], list[str]]:
    if folded.isascii():
        words, runs = re.findall("[a-z0-9]+", folded), []
    else:
        parts = re.split(f"({_UNSPACED})", folded.replace("_", " "))
        words, runs = re.findall(_WORD, " ".join(parts[::2])), parts[1::2]
    return [word[:_MAX_WORD_LENGTH] for word in words], runs
