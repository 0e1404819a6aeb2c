"""Reading one response within the limits. Every delta passes through here, so keep it cheap."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any, cast

import anthropic
import httpx2

from anthropic_plugins import failures
from anthropic_plugins.endpoint import Endpoint
from anthropic_plugins.reducer import EVENT_TYPES
from turnkeep.core.errors import ProtocolError, ProviderError
from turnkeep.core.jsonio import Json, loads
from turnkeep.core.limits import MAX_EVENT_BYTES, MAX_REPLY_BYTES, MIB

# After message_stop, the wait for the body's end, which frees the connection for reuse.
_DRAIN_SECONDS = 0.05
# The decoder copies an unended event at each of its lines. This bounds lines times bytes.
_MOST_COPIED_BYTES = 4096 * MIB
# Reading what is buffered never waits, so a burst would hold up other tasks, and a cancel too.
_FRAMES_AT_A_STRETCH = 64

Feed = Callable[[Json], bool]
"""Takes the next event, and returns whether the message is complete."""


class Reading:
    """One response. It stands in for it before the SDK's decoder, to keep the limits."""

    def __init__(self, endpoint: Endpoint, limit: asyncio.Timeout, timeout: float) -> None:
        self.endpoint = endpoint
        self.response: httpx2.Response | None = None
        self.value: Any = None
        self.complete = False
        self.event_bytes = 0
        self.is_events = False
        self.most_bytes = MAX_REPLY_BYTES
        self._limit = limit
        self._timeout = timeout

    @property
    def request_id(self) -> str | None:
        found = self.response and failures.request_id_in(self.response.headers)
        return failures.safe(found, self.endpoint.secrets, 128) if found else None

    async def aiter_bytes(self) -> AsyncGenerator[bytes, None]:
        assert self.response
        # Moving a timer at each read costs a sixth of a delta's CPU, so it moves once in a while.
        slack = min(1.0, self._timeout / 20)
        total, lines, renew_at, clock = 0, 0, 0.0, time.monotonic
        unended: list[bytes] = []
        async with aclosing(self.response.aiter_bytes()) as chunks:
            async for chunk in chunks:
                total += len(chunk)
                self.event_bytes += len(chunk)
                if total > self.most_bytes or self.event_bytes > MAX_EVENT_BYTES:
                    raise ProtocolError(
                        f"The reply passed the limit of {MAX_EVENT_BYTES // MIB} MiB for an event "
                        f"or {self.most_bytes // MIB} MiB in all."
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
                # A real event has come out by now, and that set `event_bytes` back to zero.
                lines = self._count_lines(lines, chunk) if self.event_bytes else 0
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

    def _count_lines(self, lines: int, chunk: bytes) -> int:
        lines += chunk.count(b"\n") + chunk.count(b"\r") if self.is_events else 0
        if lines * self.event_bytes > _MOST_COPIED_BYTES:
            raise ProtocolError("The reply passed the limit of lines for an event of its size.")
        return lines

    def _allow(self, seconds: float) -> None:
        if not self._limit.expired():
            self._limit.reschedule(asyncio.get_running_loop().time() + seconds)


async def feed_frames(reading: Reading, feed: Feed) -> None:
    reading.is_events, stretch = True, 0
    frames = anthropic.AsyncStream.raw_events(cast(httpx2.Response, reading))
    async with aclosing(cast(AsyncGenerator[Any, None], frames)):
        async for frame in frames:
            reading.event_bytes = 0
            if (stretch := stretch + 1) == _FRAMES_AT_A_STRETCH:
                stretch = 0
                await asyncio.sleep(0)
            try:
                event = loads(frame.data)
                is_delta = event["type"] == "content_block_delta"
            except (ValueError, KeyError, TypeError):
                is_delta = False
            if not is_delta and (event := _other_event(reading, frame.event, frame.data)) is None:
                continue
            if not reading.complete and feed(event):
                reading.finish()


def _other_event(reading: Reading, name: str | None, data: str) -> Json | None:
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


def feed_whole(reading: Reading, message: Any, feed: Feed) -> None:
    if isinstance(message, dict) and message.get("error"):
        raise reading.error(message)
    if not isinstance(message, dict) or "content" not in message:
        raise ProtocolError("The endpoint's answer is not a message. Check base_url.")
    feed({"type": "message_start", "message": message})
    feed({"type": "message_stop"})
