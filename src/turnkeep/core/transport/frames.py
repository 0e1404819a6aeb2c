"""From the body of a stream to its server-sent events, as mappings."""

import codecs
from collections.abc import AsyncGenerator, Callable, Container
from contextlib import aclosing, suppress
from typing import Any, cast

import httpx2

from turnkeep.core.errors import ProtocolError
from turnkeep.core.transport.reading import Reading
from turnkeep.util.jsonio import Json, loads, loads_strictly

Feed = Callable[[Json], bool]
"""Takes the next event, and returns whether the message is complete."""

# A line that is kept takes this much memory beside its text.
_BYTES_OF_A_LINE = 64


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


async def feed_events(reading: Reading, feed: Feed, delta: str, needed: Container[str]) -> None:
    """`delta` is the commonest type of event. A malformed one of those `needed` is an error."""
    assert reading.response
    body = _Text(reading, reading.response.request)
    frames = cast(AsyncGenerator[Any, None], aiter(httpx2.EventSource(body, None)))
    async with aclosing(body.pieces), aclosing(frames):
        async for frame in frames:
            reading.event_bytes = 0
            try:
                event = loads_strictly(frame.data)
            except (ValueError, RecursionError):
                event = None
            if type(event) is not dict or event.get("type") != delta:
                name = None if frame.event == "message" else frame.event
                if (event := _other_event(reading, name, frame.data, event, needed)) is None:
                    continue
            if not reading.complete and feed(event):
                reading.finish()


def _other_event(
    reading: Reading, name: str | None, data: str, event: Any, needed: Container[str]
) -> Json | None:
    """All but a sound delta. None for what is no concern of a message, such as `[DONE]`."""
    if reading.complete or data.strip() == "[DONE]":
        return None
    if event is None:  # It may hold half a surrogate pair, which `loads` takes.
        with suppress(ValueError):
            event = loads(data)
    if not isinstance(event, dict):
        if name == "error":
            raise reading.error(data)
        if name in needed or (name is None and data.lstrip().startswith("{")):
            raise ProtocolError(f"The endpoint sent a malformed {name or 'unnamed'} event.")
        return None
    kind = event.setdefault("type", name)
    if "error" in (kind, name) or (kind is None and "error" in event):
        raise reading.error(event)
    return event
