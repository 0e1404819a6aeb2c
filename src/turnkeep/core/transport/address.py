"""Where a request goes, and with which credential."""

import ipaddress
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar
from urllib.parse import urlsplit

from turnkeep.core.errors import ProviderError
from turnkeep.core.secrets import Secret
from turnkeep.core.transport.errors import Vocabulary, from_response

_MAX_TOKENS = 256
_tokens: dict[Secret, None] = {}


def note_token(token: str | None) -> Secret | None:
    """Remember a credential that is in no setting, so that it is redacted like one that is."""
    if not token:
        return None
    secret = Secret(token)
    _tokens.pop(secret, None)
    _tokens[secret] = None
    for oldest in list(_tokens)[:-_MAX_TOKENS]:
        _tokens.pop(oldest, None)
    return secret


@dataclass(frozen=True, slots=True)
class Address:
    """All that tells one SDK client from another. Each provider has a subclass."""

    vocabulary: ClassVar[Vocabulary]

    base_url: str
    key: Secret | None = None
    headers: tuple[tuple[str, str], ...] = ()
    configured_secrets: list[Secret] = field(default_factory=list, compare=False)
    login: Hashable = None
    """Set if the credential is one that the machine has, and not a key."""

    def error(self, status: int | None, body: Any, headers: Mapping[str, str]) -> ProviderError:
        return from_response(status, body, headers, self.secrets, self.vocabulary)

    @property
    def secrets(self) -> list[Secret]:
        """What must not be shown of anything that this endpoint says."""
        return [*self.configured_secrets, *list(_tokens)]

    @property
    def identity(self) -> list[object]:
        """Whose view of the endpoint this is. It holds the key: keep only a digest of it."""
        return [self.base_url, self.headers, self.login, self.key and self.key.reveal()]

    @property
    def is_local(self) -> bool:
        host = urlsplit(self.base_url).hostname or ""
        try:
            address = ipaddress.ip_address(host)
        except ValueError:
            return host == "localhost" or host.endswith(".localhost")
        return address.is_loopback or address.is_unspecified
