"""Credentials that do not show themselves, and their removal from text."""

import base64
import json
import os
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any
from urllib.parse import quote, unquote

REDACTED = "[redacted]"
# Local servers take any key, and people type "x" or "ollama". Those are words, not secrets.
_SHORTEST_SECRET = 8
# Of every credential so far, so that a child process can be kept from them without holding one.
_fingerprints: set[int] = set()
_SECRET_NAME = re.compile(
    r"(?:(?:^|_)(?:KEY|PASS|PAT|AUTH)|APIKEY|TOKEN|SECRET|PASSW(?:OR)?D|PASSPHRASE|CREDENTIAL|_PWD)"
    r"S?(?:_(?:BASE|\d+|PROD|DEV|TEST|STAGING|BEDROCK))?$|(?:^|_)(?:SECRET|PASSWORD)_",
    re.IGNORECASE,
)
_URL_NAME = re.compile(r"UR[LI]|DSN|PROXY|STORE|CONN|DATABASE|INDEX", re.IGNORECASE)
_URL_PASSWORD = re.compile(r"://[^/:@\s]*:([^@\s]+)@|\bpassword=([^&;\s]+)", re.IGNORECASE)
# Redacting these would spoil every file that has the word.
_STOCK_PASSWORDS = {"password", "postgres", "changeme", "lm-studio", "not-needed", "placeholder"}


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
            escaped = json.dumps(value, ensure_ascii=False)[1:-1]
            spellings = value, quote(value, safe=""), escaped, value.replace("/", "\\/"), encoded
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


class Password(Secret):
    """People choose these, so one need not look random to be real."""

    __slots__ = ()

    def __init__(self, value: str) -> None:
        """It gets no fingerprint: it is the user's, and their commands need it."""
        self._value, self._spellings = value, None

    @property
    def looks_random(self) -> bool:
        return self._value.lower() not in _STOCK_PASSWORDS


def passwords_in(url: str) -> list[Secret]:
    found = (in_url or named for in_url, named in _URL_PASSWORD.findall(url))
    return [Password(spelling) for each in found for spelling in {each, unquote(each)}]


def environment_secrets() -> list[Secret]:
    """The values of variables that are named like secrets, and the passwords in URLs."""
    names = filter(_may_hold_a_secret, list(os.environ))
    return [secret for name in names for secret in _secrets_in(name, os.environ.get(name, ""))]


def is_secret_variable(name: str, value: str) -> bool:
    return bool(_secrets_in(name, value))


@lru_cache(maxsize=4096)
def _may_hold_a_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(name) or _URL_NAME.search(name))


@lru_cache(maxsize=1024)
def _secrets_in(name: str, value: str) -> list[Secret]:
    value = value.strip().encode(errors="replace").decode()
    # Such as GOOGLE_APPLICATION_CREDENTIALS, which only says where the secret is.
    is_path = os.path.isabs(value) and os.path.exists(value)  # noqa: PTH110, PTH117
    is_named = _SECRET_NAME.search(name) and not is_path
    # A search shows single lines, as of a private key.
    lines = [line for line in value.splitlines() if len(line) > 32]
    return list(map(Password, {value, *lines})) if is_named else passwords_in(value)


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
        return {redact_content(k, secrets): redact_content(v, secrets) for k, v in value.items()}
    return [redact_content(item, secrets) for item in value] if isinstance(value, list) else value
