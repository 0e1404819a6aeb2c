"""Reading one response within the limits. Every delta passes through here, so keep it cheap."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any, TypeVar, cast

import httpx2

from turnkeep.core.errors import ProtocolError, ProviderError
from turnkeep.core.transport import errors
from turnkeep.core.transport.address import Address
from turnkeep.util.jsonio import loads
from turnkeep.util.limits import MAX_EVENT_BYTES, MAX_REPLY_BYTES, MIB

# After the last event, the wait for the body's end, which frees the connection for reuse.
_DRAIN_SECONDS = 0.05
# Reading what is buffered never waits, so a burst would hold up other tasks, and a cancel too.
_BYTES_AT_A_STRETCH = 8192

T = TypeVar("T")


class Silence:
    """Ends `limit` once `heard` is old enough. Its timer looks only when that could be so.

    Moving a timer at each read would cost a sixth of a delta's CPU.
    """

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
    def __init__(self, endpoint: Address, silence: Silence) -> None:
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

    @property
    def is_stream(self) -> bool:
        assert self.response
        return "event-stream" in self.response.headers.get("content-type", "").lower()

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
        return self.endpoint.error(200, body, self.response.headers)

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
