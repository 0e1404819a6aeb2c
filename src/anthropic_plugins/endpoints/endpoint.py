"""Where a request goes, and with which credential."""

import os
from dataclasses import dataclass
from typing import NamedTuple, Self

from anthropic_plugins.endpoints import clouds
from anthropic_plugins.endpoints.profiles import Cloud, profile_of
from anthropic_plugins.errors import VOCABULARY
from turnkeep.core.settings import Config
from turnkeep.core.transport.address import Address

OFFICIAL_URL = "https://api.anthropic.com"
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


class Login(NamedTuple):
    """The credential is one that the machine has, and not a key."""

    is_required: bool
    identity: tuple[str | None, ...]


@dataclass(frozen=True, slots=True)
class Endpoint(Address):
    vocabulary = VOCABULARY

    auth_header: str = "authorization"
    version: str = ""
    reuse_connections: bool = True
    login: Login | None = None
    cloud: Cloud | None = None
    region: str = ""
    project: str = ""
    serves_claude: bool = False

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
            tuple((config["headers"] or {}).items()),
            config.secrets,
            login,
            profile.auth_header,
            config["anthropic_version"],
            profile.reuse_connections,
            profile.cloud,
            config["cloud_region"] or "",
            config["cloud_project"] or "",
            profile.serves_claude,
        )
