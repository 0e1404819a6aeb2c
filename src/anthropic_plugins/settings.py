"""The provider's settings."""

from typing import Annotated, Any, Literal

import msgspec

from anthropic_plugins.endpoints.endpoint import OFFICIAL_URL
from anthropic_plugins.endpoints.profiles import ThinkingPolicy, check_capabilities, check_profiles
from anthropic_plugins.request.options import check_options
from turnkeep.core.endpoints import ROUTING, endpoint_settings, header_value
from turnkeep.core.settings import Name, Setting

# These become parts of a host name and of a path.
_Label = Annotated[str, msgspec.Meta(pattern=r"^[a-z][a-z0-9-]*\Z")]
_Project = Annotated[str, msgspec.Meta(pattern=r"^[a-z0-9][a-z0-9.:-]*\Z")]


def _betas(betas: list[str]) -> list[str]:
    return [name for each in betas for part in each.split(",") if (name := header_value(part))]


SETTINGS = (
    *endpoint_settings(OFFICIAL_URL),
    Setting(
        "auth_mode",
        Literal["api", "oauth", "auto"],
        "`api` sends a key, `oauth` a token from the SDK's profile or workload identity, and "
        "`auto` the key if there is one.",
        "api",
        **ROUTING,
    ),
    Setting("profile", Name, "The kind of endpoint. By default its URL decides.", **ROUTING),
    Setting(
        "profiles",
        dict[str, dict[str, Any]],
        "Profiles of your own, by name.",
        normalize=check_profiles,
        **ROUTING,
    ),
    Setting("cloud_region", _Label, "The region of Bedrock or Vertex.", **ROUTING),
    Setting("cloud_project", _Project, "The Google Cloud project of Vertex.", **ROUTING),
    Setting(
        "anthropic_version", Name, "The API version header.", "2026-10-21", normalize=header_value
    ),
    Setting(
        "capabilities",
        dict[str, bool],
        "Optional features to switch on or off, by tag.",
        normalize=check_capabilities,
    ),
    Setting("betas", list[str], "Beta features to switch on.", (), normalize=_betas),
    Setting("beta_headers", list[str], "More values for the beta header.", (), normalize=_betas),
    Setting(
        "request_options",
        dict[str, Any],
        "Fields laid over the request last of all. A null removes one.",
        trusted=True,
        normalize=check_options,
    ),
    Setting(
        "unsigned_thinking",
        ThinkingPolicy,
        "What becomes of thinking that the endpoint cannot verify.",
    ),
)
BY_KEY = {setting.key: setting for setting in SETTINGS}
