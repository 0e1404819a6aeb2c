"""A follower's events as server-sent events. Nothing that happens here reaches the turn."""

import asyncio
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from typing import ClassVar, Protocol

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from turnkeep import Event, Session, ToolCall
from turnkeep.server.errors import Refusal, told
from turnkeep.server.metrics import Metrics
from turnkeep.util.jsonio import Json

# Proxies close a connection that is silent for 30 s or so.
_HEARTBEAT_SECONDS = 15
# Deltas that come faster than this share a write. No eye sees it, and a write costs much CPU.
_FRAME_SECONDS = 0.03
_DELTAS = ("text", "reasoning", "tool_input")
_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache, no-store, no-transform",
    "x-accel-buffering": "no",
}

# A tool may emit any object, and its repr is not for clients.
encode = msgspec.json.Encoder(enc_hook=lambda value: type(value).__name__).encode


def frames(chunks: Iterable[Json]) -> bytes:
    return b"".join([b"data: %b\n\n" % encode(chunk) for chunk in chunks])


class Wording(Protocol):
    """How one protocol tells of a turn."""

    headers: ClassVar[dict[str, str]]
    trailer: bytes

    def start(self) -> Iterable[Json]: ...
    def tell(self, events: list[Event]) -> Iterable[Json]: ...
    def end(self, pending: list[ToolCall]) -> Iterable[Json]: ...
    def fail(self, error: Json) -> Iterable[Json]: ...


class Streams:
    """The open streams of one server."""

    def __init__(self, limit: int, metrics: Metrics) -> None:
        self.metrics, self._limit = metrics, limit
        self._by_owner: dict[str, set[EventStream]] = {}
        self._count, self.is_closed = 0, False
        metrics.streams.set_function(lambda: self._count)

    def open(self, owner: str) -> "EventStream":
        """Takes a place, before anything is stored that the client could then not follow."""
        if self.is_closed:
            raise _shutting_down()
        if self._count >= self._limit or 2 * len(self._by_owner.get(owner, ())) >= self._limit:
            raise Refusal("Too many streams are open. Close one, or wait.", 429, "too_many_streams")
        self._by_owner.setdefault(owner, set()).add(stream := EventStream(self))
        self._count += 1
        return stream

    def release(self, owner: str, stream: "EventStream") -> None:
        self._count -= 1
        self._by_owner[owner].remove(stream)
        if not self._by_owner[owner]:
            del self._by_owner[owner]

    async def close(self) -> None:
        if self._count:
            await asyncio.sleep(0.1)  # Readers of the turns that just ended get the rest.
        self.is_closed = True
        for streams in self._by_owner.values():
            for stream in streams:
                stream.wake()


class EventStream(Response):
    """One task follows and another writes, so that what arrives together is one write."""

    def __init__(self, streams: Streams) -> None:
        self.status_code, self._streams = 200, streams
        self._events: list[Event] = []
        self._pending: list[ToolCall] = []
        self._waiter: asyncio.Future[None] | None = None

    def of(self, session: Session, request_id: str | None, wording: Wording) -> Response:
        """Without a request id it has no turn to follow, and only starts and ends."""
        self._session, self._request_id, self._wording = session, request_id, wording
        return self

    def wake(self, *_: object) -> None:
        if (waiter := self._waiter) and not waiter.done():
            waiter.set_result(None)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = [(k.encode(), v.encode()) for k, v in (_HEADERS | self._wording.headers).items()]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        following = asyncio.create_task(self._follow())
        leaving = asyncio.create_task(_disconnect(receive))
        following.add_done_callback(self.wake)
        leaving.add_done_callback(self.wake)
        try:
            async with aclosing(self._body(following, leaving)) as body:
                async for data, has_more in body:
                    await send({"type": "http.response.body", "body": data, "more_body": has_more})
        finally:
            self._heartbeat.cancel()
            following.cancel()
            leaving.cancel()

    async def _body(
        self, following: "asyncio.Task[Exception | None]", leaving: "asyncio.Task[None]"
    ) -> AsyncGenerator[tuple[bytes, bool], None]:
        wording, loop = self._wording, asyncio.get_running_loop()
        self._beat()
        data = frames(wording.start())
        try:
            while not leaving.done():
                events, self._events = self._events, []
                data += frames(wording.tell(events))
                if following.done():
                    if error := following.result():
                        raise error
                    data += frames(wording.end(self._pending))
                    break
                if self._streams.is_closed:
                    raise _shutting_down()
                if data or not events:
                    yield data or b":\n\n", True
                data = b""
                if not (self._events or following.done() or self._streams.is_closed):
                    self._waiter = loop.create_future()
                    await self._waiter
        except Exception as error:
            shown = told(error)
            self._streams.metrics.errors.labels(shown["category"]).inc()
            data += frames(wording.fail(shown))
        yield data + wording.trailer, False

    def _beat(self) -> None:
        self.wake()
        self._heartbeat = asyncio.get_running_loop().call_later(_HEARTBEAT_SECONDS, self._beat)

    async def _follow(self) -> Exception | None:
        try:
            if not self._request_id or await self._take_events() in ("approval", "tool_use"):
                self._pending = await self._session.apending()
        except Exception as error:
            return error
        return None

    async def _take_events(self) -> str | None:
        """Returns the turn's stop reason."""
        now, due = asyncio.get_running_loop().time, 0.0
        async with aclosing(self._session.afollow(self._request_id)) as events:
            async for event in events:
                if not self._events:
                    if event.type in _DELTAS:
                        if (early := due - now()) > 0:
                            await asyncio.sleep(early)
                        due = now() + _FRAME_SECONDS
                    self.wake()
                self._events.append(event)
                if event.type == "done":
                    return event.reply.stop_reason
        return None


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def _shutting_down() -> Refusal:
    return Refusal("This server is shutting down. Rejoin the turn on another.", 503, "rejoin")
