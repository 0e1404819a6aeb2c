"""What all providers share: the settings of an endpoint, and when a request is tried again."""

import asyncio
import os
import random
import re
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from functools import lru_cache
from itertools import count
from typing import TypeVar
from urllib.parse import urlsplit

from turnkeep.core.errors import ConfigError, ProviderError
from turnkeep.core.events import Emit, NoticeEvent
from turnkeep.core.secrets import redact
from turnkeep.core.settings import Config, Count, Name, Positive, Seconds, Setting
from turnkeep.util.jsonio import Json

T = TypeVar("T")

MODEL_PATTERN = r"^\S(.{0,510}\S)?$"

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_CREDENTIAL_NAME = re.compile(
    r"(^|[-_])(auth|authorization|(api)?key|token|secret|password|cookie)$"
)
_KEY = re.compile(r"\bsk-(ant|proj|svcacct|admin)-")
_FIRST_DELAY, _MAX_DELAY, _MAX_ASKED_DELAY = 0.5, 8.0, 60.0


@lru_cache(maxsize=256)
def origin_of(url: str | None) -> tuple[str, str | None, int | None]:
    """A credential that was given for one URL may go to any with the same origin."""
    parts = urlsplit((url or "").strip())
    try:
        port = parts.port or {"http": 80, "https": 443}.get(parts.scheme)
    except ValueError:
        port = -1
    return parts.scheme, parts.hostname, port


def header_value(value: str) -> str:
    value = value.strip()
    if not (value.isascii() and value.isprintable()):
        raise ValueError("it holds a line break or a character that a header cannot carry")
    return value


def _base_url(url: str) -> str:
    parts, (scheme, host, port) = urlsplit(url.strip()), origin_of(url)
    if scheme not in ("http", "https") or not host or not parts.geturl().isprintable():
        raise ValueError("write it whole, such as http://localhost:11434")
    if "@" in parts.netloc or parts.query or parts.fragment or _KEY.search(url):
        raise ValueError("it must hold no credential and no query. Give the key as api_key")
    if port == -1:
        raise ValueError("its port is not a number from 0 to 65535")
    return f"{scheme}://{parts.netloc.lower()}{parts.path.rstrip('/')}"


def _headers(headers: dict[str, str]) -> dict[str, str]:
    for name, value in headers.items():
        if not _HEADER_NAME.fullmatch(name):
            raise ValueError("a header's name holds a character that it cannot")
        has_scheme = value.strip().lower().startswith(("bearer ", "basic "))
        if _CREDENTIAL_NAME.search(name.lower()) or has_scheme or _KEY.search(value):
            raise ValueError(
                f"{name} would carry a credential, and headers are stored. Use api_key"
            )
        if name.lower() in ("host", "content-length", "content-type", "transfer-encoding"):
            raise ValueError(f"the provider sets {name}. Remove it.")
    return {name: header_value(value) for name, value in headers.items()}


def _model(name: str) -> str:
    if not (re.match(MODEL_PATTERN, name.strip()) and name.strip().isprintable()):
        raise ValueError("a model id is one line of up to 512 characters")
    return name.strip()


def _variable(name: str) -> str:
    if not name.isidentifier():
        raise ValueError("it is the name of a variable, not the key itself")
    return name


ROUTING: Json = {"trusted": True, "operational": True}
SHARED = {
    setting.key: setting
    for setting in (
        Setting("model", Name, "The model's id.", label="Model", icon="cpu", normalize=_model),
        Setting(
            "base_url",
            Name,
            "The root of the API.",
            displaces=("local",),
            normalize=_base_url,
            **ROUTING,
        ),
        Setting(
            "api_key",
            str,
            "The key. It goes only to the base_url in force where it is set.",
            secret=True,
            bound_to="base_url",
            displaces=("api_key_env",),
            normalize=header_value,
            **ROUTING,
        ),
        Setting(
            "api_key_env",
            Name,
            "The environment variable that holds the key.",
            bound_to="base_url",
            displaces=("api_key",),
            names_secret=True,
            normalize=_variable,
            **ROUTING,
        ),
        Setting(
            "headers",
            dict[str, str],
            "More headers, none of them secret.",
            bound_to="base_url",
            normalize=_headers,
            **ROUTING,
        ),
        Setting(
            "timeout",
            Seconds,
            "Seconds of silence after which a request fails.",
            600.0,
            operational=True,
        ),
        Setting("max_retries", Count, "Further tries of a failed request.", 2, operational=True),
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
    )
}


def endpoint_settings(default_url: str) -> tuple[Setting, ...]:
    """The shared settings, for a provider to declare."""
    return (*(SHARED | {"base_url": replace(SHARED["base_url"], default=default_url)}).values(),)


def from_environment(variables: Mapping[str, str], prefix: str) -> Json:
    """The settings that `PREFIX_BASE_URL` and `PREFIX_API_KEY` give."""
    values = {}
    if url := variables.get(f"{prefix}_BASE_URL", "").strip():
        try:
            values["base_url"] = SHARED["base_url"].check(url)
        except ConfigError as error:
            raise ConfigError(f"{error} It comes from {prefix}_BASE_URL.") from None
    if variables.get(f"{prefix}_API_KEY", "").strip():
        values["api_key_env"] = f"{prefix}_API_KEY"
    return values


def complete_key(config: Config) -> None:
    """Fill in `api_key` from the variable that `api_key_env` names."""
    if not config["api_key"] and (variable := config["api_key_env"]):
        config["api_key"] = SHARED["api_key"].check(os.environ.get(variable, ""))
        config.sources["api_key"] = config.sources["api_key_env"]
    if config["api_key"] and not config["api_key"].reveal():
        config["api_key"] = None
    for key in ("base_url", "headers"):
        if config[key] and redact(str(config[key]), config.secrets) != str(config[key]):
            raise ConfigError(f"{key} holds the API key, and would be stored. Take it out.")


async def retrying(
    attempt: Callable[[], Awaitable[T]],
    max_retries: int,
    may_retry: Callable[[ProviderError], bool],
    emit: Emit | None = None,
) -> T:
    """An SDK's own retries can sleep for days, and miss errors inside a stream."""
    for retries_made in count():
        try:
            return await attempt()
        except ProviderError as error:
            error.retries_made = retries_made
            if not (is_worth_a_retry(error, max_retries) and may_retry(error)):
                raise
            delay = announce_retry(error, retries_made, emit)
        await asyncio.sleep(delay)
    raise AssertionError


def is_worth_a_retry(error: ProviderError, max_retries: int) -> bool:
    # Coming back sooner than asked is futile, and waiting longer is the caller's decision.
    is_soon = (error.retry_after or 0) <= _MAX_ASKED_DELAY
    return error.retryable and is_soon and error.retries_made < max_retries


def announce_retry(error: ProviderError, retries_made: int, emit: Emit | None) -> float:
    """Gives the seconds to wait."""
    delay = _delay(error, retries_made)
    if emit:
        emit(NoticeEvent("retry", f"{error} Trying again in {delay:.1f} s.", error.to_dict()))
    return delay


def _delay(error: ProviderError, retries_made: int) -> float:
    if error.retry_after is not None:
        return error.retry_after
    return min(_MAX_DELAY, _FIRST_DELAY * 2.0 ** min(retries_made, 8)) * random.uniform(0.75, 1.0)
