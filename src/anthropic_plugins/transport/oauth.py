"""Short-lived tokens, from a profile of the SDK or from workload identity, and from nowhere else.

The SDK's own chain is not used: it would send any of them to any host, takes ANTHROPIC_AUTH_TOKEN
as well, and makes its one retry of a 401 only when its other retries are on.
"""

import os
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from threading import Lock
from urllib.parse import urlsplit

import anthropic
import httpx2
from anthropic.lib import credentials as sdk

from anthropic_plugins.endpoints.endpoint import OFFICIAL_URL, Endpoint
from turnkeep.core.endpoints import origin_of
from turnkeep.core.errors import ConfigError, ProviderError, TurnkeepError
from turnkeep.core.secrets import Secret
from turnkeep.core.transport import errors
from turnkeep.core.transport.address import note_token
from turnkeep.core.transport.connections import certificates, proxy_for
from turnkeep.util.forks import reset_after_fork
from turnkeep.util.jsonio import loads
from turnkeep.util.threads import in_thread

_BETA = "oauth-2025-04-20"
_EXCHANGE_SECONDS = 30.0
_HOW = (
    "Set ANTHROPIC_PROFILE to a profile of the Anthropic SDK, or set ANTHROPIC_FEDERATION_RULE_ID, "
    "ANTHROPIC_ORGANIZATION_ID and ANTHROPIC_IDENTITY_TOKEN_FILE; or give an api_key."
)

Send = Callable[[Mapping[str, str]], Awaitable[httpx2.Response]]


async def authorized(endpoint: Endpoint, headers: Mapping[str, str], send: Send) -> httpx2.Response:
    """Send with a token. If it is refused, as a revoked one is, send once more with a new one."""
    login = _logins.of(endpoint)
    token = await in_thread(login.token, None)
    try:
        return await send(login.headers(headers, token))
    except anthropic.AuthenticationError:
        if token is None:
            raise
    return await send(login.headers(headers, await in_thread(login.token, token)))


@dataclass(repr=False)
class _Login:
    endpoint: Endpoint
    _tokens: sdk.TokenCache | None = None
    _has_searched: bool = False
    _extra_headers: dict[str, str] = field(default_factory=dict)
    _lock: Lock = field(default_factory=Lock)

    def headers(self, given: Mapping[str, str], token: Secret | None) -> Mapping[str, str]:
        if token is None:
            return given
        betas = dict.fromkeys(filter(None, [*given.get("anthropic-beta", "").split(","), _BETA]))
        own = {"anthropic-beta": ",".join(betas), "Authorization": f"Bearer {token.reveal()}"}
        return {**self._extra_headers, **given, **own}

    def token(self, refused: Secret | None) -> Secret | None:
        """It blocks. Of the many requests that one token fails, only the first renews it."""
        failure: TurnkeepError
        try:
            with self._lock:
                if not self._has_searched:
                    self._tokens, self._has_searched = self._find(), True
                if not (tokens := self._tokens):
                    return None
                if refused and tokens.get_token() == refused.reveal():
                    tokens.invalidate()
                return note_token(tokens.get_token())
        except anthropic.APIConnectionError as error:
            words = errors.safe(error, self.endpoint.secrets)
            failure = ProviderError(words, category="connection", retryable=True)
        except sdk.WorkloadIdentityError as error:
            failure = _refusal(error, self.endpoint)
        except anthropic.AnthropicError as error:
            cause = errors.safe(error, self.endpoint.secrets)
            failure = ConfigError(f"auth_mode cannot get a token. {cause}")
        raise failure  # Not chained to the SDK's error, whose frames hold tokens.

    def _find(self) -> sdk.TokenCache | None:
        endpoint = self.endpoint
        http = httpx2.Client(
            timeout=_EXCHANGE_SECONDS,
            proxy=None if endpoint.is_local else proxy_for(endpoint.base_url),
            verify=certificates(),
            trust_env=False,
            event_hooks={"request": [_note_grant]},
        )
        source = _source(http)
        profile = source if isinstance(source, sdk.CredentialsFile) else None
        named = profile.resolved_base_url if profile else None
        home = named or os.environ.get("ANTHROPIC_BASE_URL", "").strip() or OFFICIAL_URL
        if source and origin_of(home) == origin_of(endpoint.base_url):
            source.bind_base_url(endpoint.base_url)
            self._extra_headers = profile.extra_headers() if profile else {}
            return sdk.TokenCache(source)
        http.close()
        if endpoint.login and not endpoint.login.is_required:
            return None
        if not source:
            raise ConfigError(f"There is no credential for {endpoint.base_url}. {_HOW}")
        host = urlsplit(home).netloc.rpartition("@")[2]
        raise ConfigError(
            f"The {'profile' if profile else 'workload identity'} is for "
            f"{host}, so its token is not sent to {endpoint.base_url}. "
            "Change base_url, or name this endpoint in the profile or in ANTHROPIC_BASE_URL."
        )


def _source(http: httpx2.Client) -> sdk.CredentialsFile | sdk.WorkloadIdentityCredentials | None:
    """In the SDK's order: the named profile, workload identity, then the active profile."""
    get = os.environ.get
    if get("ANTHROPIC_PROFILE"):
        return sdk.CredentialsFile(http_client=http)
    rule, organization = get("ANTHROPIC_FEDERATION_RULE_ID"), get("ANTHROPIC_ORGANIZATION_ID")
    file = get("ANTHROPIC_IDENTITY_TOKEN_FILE")
    if rule and organization and (file or get("ANTHROPIC_IDENTITY_TOKEN")):
        return sdk.WorkloadIdentityCredentials(
            identity_token_provider=(
                sdk.IdentityTokenFile(file) if file else lambda: get("ANTHROPIC_IDENTITY_TOKEN", "")
            ),
            federation_rule_id=rule,
            organization_id=organization,
            service_account_id=get("ANTHROPIC_SERVICE_ACCOUNT_ID") or None,
            workspace_id=get("ANTHROPIC_WORKSPACE_ID") or None,
            http_client=http,
        )
    active = sdk.CredentialsFile(http_client=http)
    return active if active.config_path.exists() else None


def _note_grant(request: httpx2.Request) -> None:
    """A refusal may quote what was offered in exchange for a token."""
    with suppress(ValueError):
        grant = loads(request.content)
        note_token(grant.get("assertion") or grant.get("refresh_token"))


def _refusal(error: sdk.WorkloadIdentityError, endpoint: Endpoint) -> ProviderError:
    status = error.status_code
    is_passing = status is not None and (status == 429 or status >= 500)
    # The SDK cuts a body that is not JSON short, and half a token cannot be redacted.
    cause = f"HTTP {status}" if isinstance(error.body, str) else error
    return ProviderError(
        f"No token was given: {errors.safe(cause, endpoint.secrets)}",
        category="server" if is_passing else "authentication",
        retryable=is_passing,
        status=status,
    )


class _Logins:
    """One for each identity, whatever the event loop: a refresh token can be spent only once."""

    def __init__(self) -> None:
        self.reset()
        reset_after_fork(self)

    def reset(self) -> None:
        self._lock = Lock()
        self._known = lru_cache(maxsize=64)(_Login)

    def of(self, endpoint: Endpoint) -> _Login:
        with self._lock:
            return self._known(Endpoint(endpoint.base_url, login=endpoint.login))


_logins = _Logins()
