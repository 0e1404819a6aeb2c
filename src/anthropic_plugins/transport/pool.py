"""SDK clients and their connections. All agents on a loop share them, so no state may ride on."""

import asyncio
import logging
import os
from collections.abc import AsyncGenerator, Mapping
from typing import Any, cast

import anthropic
import httpx2

from anthropic_plugins.endpoints.endpoint import Endpoint, note_token
from anthropic_plugins.transport import oauth
from anthropic_plugins.transport.connections import Connections, certificates, proxy_for
from turnkeep.core.secrets import redact
from turnkeep.util.forks import reset_after_fork
from turnkeep.util.jsonio import Json, loads

# These clients move fields between the URL, the headers and the body, so they take no bytes.
_REWRITING = ("bedrock", "vertex")
_MAX_CLIENTS = 1024
_SDK_LOGGERS = (
    "anthropic._base_client",
    "anthropic._response",
    "anthropic.lib.credentials._cache",
    "httpx2",
)


class Client:
    def __init__(self, endpoint: Endpoint, http: httpx2.AsyncClient) -> None:
        self._endpoint = endpoint
        self._sdk = self._streaming_sdk = _sdk_client(endpoint, http)
        if endpoint.cloud == "bedrock":
            # Given any middleware, the SDK turns AWS's binary frames into the usual events.
            self._streaming_sdk = self._sdk.with_middleware(_pass_on)

    async def open(self, method: str, path: str, call: Json) -> httpx2.Response:
        """The response, with its body unread. `call` has `options`, and `content` or `files`."""
        sdk = self._sdk
        if not self._endpoint.cloud:
            path = self._endpoint.base_url + path  # The SDK would parse it twice more to join them.
        if self._endpoint.cloud in _REWRITING and call.get("content"):
            body = loads(call["content"]) | {"anthropic_version": self._endpoint.version}
            call = {"options": call["options"], "body": body}
            sdk = self._streaming_sdk if body.get("stream") else sdk

        async def send(headers: Mapping[str, str]) -> httpx2.Response:
            given = call | {"options": call["options"] | {"headers": headers}}
            given |= {} if method == "delete" else {"stream": True}
            response = await getattr(sdk, method)(path, cast_to=httpx2.Response, **given)
            return cast(httpx2.Response, response)

        if self._endpoint.login and not self._endpoint.cloud:
            return await oauth.authorized(self._endpoint, call["options"]["headers"], send)
        return await send(call["options"]["headers"])


async def _pass_on(request: Any, call_next: Any) -> Any:
    return await call_next(request)


def _sdk_client(endpoint: Endpoint, http: httpx2.AsyncClient) -> Any:
    key = endpoint.key.reveal() if endpoint.key else None
    common: Json = {
        "base_url": endpoint.base_url,
        "default_headers": _headers(endpoint),
        "timeout": None,
        "max_retries": 0,
        "open_telemetry": False,
        "http_client": http,
    }
    # A cloud's client with no key looks for the machine's credentials. `clouds.check` has
    # made sure that those may go to this host.
    match endpoint.cloud:
        case "bedrock":
            return anthropic.AsyncAnthropicBedrock(
                api_key=key, aws_region=endpoint.region, **common
            )
        case "bedrock-mantle":
            return anthropic.AsyncAnthropicBedrockMantle(
                api_key=key, aws_region=endpoint.region, **common
            )
        case "vertex":
            common["base_url"] += "/v1"
            return anthropic.AsyncAnthropicVertex(
                access_token=key, region=endpoint.region, project_id=endpoint.project, **common
            )
        case "foundry":
            return anthropic.AsyncAnthropicFoundry(api_key=key, **common)
    # With no key at all, the SDK would look for one in the environment and on disk.
    return anthropic.AsyncAnthropic(api_key="unused", **common)


def _headers(endpoint: Endpoint) -> Any:
    """The SDK applies ANTHROPIC_CUSTOM_HEADERS to any host, so each of its names is left out."""
    ambient = os.environ.get("ANTHROPIC_CUSTOM_HEADERS", "").split("\n")
    own = {
        "Content-Type": "application/json",
        "anthropic-version": endpoint.version,
        "Authorization": anthropic.omit,
        **dict(endpoint.headers),
    }
    if endpoint.key and endpoint.auth_header == "authorization":
        own["Authorization"] = f"Bearer {endpoint.key.reveal()}"
    elif endpoint.key:
        own["X-Api-Key"] = endpoint.key.reveal()
    if endpoint.cloud in _REWRITING:
        own["anthropic-version"] = anthropic.omit
    if not endpoint.reuse_connections:
        own["Connection"] = "close"
    by_lower = {name.lower(): value for name, value in own.items()}
    names = (line.partition(":")[0].strip() for line in ambient if ":" in line)
    return {name: by_lower.get(name.lower(), anthropic.omit) for name in names} | own


class _Pool:
    """The connections of one event loop, and an SDK client on them for each endpoint and key."""

    def __init__(self) -> None:
        self.busy = 0
        self.clients: dict[Endpoint, Client] = {}
        self._http: dict[tuple[object, ...], httpx2.AsyncClient] = {}
        self.lifetime = self._until_the_loop_ends()

    def client(self, endpoint: Endpoint) -> Client:
        if endpoint not in self.clients:
            if len(self.clients) == _MAX_CLIENTS:
                del self.clients[next(iter(self.clients))]
            self.clients[endpoint] = Client(endpoint, self._connections(endpoint))
        return self.clients[endpoint]

    async def close(self) -> None:
        closing, self._http, self.clients = self._http, {}, {}
        for http in closing.values():
            await http.aclose()

    def _connections(self, endpoint: Endpoint) -> httpx2.AsyncClient:
        # HTTP_PROXY would capture loopback too.
        proxy = None if endpoint.is_local else proxy_for(endpoint.base_url)
        authorities = certificates() if endpoint.base_url.startswith("https:") else None
        kind = proxy, authorities, bool(endpoint.login)
        if kind not in self._http:
            self._http[kind] = _WithoutCookies(
                transport=Connections(proxy, authorities),
                event_hooks={"request": [_note_credentials] if endpoint.login else []},
            )
        return self._http[kind]

    async def _until_the_loop_ends(self) -> AsyncGenerator[None, None]:
        """A loop closes its async generators before it ends, so no `with` is needed."""
        try:
            yield
        finally:
            pools.by_loop.pop(asyncio.get_running_loop(), None)
            await self.close()


class _Pools:
    """One pool for each event loop, shared by all agents."""

    def __init__(self) -> None:
        self.reset()
        reset_after_fork(self)

    def reset(self) -> None:
        self.by_loop: dict[asyncio.AbstractEventLoop, _Pool] = {}

    async def current(self) -> _Pool:
        loop = asyncio.get_running_loop()
        if (pool := self.by_loop.get(loop)) is None:
            pool = self.by_loop[loop] = _Pool()
            await anext(pool.lifetime)
        return pool

    async def close_idle(self) -> None:
        if (pool := self.by_loop.get(asyncio.get_running_loop())) and not pool.busy:
            await pool.close()

    def filter(self, record: logging.LogRecord) -> bool:
        """The SDK's debug log quotes response headers, in which a server may echo the key."""
        endpoints = [each for pool in list(self.by_loop.values()) for each in list(pool.clients)]
        secrets = [secret for each in endpoints for secret in each.secrets]
        record.msg, record.args = redact(record.getMessage(), secrets), ()
        if record.exc_info:
            record.msg += f" ({type(record.exc_info[1]).__name__})"
            record.exc_info = None
        return True


pools = _Pools()
for _name in _SDK_LOGGERS:
    logging.getLogger(_name).addFilter(pools)


class _NoCookies(httpx2.Cookies):
    def extract_cookies(self, response: httpx2.Response) -> None:
        pass


class _WithoutCookies(httpx2.AsyncClient):
    """A cookie set for one tenant would go out with another's key."""

    cookies: Any = _NoCookies()


async def _note_credentials(request: httpx2.Request) -> None:
    """Only here can one see the token that a cloud's library found or made."""
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    if scheme == "Bearer":
        note_token(token)
    note_token(request.headers.get("x-amz-security-token"))
