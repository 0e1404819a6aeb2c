"""Where a request goes, and with which credential."""

import ipaddress
import os
from dataclasses import dataclass, field
from typing import NamedTuple, Self
from urllib.parse import urlsplit

from anthropic_plugins.endpoints import clouds
from anthropic_plugins.endpoints.profiles import Cloud, profile_of
from turnkeep.core.secrets import Secret
from turnkeep.core.settings import Config

OFFICIAL_URL = "https://api.anthropic.com"
_MAX_TOKENS = 256
_IDENTITY_VARIABLES = (
    "ANTHROPIC_BASE_URL",
    "ANTHROPIC_CONFIG_DIR",
    "ANTHROPIC_PROFILE",
    "ANTHROPIC_FEDERATION_RULE_ID",
    "ANTHROPIC_ORGANIZATION_ID",
    "ANTHROPIC_SERVICE_ACCOUNT_ID",
    "ANTHROPIC_WORKSPACE_ID",
    "ANTHROPIC_IDENTITY_TOKEN_FILE",
    "GOOGLE_APPLICATION_CREDENTIALS",
)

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


class Login(NamedTuple):
    """The credential is one that the machine has, and not a key."""

    is_required: bool
    identity: tuple[str | None, ...]


@dataclass(frozen=True, slots=True)
class Endpoint:
    """All that tells one SDK client from another."""

    base_url: str
    key: Secret | None = None
    auth_header: str = "authorization"
    version: str = ""
    headers: tuple[tuple[str, str], ...] = ()
    reuse_connections: bool = True
    login: Login | None = None
    cloud: Cloud | None = None
    region: str = ""
    project: str = ""
    serves_claude: bool = False
    configured_secrets: list[Secret] = field(default_factory=list, compare=False)

    @classmethod
    def of(cls, config: Config) -> Self:
        profile, mode = profile_of(config), config["auth_mode"]
        key = None if mode == "oauth" and not profile.cloud else config["api_key"]
        if profile.cloud:
            clouds.check(config, profile)
        login = None
        if not key and (profile.cloud or mode != "api") and not config["local"]:
            is_required = mode == "oauth" or profile.is_at(config["base_url"])
            login = Login(is_required, tuple(map(os.environ.get, _IDENTITY_VARIABLES)))
        return cls(
            config["base_url"],
            key,
            profile.auth_header,
            config["anthropic_version"],
            tuple((config["headers"] or {}).items()),
            profile.reuse_connections,
            login,
            profile.cloud,
            config["cloud_region"] or "",
            config["cloud_project"] or "",
            profile.serves_claude,
            config.secrets,
        )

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
