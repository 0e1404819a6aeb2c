"""Credentials that do not show themselves, and their removal from text."""

import base64
from collections.abc import Iterable, Sequence
from typing import Any
from urllib.parse import quote

REDACTED = "[redacted]"
# Local servers take any key, and people type "x" or "ollama". Those are words, not secrets.
_SHORTEST_SECRET = 8
# Of every credential so far, so that a child process can be kept from them without holding one.
_fingerprints: set[int] = set()


class Secret:
    """Holds a credential, or a mapping of them. Neither `str`, `repr` nor JSON shows it."""

    __slots__ = ("_spellings", "_value")

    def __init__(self, value: Any) -> None:
        self._value = value
        self._spellings: tuple[str, ...] | None = None
        _fingerprints.update(map(hash, value.values() if isinstance(value, dict) else [value]))

    def reveal(self) -> Any:
        return self._value

    @property
    def looks_random(self) -> bool:
        return len(self._value) >= 16 or any(map(str.isdigit, self._value))

    def remove_from(self, text: str) -> str:
        """In each of the spellings in which servers echo a credential."""
        if self._spellings is None:
            value = self._value
            encoded = base64.b64encode(value.encode()).decode().rstrip("=")
            spellings = value, quote(value, safe=""), value.replace("/", "\\/"), encoded
            self._spellings = (
                tuple(dict.fromkeys(spellings)) if len(value) >= _SHORTEST_SECRET else ()
            )
        for spelling in self._spellings:
            text = text.replace(spelling, REDACTED)
        return text

    def __repr__(self) -> str:
        return REDACTED

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Secret) and other._value == self._value

    def __hash__(self) -> int:
        return hash(self._value)


def is_secret(text: str) -> bool:
    """Whether this process was ever configured with the text as a credential."""
    return len(text) >= _SHORTEST_SECRET and hash(text) in _fingerprints


def redact(text: str, secrets: Iterable[Secret]) -> str:
    for secret in secrets:
        text = secret.remove_from(text)
    return text


def redact_content(value: Any, secrets: Sequence[Secret]) -> Any:
    """For text or data that enters history, where a placeholder such as `lm-studio` must stay."""
    if isinstance(value, str):
        return redact(value, [each for each in secrets if each.looks_random])
    if isinstance(value, dict):
        return {key: redact_content(item, secrets) for key, item in value.items()}
    return [redact_content(item, secrets) for item in value] if isinstance(value, list) else value
