"""Credentials that do not show themselves, and their removal from text."""

import base64
from collections.abc import Iterable
from urllib.parse import quote

REDACTED = "[redacted]"
# Local servers take any key, and people type "x" or "ollama". Those are words, not secrets.
_SHORTEST_SECRET = 8


class Secret:
    """Holds a credential. Neither `str`, `repr` nor the JSON encoder can get it out."""

    __slots__ = ("_value",)

    def __init__(self, value: str) -> None:
        self._value = value

    def reveal(self) -> str:
        return self._value

    def __repr__(self) -> str:
        return REDACTED

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Secret) and other._value == self._value

    def __hash__(self) -> int:
        return hash(self._value)


def redact(text: str, secrets: Iterable[Secret]) -> str:
    """Remove each secret, in the spellings in which servers echo one."""
    for secret in secrets:
        value = secret.reveal()
        if len(value) >= _SHORTEST_SECRET:
            encoded = base64.b64encode(value.encode()).decode().rstrip("=")
            for spelling in (value, quote(value, safe=""), value.replace("/", "\\/"), encoded):
                text = text.replace(spelling, REDACTED)
    return text
