"""Reading one response within the limits. Every delta passes through here, so keep it cheap."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any, cast

import httpx2

from anthropic_plugins import failures
from anthropic_plugins.endpoint import Endpoint
from anthropic_plugins.transport.silence import Silence
from turnkeep.core.errors import ProtocolError, ProviderError
from turnkeep.core.jsonio import loads
from turnkeep.core.limits import MAX_EVENT_BYTES, MAX_REPLY_BYTES, MIB

# After message_stop, the wait for the body's end, which frees the connection for reuse.
_DRAIN_SECONDS = 0.05
# Reading what is buffered never waits, so a burst would hold up other tasks, and a cancel too.
_BYTES_AT_A_STRETCH = 8192
# A line that is kept takes this much memory beside its text.
_BYTES_OF_A_LINE = 64
_CR, _LF = b"\r\n"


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
        self._unended = bytearray()
        self._last_byte = 0

    @property
    def request_id(self) -> str | None:
        found = self.response and failures.request_id_in(self.response.headers)
        return failures.safe(found, self.endpoint.secrets, 128) if found else None

    async def pour(self, take: Callable[[bytes], object]) -> None:
        """Hand over each chunk of the body as it arrives."""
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
                    take(chunk)
                if total >= pause_at:
                    pause_at = total + _BYTES_AT_A_STRETCH
                    await asyncio.sleep(0)

    def lines(self, chunk: bytes) -> list[bytes]:
        """Those that the chunk ends, with CR, LF or both."""
        lines = chunk.splitlines()
        if self._last_byte == _CR and chunk[0] == _LF:
            del lines[0]
        self._last_byte = last = chunk[-1]
        rest = b"" if last in (_LF, _CR) else lines.pop()
        if self._unended and lines:
            lines[0], self._unended = bytes(self._unended) + lines[0], bytearray()
        self._unended += rest
        self.event_bytes += _BYTES_OF_A_LINE * len(lines)
        return lines

    async def whole(self) -> bytes:
        pieces: list[bytes] = []
        await self.pour(pieces.append)
        return b"".join(pieces)

    async def json(self) -> Any:
        body = await self.whole()
        try:
            return loads(body)
        except ValueError:
            start = failures.safe(body[:4096].decode(errors="replace"), self.endpoint.secrets, 80)
        raise ProtocolError(f"The endpoint's answer is not JSON. Check base_url. It began: {start}")

    def finish(self) -> None:
        self.complete = True
        self._silence.end_in(_DRAIN_SECONDS)

    def error(self, body: Any) -> ProviderError:
        assert self.response
        return failures.from_response(200, body, self.response.headers, self.endpoint.secrets)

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
