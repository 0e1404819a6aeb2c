"""One HTTP request and its response, over plain ASGI."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from contextlib import suppress
from typing import Any

from turnkeep.gateway.errors import ApiError
from turnkeep.gateway.output import event
from turnkeep.util.jsonio import Json, dumps
from turnkeep.util.limits import MIB

Receive = Callable[[], Awaitable[Mapping[str, Any]]]
Send = Callable[[Json], Awaitable[None]]

PING_SECONDS = 15.0
_BODY_SECONDS = 120
_PING = {"type": "http.response.body", "body": event({"type": "ping"}), "more_body": True}


class ClientGone(Exception):
    """The client hung up, or stopped reading. There is no one left to answer."""


class Exchange:
    def __init__(self, scope: Json, receive: Receive, send: Send, vendor: str) -> None:
        self.id = secrets.token_hex(12)
        self.method: str = scope["method"]
        self.path: str = scope["path"]
        self.query: str = scope["query_string"].decode("latin-1")
        self.request_headers: dict[bytes, bytes] = dict(scope["headers"])
        self.headers = {"request-id": f"req_{self.id}"}
        self.frames: list[bytes] = []
        """Events that the next `flush` sends."""
        self.status: int | None = None
        self.facts: Json = {}
        """For the log."""
        self.first_token_at: float | None = None
        self._vendor = vendor
        self._receive = receive
        self._send = send
        self._is_streaming = False

    def tell(self, name: str, *values: str) -> None:
        """Set one of the gateway's own headers. With no value, take it out."""
        self.headers.pop(header := f"x-{self._vendor}-{name}", None)
        if values:
            self.headers[header] = ", ".join(sorted(values))

    async def body(self, limit: int) -> bytes:
        pieces, size = [], 0
        declared = int(self.request_headers.get(b"content-length", 0))
        try:
            async with asyncio.timeout(_BODY_SECONDS):
                while max(size, declared) <= limit:
                    message = await self._receive()
                    if message["type"] == "http.disconnect":
                        raise ClientGone
                    pieces.append(message["body"])
                    size += len(message["body"])
                    if not message["more_body"] and size <= limit:
                        return b"".join(pieces)
        except TimeoutError:
            raise ApiError(
                408, f"The request body took over {_BODY_SECONDS} s to arrive."
            ) from None
        raise ApiError(
            413, f"The request is over {limit // MIB} MiB. Send less, or raise max_body_mib."
        )

    async def while_connected(self, work: Coroutine[Any, Any, None], patience: float) -> None:
        """Run the work, and cancel it as soon as the client goes. Call it after `body`."""
        try:
            async with asyncio.timeout(None) as connected:
                watching = asyncio.create_task(self._watch(connected, patience))
                try:
                    await work
                finally:
                    watching.cancel()
        except TimeoutError:
            if connected.expired():
                raise ClientGone from None
            raise

    async def respond(self, status: int, body: Json) -> None:
        await self.respond_with(status, dumps(body), "application/json")

    async def respond_with(self, status: int, data: bytes, content_type: str) -> None:
        self.headers |= {"content-type": content_type, "content-length": str(len(data))}
        await self._start(status)
        await self._send({"type": "http.response.body", "body": data})

    async def start_stream(self) -> None:
        self.headers |= {
            "content-type": "text/event-stream; charset=utf-8",
            "cache-control": "no-cache",
            "x-accel-buffering": "no",  # Or nginx holds the events back.
        }
        await self._start(200)
        self._is_streaming = True

    async def flush(self, *, more: bool = True) -> None:
        if self.frames or not more:
            data = b"".join(self.frames)
            self.frames.clear()
            await self._send({"type": "http.response.body", "body": data, "more_body": more})

    async def fail(self, error: ApiError) -> None:
        body = error.body(self.headers["request-id"])
        if self._is_streaming:
            self.frames.append(event(body))
            await self.flush(more=False)
        elif self.status is None:
            self.headers |= error.headers
            await self.respond(error.status, body)

    async def _start(self, status: int) -> None:
        self.status = status
        headers = [(name.encode(), value.encode()) for name, value in self.headers.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": headers})

    async def _watch(self, connected: asyncio.Timeout, patience: float) -> None:
        """Pings keep proxies from closing a quiet stream, and find a reader that has stopped."""
        with suppress(TimeoutError):
            while not await self._hangs_up():
                if self._is_streaming:
                    async with asyncio.timeout(patience):
                        await self._send(_PING)
        connected.reschedule(0)

    async def _hangs_up(self) -> bool:
        """Waits for that until the next ping is due."""
        try:
            async with asyncio.timeout(PING_SECONDS):
                await self._receive()
        except TimeoutError:
            return False
        return True
