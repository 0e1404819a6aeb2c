"""The one module that imports the SDK, itself imported on first use. It hands out mappings."""

import asyncio
import logging
import os
import ssl
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping
from contextlib import aclosing
from functools import cache
from typing import Any, cast

import anthropic
import httpx2

from anthropic_plugins import failures
from anthropic_plugins.endpoint import Endpoint
from anthropic_plugins.reducer import EVENT_TYPES
from turnkeep.core.errors import ProtocolError, ProviderError
from turnkeep.core.forks import reset_after_fork
from turnkeep.core.jsonio import Json, loads
from turnkeep.core.limits import MAX_EVENT_BYTES, MAX_REPLY_BYTES, MIB
from turnkeep.core.secrets import redact

_CONNECT_SECONDS = 10.0
# After message_stop, the wait for the body's end, which frees the connection for reuse.
_DRAIN_SECONDS = 0.05
_MOST_CLIENTS = 1024
_MOST_ERROR_BYTES = 64 * 1024

Feed = Callable[[Json], bool]
"""Takes the next event, and returns whether the message is complete."""


async def post_message(
    endpoint: Endpoint, body: bytes, headers: Mapping[str, str], timeout: float, feed: Feed
) -> str | None:
    """Send ready bytes and feed the reply, streamed or whole. Returns the request id."""

    async def work(reading: _Reading) -> None:
        response = await reading.open("/v1/messages", body, {"headers": headers})
        if "event-stream" in response.headers.get("content-type", "").lower():
            await _feed_frames(reading, feed)
        else:
            _feed_whole(reading, await reading.json(), feed)

    return (await _exchange(endpoint, timeout, work)).request_id


async def request_json(
    endpoint: Endpoint,
    path: str,
    timeout: float,
    *,
    params: Json | None = None,
    body: bytes | None = None,
    headers: Mapping[str, str] | None = None,
) -> Any:
    """A GET, or with a body a POST, whose answer is JSON."""

    async def work(reading: _Reading) -> None:
        await reading.open(path, body, {"params": params or {}, "headers": headers or {}})
        reading.value = await reading.json()

    return (await _exchange(endpoint, timeout, work)).value


async def close_idle() -> None:
    await _pools.close_idle()


class _Reading:
    """One response. It stands in for it before the SDK's decoder, to keep the limits."""

    def __init__(
        self,
        endpoint: Endpoint,
        client: anthropic.AsyncAnthropic,
        limit: asyncio.Timeout,
        timeout: float,
    ) -> None:
        self.endpoint = endpoint
        self.client = client
        self.response: httpx2.Response | None = None
        self.value: Any = None
        self.complete = False
        self.event_bytes = 0
        self._limit = limit
        self._timeout = timeout

    @property
    def request_id(self) -> str | None:
        found = self.response and self.response.headers.get("request-id")
        return failures.safe(found, self.endpoint.secrets, 128) if found else None

    async def open(
        self, path: str, body: bytes | None, options: anthropic.RequestOptions
    ) -> httpx2.Response:
        common: Json = {"cast_to": httpx2.Response, "options": options, "stream": True}
        if body is None:
            self.response = await self.client.get(path, **common)
        else:
            self.response = await self.client.post(path, content=body, **common)
        return cast(httpx2.Response, self.response)

    async def aiter_bytes(self) -> AsyncGenerator[bytes, None]:
        assert self.response
        # Moving a timer at each read costs a sixth of a delta's CPU, so it moves once in a while.
        slack = min(1.0, self._timeout / 20)
        total, renew_at, clock = 0, 0.0, time.monotonic
        unended: list[bytes] = []
        async with aclosing(self.response.aiter_bytes()) as chunks:
            async for chunk in chunks:
                total += len(chunk)
                self.event_bytes += len(chunk)
                if total > MAX_REPLY_BYTES or self.event_bytes > MAX_EVENT_BYTES:
                    raise ProtocolError(
                        f"The reply passed the limit of {MAX_EVENT_BYTES // MIB} MiB for an event "
                        f"or {MAX_REPLY_BYTES // MIB} MiB in all."
                    )
                if clock() > renew_at and not self.complete:
                    renew_at = clock() + slack
                    self._allow(self._timeout + slack)
                # The decoder copies an unended line at each read, which is quadratic.
                if b"\n" not in chunk and b"\r" not in chunk:
                    unended.append(chunk)
                elif unended:
                    yield b"".join([*unended, chunk])
                    unended.clear()
                else:
                    yield chunk
        yield b"".join(unended)

    async def json(self) -> Any:
        async with aclosing(self.aiter_bytes()) as chunks:
            body = b"".join([chunk async for chunk in chunks])
        try:
            return loads(body)
        except ValueError:
            start = failures.safe(body[:4096].decode(errors="replace"), self.endpoint.secrets, 80)
        raise ProtocolError(f"The endpoint's answer is not JSON. Check base_url. It began: {start}")

    def finish(self) -> None:
        self.complete = True
        self._allow(_DRAIN_SECONDS)

    def error(self, body: Any) -> ProviderError:
        assert self.response
        return failures.from_response(200, body, self.response.headers, self.endpoint.secrets)

    def _allow(self, seconds: float) -> None:
        if not self._limit.expired():
            self._limit.reschedule(asyncio.get_running_loop().time() + seconds)


async def _feed_frames(reading: _Reading, feed: Feed) -> None:
    frames = anthropic.AsyncStream.raw_events(cast(httpx2.Response, reading))
    async with aclosing(cast(AsyncGenerator[Any, None], frames)):
        async for frame in frames:
            reading.event_bytes = 0
            try:
                event = loads(frame.data)
                is_delta = event["type"] == "content_block_delta"
            except (ValueError, KeyError, TypeError):
                is_delta = False
            if not is_delta and (event := _other_event(reading, frame.event, frame.data)) is None:
                continue
            if not reading.complete and feed(event):
                reading.finish()


def _other_event(reading: _Reading, name: str | None, data: str) -> Json | None:
    """None for a frame that is no concern of a message, such as a ping or `[DONE]`."""
    if reading.complete or data.strip() == "[DONE]":
        return None
    try:
        event = loads(data)
    except ValueError:
        event = None
    if not isinstance(event, dict):
        if name == "error":
            raise reading.error(data)
        if name in EVENT_TYPES or (name is None and data.lstrip().startswith("{")):
            raise ProtocolError(f"The endpoint sent a malformed {name or 'unnamed'} event.")
        return None
    kind = event.setdefault("type", name)
    if "error" in (kind, name) or (kind is None and "error" in event):
        raise reading.error(event)
    return event


def _feed_whole(reading: _Reading, message: Any, feed: Feed) -> None:
    if isinstance(message, dict) and message.get("error"):
        raise reading.error(message)
    if not isinstance(message, dict) or "content" not in message:
        raise ProtocolError("The endpoint's answer is not a message. Check base_url.")
    feed({"type": "message_start", "message": message})
    feed({"type": "message_stop"})


async def _exchange(
    endpoint: Endpoint, timeout: float, work: Callable[[_Reading], Awaitable[None]]
) -> _Reading:
    """Closes the response however the work ends, and lets only our own errors out."""
    pool = await _pools.current()
    limit = asyncio.timeout(timeout)
    reading = _Reading(endpoint, pool.client(endpoint), limit, timeout)
    failure = None
    pool.busy += 1
    try:
        async with limit:
            await work(reading)
    except (anthropic.AnthropicError, httpx2.HTTPError, TimeoutError, UnicodeError) as error:
        failure = _translate(error, endpoint, timeout)
    except ProviderError as error:
        failure = error
    finally:
        pool.busy -= 1
        if reading.response:
            await reading.response.aclose()
    if failure and not reading.complete:
        failure.provider_request_id = failure.provider_request_id or reading.request_id
        raise failure  # Out here, the SDK's error, which holds the key, is not chained to it.
    return reading


def _translate(error: Exception, endpoint: Endpoint, timeout: float) -> ProviderError:
    if isinstance(error, anthropic.APIStatusError):
        return failures.from_response(
            error.status_code, error.body, error.response.headers, endpoint.secrets
        )
    if isinstance(error, UnicodeError | httpx2.DecodingError):
        return ProtocolError("The endpoint sent bytes that cannot be decoded.")
    if isinstance(error, TimeoutError):
        words = f"{endpoint.base_url} was silent for {timeout:g} s. Try again, or raise timeout."
        return ProviderError(words, category="timeout", retryable=True)
    cause = failures.safe(error, endpoint.secrets, 200).rstrip(".")
    words = f"{cause}. Check that {endpoint.base_url} is up and can be reached."
    return ProviderError(words, category="connection", retryable=True)


class _Pool:
    """The connections of one event loop, and an SDK client on them for each endpoint and key."""

    def __init__(self) -> None:
        self.busy = 0
        self.clients: dict[Endpoint, anthropic.AsyncAnthropic] = {}
        self._http: dict[tuple[bool, bool], httpx2.AsyncClient] = {}
        self.lifetime = self._until_the_loop_ends()

    def client(self, endpoint: Endpoint) -> anthropic.AsyncAnthropic:
        if endpoint not in self.clients:
            if len(self.clients) == _MOST_CLIENTS:
                del self.clients[next(iter(self.clients))]
            self.clients[endpoint] = anthropic.AsyncAnthropic(
                # With no key at all, the SDK would look for one in the environment and on disk.
                api_key="unused",
                base_url=endpoint.base_url,
                default_headers=_headers(endpoint),
                timeout=httpx2.Timeout(None, connect=_CONNECT_SECONDS),
                max_retries=0,
                open_telemetry=False,
                http_client=self._connections(endpoint),
            )
        return self.clients[endpoint]

    async def close(self) -> None:
        closing, self._http, self.clients = self._http, {}, {}
        for http in closing.values():
            await http.aclose()

    def _connections(self, endpoint: Endpoint) -> httpx2.AsyncClient:
        kind = is_local, is_secure = endpoint.is_local, endpoint.base_url.startswith("https:")
        if kind not in self._http:
            self._http[kind] = anthropic.DefaultAioHttpClient(
                follow_redirects=False,
                trust_env=not is_local,  # HTTP_PROXY would capture loopback too.
                verify=_certificates() if is_secure else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
                limits=httpx2.Limits(max_connections=0),  # To aiohttp, 0 is no limit.
                event_hooks={"response": [_cap_error_body]},
            )
        return self._http[kind]

    async def _until_the_loop_ends(self) -> AsyncGenerator[None, None]:
        """A loop closes its async generators before it ends, so no `with` is needed."""
        try:
            yield
        finally:
            _pools.by_loop.pop(asyncio.get_running_loop(), None)
            await self.close()


class _Pools(logging.Filter):
    """One pool for each event loop, shared by all agents."""

    def __init__(self) -> None:
        super().__init__()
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


_pools = _Pools()
for _name in ("anthropic._base_client", "anthropic._response", "httpx2"):
    logging.getLogger(_name).addFilter(_pools)


@cache
def _certificates() -> ssl.SSLContext:
    return httpx2.create_ssl_context()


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
    if not endpoint.reuse_connections:
        own["Connection"] = "close"
    by_lower = {name.lower(): value for name, value in own.items()}
    names = (line.partition(":")[0].strip() for line in ambient if ":" in line)
    return {name: by_lower.get(name.lower(), anthropic.omit) for name in names} | own


class _Capped(httpx2.AsyncByteStream):
    def __init__(self, stream: httpx2.AsyncByteStream) -> None:
        self._stream = stream

    async def __aiter__(self) -> AsyncIterator[bytes]:
        room = _MOST_ERROR_BYTES
        async for chunk in self._stream:
            yield chunk
            if (room := room - len(chunk)) < 0:
                return

    async def aclose(self) -> None:
        await self._stream.aclose()


async def _cap_error_body(response: httpx2.Response) -> None:
    """The SDK reads an error's body whole, however long it goes on."""
    if not response.is_success:
        response.stream = _Capped(cast(httpx2.AsyncByteStream, response.stream))
