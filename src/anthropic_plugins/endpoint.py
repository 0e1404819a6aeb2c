"""Where a request goes, and with which credential."""

import ipaddress
from dataclasses import dataclass
from typing import Self
from urllib.parse import urlsplit

from anthropic_plugins.profiles import profile_of
from turnkeep.core.config import Config
from turnkeep.core.secrets import Secret


@dataclass(frozen=True, slots=True)
class Endpoint:
    """All that tells one SDK client from another."""

    base_url: str
    key: Secret | None
    auth_header: str
    version: str
    headers: tuple[tuple[str, str], ...]
    reuse_connections: bool

    @classmethod
    def of(cls, config: Config) -> Self:
        profile = profile_of(config)
        return cls(
            config["base_url"],
            config["api_key"],
            profile.auth_header,
            config["anthropic_version"],
            tuple((config["headers"] or {}).items()),
            profile.reuse_connections,
        )

    @property
    def secrets(self) -> list[Secret]:
        return [self.key] if self.key else []

    @property
    def is_local(self) -> bool:
        host = urlsplit(self.base_url).hostname or ""
        try:
            address = ipaddress.ip_address(host)
        except ValueError:
            return host == "localhost" or host.endswith(".localhost")
        return address.is_loopback or address.is_unspecified
