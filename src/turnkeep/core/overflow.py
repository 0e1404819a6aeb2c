"""How servers show that a prompt did not fit: in their own words, or by cutting it in silence."""

import re
from contextlib import suppress
from typing import Any

_TOO_LONG = re.compile(
    r"(prompt|input) (is )?too long|context[ _](length|size|window|limit)|too many tokens"
    r"|model token limit|prompt exceeds max|maximum (prompt|model) length"
    r"|input token count.{0,40}exceeds|reduce the length of the messages"
    r"|input length.{0,40}exceeds the maximum",
    re.I,
)
_SHORTFALL = 0.9


def says_too_long(message: str) -> bool:
    """Ask this only of a refusal: rate limits speak of too many tokens as well."""
    return _TOO_LONG.search(message) is not None


def was_cut(counted: int, expected: float, window: int) -> bool:
    """Whether a server that counted so many input tokens left some of the prompt out.

    Ollama does it in two ways. It cuts a single message to the window, and then the count equals
    the window. Or it drops the oldest messages, and then the count falls short of what is expected.
    """
    return counted >= window or (expected >= window and counted < expected * _SHORTFALL)


def loaded_window(listing: Any, model: str, default_tag: str | None = "latest") -> int | None:
    """A model's window in Ollama's `/api/ps`. It is chosen when the model is loaded."""
    names = {model.lower(), f"{model}:{default_tag}".lower()}
    with suppress(KeyError, TypeError, ValueError, AttributeError):
        for each in listing["models"]:
            if each["name"].lower() in names:
                return int(each["context_length"]) or None
    return None
