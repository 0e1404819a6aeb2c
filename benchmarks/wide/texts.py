"""Made-up conversations. As in a language, a few words are common and most are rare."""

import random
from functools import cache
from itertools import accumulate

_chance = random.Random(0)
WORDS = ["".join(_chance.choices("abcdefghijklmnopqrstuvwxyz", k=7)) for _ in range(20_000)]
_FREQUENCIES = list(accumulate(1 / rank for rank in range(1, len(WORDS) + 1)))
LAST_WORD = "Finis"


@cache
def text(number):
    """Forty words, of which the first is found in no other text."""
    words = random.Random(number).choices(WORDS, cum_weights=_FREQUENCIES, k=39)
    return " ".join([mark(number), *words])


def mark(number):
    return f"n{number}x"


def message(number):
    role = ("user", "assistant")[number % 2]
    return {"role": role, "content": [{"type": "text", "text": text(number)}]}


def cjk(characters):
    line = "長い会話も、한 글자도 잃지 않는다🙂👩‍🔬。" * 4 + "\n"
    return (line * (characters // len(line) + 1))[:characters].strip()
