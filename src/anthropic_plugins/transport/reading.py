"""Reading one response, within the limits, into events. Every delta passes here: keep it cheap."""

import asyncio
import codecs
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from typing import Any, TypeVar, cast

import httpx2

from anthropic_plugins import errors
from anthropic_plugins.endpoints.endpoint import Endpoint
from anthropic_plugins.response.reducer import EVENT_TYPES
from turnkeep.core.errors import ProtocolError, ProviderError
from turnkeep.util.jsonio import Json, loads, loads_strictly
from turnkeep.util.limits import MAX_EVENT_BYTES, MAX_REPLY_BYTES, MIB

# After message_stop, the wait for the body's end, which frees the connection for reuse.
_DRAIN_SECONDS = 0.05
# Reading what is buffered never waits, so a burst would hold up other tasks, and a cancel too.
_BYTES_AT_A_STRETCH = 8192

T = TypeVar("T")
Feed = Callable[[Json], bool]
"""Takes the next event, and returns whether the message is complete."""

# A line that is kept takes this much memory beside its text.
_BYTES_OF_A_LINE = 64


class Silence:
    """Ends `limit` once `heard` is old. A timer moved at each read costs a sixth of a delta."""

    def __init__(self, limit: asyncio.Timeout, seconds: float) -> None:
        self.heard = time.monotonic()
        self._limit, self._seconds = limit, seconds
        self._timer = asyncio.get_running_loop().call_later(seconds, self._look)

    def end_in(self, seconds: float) -> None:
        """Whatever is heard meanwhile."""
        self.stop()
        if not self._limit.expired():
            self._limit.reschedule(asyncio.get_running_loop().time() + seconds)

    def stop(self) -> None:
        self._timer.cancel()

    def _look(self) -> None:
        if (left := self.heard + self._seconds - time.monotonic()) > 0:
            self._timer = asyncio.get_running_loop().call_later(left, self._look)
        else:
            self.end_in(0)


class Reading:
    def __init__(self, endpoint: Endpoint, silence: Silence) -> None:
        self.endpoint = endpoint
        self.response: httpx2.Response | None = None
        self.value: Any = None
        self.complete = False
        self.event_bytes = 0
        """What is held of the event or line under way. Whoever takes one sets it back."""
        self.most_bytes = MAX_REPLY_BYTES
        self._silence = silence

    @property
    def request_id(self) -> str | None:
        found = self.response and errors.request_id_in(self.response.headers)
        return errors.safe(found, self.endpoint.secrets, 128) if found else None

    async def chunks(self, decode: Callable[[bytes], T]) -> AsyncGenerator[T, None]:
        """Each chunk of the body as it arrives."""
        total, pause_at = 0, _BYTES_AT_A_STRETCH
        async with aclosing(self._chunks()) as chunks:
            async for chunk in chunks:
                total += len(chunk)
                self.event_bytes += len(chunk)
                if total > self.most_bytes or self.event_bytes > MAX_EVENT_BYTES:
                    raise ProtocolError(
                        f"The reply passed the limit of {MAX_EVENT_BYTES // MIB} MiB for an event "
                        f"or {self.most_bytes // MIB} MiB in all."
                    )
                self._silence.heard = time.monotonic()
                if chunk:
                    yield decode(chunk)
                if total >= pause_at:
                    pause_at = total + _BYTES_AT_A_STRETCH
                    await asyncio.sleep(0)

    async def whole(self) -> bytes:
        return b"".join([chunk async for chunk in self.chunks(bytes)])

    async def json(self) -> Any:
        body = await self.whole()
        try:
            return loads(body)
        except ValueError:
            start = errors.safe(body[:4096].decode(errors="replace"), self.endpoint.secrets, 80)
        raise ProtocolError(f"The endpoint's answer is not JSON. Check base_url. It began: {start}")

    def finish(self) -> None:
        self.complete = True
        self._silence.end_in(_DRAIN_SECONDS)

    def error(self, body: Any) -> ProviderError:
        assert self.response
        return errors.from_response(200, body, self.response.headers, self.endpoint.secrets)

    def _chunks(self) -> AsyncGenerator[bytes, None]:
        assert self.response
        # The SDK reads the answer to a DELETE itself, and closes it.
        if "content-encoding" in self.response.headers or self.response.is_closed:
            return _decoded(self.response)
        # With nothing to decode, `aiter_bytes` would only add a tenth to each delta's cost.
        return cast(AsyncGenerator[bytes, None], aiter(cast(Any, self.response.stream)))


async def _decoded(response: httpx2.Response) -> AsyncGenerator[bytes, None]:
    """One read may unpack to a megabyte, which is too much for one stretch."""
    async with aclosing(response.aiter_bytes()) as chunks:
        async for chunk in chunks:
            for start in range(0, len(chunk), _BYTES_AT_A_STRETCH):
                yield chunk[start : start + _BYTES_AT_A_STRETCH]


class _Text(httpx2.Response):
    """The body as `EventSource` reads it: within the limits, and strictly UTF-8."""

    def __init__(self, reading: Reading, request: httpx2.Request) -> None:
        super().__init__(200, headers={"content-type": "text/event-stream"}, request=request)
        decode = codecs.getincrementaldecoder("utf-8")().decode

        def text_of(chunk: bytes) -> str:
            if b"\n\n" in chunk or b"\n\r\n" in chunk or b"\r\r" in chunk:
                reading.event_bytes = 0  # Comments end in a blank line too, and give no event.
            else:
                reading.event_bytes += _BYTES_OF_A_LINE * (chunk.count(b"\n") + chunk.count(b"\r"))
            return decode(chunk)

        self.pieces = reading.chunks(text_of)

    def aiter_text(self, chunk_size: int | None = None) -> AsyncGenerator[str, None]:
        return self.pieces


async def feed_reply(reading: Reading, feed: Feed) -> None:
    assert reading.response
    if "event-stream" not in reading.response.headers.get("content-type", "").lower():
        return _feed_whole(reading, await reading.json(), feed)
    body = _Text(reading, reading.response.request)
    frames = cast(AsyncGenerator[Any, None], aiter(httpx2.EventSource(body, None)))
    async with aclosing(body.pieces), aclosing(frames):
        async for frame in frames:
            reading.event_bytes = 0
            try:
                event = loads_strictly(frame.data)
            except (ValueError, RecursionError):
                event = None
            if type(event) is not dict or event.get("type") != "content_block_delta":
                name = None if frame.event == "message" else frame.event
                if (event := _other_event(reading, name, frame.data, event)) is None:
                    continue
            if not reading.complete and feed(event):
                reading.finish()
    return None


def _other_event(reading: Reading, name: str | None, data: str, event: Any) -> Json | None:
    """All but a sound delta. None for what is no concern of a message, such as `[DONE]`."""
    if reading.complete or data.strip() == "[DONE]":
        return None
    if event is None:  # It may hold half a surrogate pair, which `loads` takes.
        with suppress(ValueError):
            event = loads(data)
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


def _feed_whole(reading: Reading, message: Any, feed: Feed) -> None:
    if isinstance(message, dict) and message.get("error"):
        raise reading.error(message)
    if not isinstance(message, dict) or "content" not in message:
        raise ProtocolError("The endpoint's answer is not a message. Check base_url.")
    feed({"type": "message_start", "message": message})
    feed({"type": "message_stop"})
