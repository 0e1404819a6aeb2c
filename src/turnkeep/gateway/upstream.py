"""Requests to the upstreams. Their headers are made here, so nothing of a client's goes along."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing, suppress
from types import SimpleNamespace
from typing import Any

import aiohttp
import httpx2

from turnkeep.gateway import chunks
from turnkeep.gateway.chunks import Chunk
from turnkeep.gateway.errors import ApiError, from_upstream, upstream_fault
from turnkeep.gateway.settings import Upstream
from turnkeep.util import jsonio
from turnkeep.util.limits import MAX_EVENT_BYTES, MAX_REPLY_BYTES, MIB

_CONNECT_SECONDS = 10
_LAST_BYTES_SECONDS = 0.1
_MAX_ERROR_BYTES = MIB
_READ_BUFFER_BYTES = 64 * 1024
_EVENT_STREAM = "text/event-stream"
# httpx2's parser of server-sent events wants a request to name in its errors. It is never sent.
_PLACEHOLDER = httpx2.Request("POST", "/")
_Flush = Callable[[], Awaitable[None]]


class Answer:
    """A response whose body is still to be read."""

    def __init__(
        self, response: aiohttp.ClientResponse, upstream: Upstream, timeout: float
    ) -> None:
        self._response = response
        self._keys = [*filter(None, [upstream.key]), *upstream.headers.values()]
        self._is_done = False
        self._waiting_since: float | None = None
        self._timeout = timeout
        self._watch()

    def close(self) -> None:
        self._timer.cancel()

    def _watch(self) -> None:
        """Fails a read that waits too long. aiohttp's `sock_read` costs a timer for each chunk."""
        waited = time.monotonic() - self._waiting_since if self._waiting_since else 0
        if waited >= self._timeout:
            self._response.content.set_exception(TimeoutError())
        else:
            self._timer = asyncio.get_running_loop().call_later(self._timeout - waited, self._watch)

    async def body(self, limit: int = MAX_EVENT_BYTES) -> bytes:
        return b"".join([piece async for piece in self._pieces(limit)])

    async def error(self) -> ApiError:
        said: Any = ""
        with suppress(ValueError, ApiError, TimeoutError, aiohttp.ClientError):
            said = (await self.body(_MAX_ERROR_BYTES)).decode(errors="replace")
            said = jsonio.loads(said)
        return from_upstream(self._response.status, said, self._response.headers, self._keys)

    async def relay(self, feed: Callable[[Chunk], None], flush: _Flush) -> None:
        """Feed each chunk. `flush` is awaited before each read: that is the back-pressure."""
        # Not aiohttp's `content_type`, which keeps 1.5 kB more for each open stream.
        if not self._response.headers.get("content-type", "").lower().startswith(_EVENT_STREAM):
            feed(self._chunk(await self.body()))
            return
        body = httpx2.Response(
            200,
            headers={"content-type": _EVENT_STREAM},
            content=self._pieces(MAX_REPLY_BYTES, flush),
            request=_PLACEHOLDER,
        )
        try:
            async for event in httpx2.EventSource(body, MAX_EVENT_BYTES):
                if event.event == "error":
                    raise self._reported(self._chunk(event.data).error or event.data)
                if event.data.startswith("[DONE]"):
                    self._is_done = True
                elif event.data and not self._is_done:
                    feed(self._chunk(event.data))
        except httpx2.SSEError:
            raise upstream_fault(f"sent an event over {MAX_EVENT_BYTES // MIB} MiB") from None

    async def _pieces(self, limit: int, flush: _Flush | None = None) -> AsyncIterator[bytes]:
        content = self._response.content
        while not self._is_done:
            if flush:
                await flush()
            self._waiting_since = time.monotonic()
            piece = await content.readany()
            self._waiting_since = None
            if not piece:
                return
            if content.total_bytes > limit:
                raise upstream_fault(f"sent a reply over {limit // MIB} MiB")
            yield piece
        # The connection can be used again only if the body's end, which follows [DONE], is read.
        if not content.is_eof() and not content.exception():
            with suppress(TimeoutError, aiohttp.ClientError):
                async with asyncio.timeout(_LAST_BYTES_SECONDS):
                    await content.wait_eof()

    def _chunk(self, data: str | bytes) -> Chunk:
        chunk = chunks.parse(data)
        if chunk.error:
            raise self._reported(chunk.error)
        if chunk.choices and chunk.choices[0].error:
            raise self._reported(chunk.choices[0].error)
        if chunk.object == "error":
            raise self._reported(jsonio.loads(data))
        return chunk

    def _reported(self, error: Any) -> ApiError:
        return from_upstream(200, error, {}, self._keys)


class Upstreams:
    """One pool of connections for them all."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        tracing = aiohttp.TraceConfig()
        tracing.on_connection_reuseconn.append(_note_reuse)
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(connect=_CONNECT_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),  # One client's cookie must not serve another.
            headers={"user-agent": "turnkeep-gateway", "accept-encoding": "identity"},
            read_bufsize=_READ_BUFFER_BYTES,
            trace_configs=[tracing],
        )

    async def close(self) -> None:
        await self._session.close()

    @asynccontextmanager
    async def ask(
        self, upstream: Upstream, path: str, body: bytes | None = None
    ) -> AsyncIterator[Answer]:
        """A 200, or an ApiError. Leaving the block early closes the connection."""
        try:
            async with asyncio.timeout(self._timeout):
                response = await self._send(upstream, path, body)
            async with response:
                with closing(Answer(response, upstream, self._timeout)) as answer:
                    if response.status != 200:
                        raise await answer.error()
                    yield answer
        # aiohttp's own messages name the upstream's address, which is not the client's to know.
        except aiohttp.ClientSSLError:
            raise upstream_fault("cannot be reached: TLS failed") from None
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError):
            raise upstream_fault("cannot be reached", "Check that it is running.") from None
        except TimeoutError:
            raise upstream_fault(f"was silent for {self._timeout:g} s", status=504) from None
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError):
            raise upstream_fault("broke the connection before its reply was finished") from None

    async def _send(
        self, upstream: Upstream, path: str, body: bytes | None
    ) -> aiohttp.ClientResponse:
        headers = {"content-type": "application/json"} if body else {}
        if upstream.key:
            headers["authorization"] = f"Bearer {upstream.key.reveal()}"
        headers |= {name: value.reveal() for name, value in upstream.headers.items()}
        # The routes of Ollama's and LM Studio's own stand beside /v1.
        base = upstream.url.removesuffix("/v1") if path.startswith("/api/") else upstream.url
        while True:
            attempt = {"is_reused": False}
            try:
                return await self._session.request(
                    "POST" if body else "GET",
                    base + path,
                    data=body,
                    headers=headers,
                    proxy=upstream.proxy,
                    allow_redirects=False,
                    trace_request_ctx=attempt,
                )
            except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError, ConnectionResetError):
                # llama-server closes a connection after each stream, though it says keep-alive.
                # Each such attempt takes one out of the pool, so this ends.
                if not attempt["is_reused"]:
                    raise


async def _note_reuse(_: aiohttp.ClientSession, context: SimpleNamespace, __: object) -> None:
    context.trace_request_ctx["is_reused"] = True
