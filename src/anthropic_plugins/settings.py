"""The provider's settings, and the checks that keep a credential in its place."""

import re
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

import msgspec

from anthropic_plugins.endpoints.profiles import ThinkingPolicy, check_capabilities, check_profiles
from anthropic_plugins.request.raw_options import check_options
from turnkeep.core.settings import Count, Name, Positive, Seconds, Setting

OFFICIAL_URL = "https://api.anthropic.com"
MODEL_PATTERN = r"^\S(.{0,510}\S)?$"

# These become parts of a host name and of a path.
_Label = Annotated[str, msgspec.Meta(pattern=r"^[a-z][a-z0-9-]*\Z")]
_Project = Annotated[str, msgspec.Meta(pattern=r"^[a-z0-9][a-z0-9.:-]*\Z")]

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_CREDENTIAL_NAME = re.compile(
    r"(^|[-_])(auth|authorization|(api)?key|token|secret|password|cookie)$"
)
_CREDENTIAL_VALUE = re.compile(r"^(bearer|basic) |sk-ant-", re.IGNORECASE)
_OWN_HEADERS = {
    "anthropic-beta": "Use betas.",
    "anthropic-version": "Use anthropic_version.",
    **dict.fromkeys(("host", "content-length", "content-type", "transfer-encoding"), "Remove it."),
}


def origin_of(url: str) -> tuple[str, str]:
    parts = urlsplit(url.strip().lower())
    usual_port = ":443" if parts.scheme == "https" else ":80"
    return parts.scheme, parts.netloc.rpartition("@")[2].removesuffix(usual_port)


def _header_value(value: str) -> str:
    value = value.strip()
    if not (value.isascii() and value.isprintable()):
        raise ValueError("it holds a line break or a character that a header cannot carry")
    return value


def _base_url(url: str) -> str:
    parts = urlsplit(url.strip())
    if (
        parts.scheme not in ("http", "https")
        or not parts.hostname
        or not parts.geturl().isprintable()
    ):
        raise ValueError("write it whole, such as http://localhost:11434")
    if "@" in parts.netloc or parts.query or parts.fragment or "sk-ant-" in url:
        raise ValueError("it must hold no credential and no query. Give the key as api_key")
    try:
        parts.port  # noqa: B018
    except ValueError:
        raise ValueError("its port is not a number from 0 to 65535") from None
    # The SDK adds the route itself.
    path = re.sub(r"(/v1(/messages)?)?/*$", "", parts.path)
    return f"{parts.scheme}://{parts.netloc.lower()}{path}"


def _headers(headers: dict[str, str]) -> dict[str, str]:
    for name, value in headers.items():
        if not _HEADER_NAME.fullmatch(name):
            raise ValueError("a header's name holds a character that it cannot")
        if _CREDENTIAL_NAME.search(name.lower()) or _CREDENTIAL_VALUE.search(value.strip()):
            raise ValueError(
                f"{name} would carry a credential, and headers are stored. Use api_key"
            )
        if advice := _OWN_HEADERS.get(name.lower()):
            raise ValueError(f"the provider sets {name}. {advice}")
    return {name: _header_value(value) for name, value in headers.items()}


def _betas(betas: list[str]) -> list[str]:
    return [name for each in betas for part in each.split(",") if (name := _header_value(part))]


def _model(name: str) -> str:
    if not (re.match(MODEL_PATTERN, name.strip()) and name.strip().isprintable()):
        raise ValueError("a model id is one line of up to 512 characters")
    return name.strip()


def _variable(name: str) -> str:
    if not name.isidentifier():
        raise ValueError("it is the name of a variable, not the key itself")
    return name


SETTINGS = (
    Setting("model", Name, "The model's id.", label="Model", icon="cpu", normalize=_model),
    Setting(
        "base_url",
        Name,
        "The root of the Messages API.",
        OFFICIAL_URL,
        trusted=True,
        displaces=("local",),
        normalize=_base_url,
        operational=True,
    ),
    Setting(
        "auth_mode",
        Literal["api", "oauth", "auto"],
        "`api` sends a key, `oauth` a token from the SDK's profile or workload identity, and "
        "`auto` the key if there is one.",
        "api",
        trusted=True,
        operational=True,
    ),
    Setting(
        "api_key",
        str,
        "The key. It goes only to the base_url in force where it is set.",
        secret=True,
        trusted=True,
        bound_to="base_url",
        displaces=("api_key_env",),
        normalize=_header_value,
    ),
    Setting(
        "api_key_env",
        Name,
        "The environment variable that holds the key.",
        trusted=True,
        bound_to="base_url",
        displaces=("api_key",),
        names_secret=True,
        normalize=_variable,
        operational=True,
    ),
    Setting(
        "profile",
        Name,
        "The kind of endpoint. By default its URL decides.",
        trusted=True,
        operational=True,
    ),
    Setting(
        "profiles",
        dict[str, dict[str, Any]],
        "Profiles of your own, by name.",
        trusted=True,
        normalize=check_profiles,
        operational=True,
    ),
    Setting(
        "cloud_region", _Label, "The region of Bedrock or Vertex.", trusted=True, operational=True
    ),
    Setting(
        "cloud_project",
        _Project,
        "The Google Cloud project of Vertex.",
        trusted=True,
        operational=True,
    ),
    Setting(
        "anthropic_version",
        Name,
        "The API version header.",
        "2026-10-21",
        normalize=_header_value,
    ),
    Setting(
        "timeout",
        Seconds,
        "Seconds of silence after which a request fails.",
        600.0,
        operational=True,
    ),
    Setting(
        "max_retries",
        Count,
        "Further tries of a request that failed before any output.",
        2,
        operational=True,
    ),
    Setting(
        "max_tokens",
        Positive,
        "The most tokens in one reply. By default, the model's limit.",
        label="Reply limit",
    ),
    Setting(
        "context_window",
        Positive,
        "The model's window in tokens. By default, discovered.",
        operational=True,
    ),
    Setting(
        "streaming",
        bool,
        "Whether replies are streamed.",
        True,
        label="Streaming",
        operational=True,
    ),
    Setting(
        "capabilities",
        dict[str, bool],
        "Optional features to switch on or off, by tag.",
        normalize=check_capabilities,
    ),
    Setting(
        "headers",
        dict[str, str],
        "More headers, none of them secret.",
        trusted=True,
        bound_to="base_url",
        normalize=_headers,
        operational=True,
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
