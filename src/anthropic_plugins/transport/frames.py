"""From the body of a reply, streamed or whole, to the events that the reducer takes."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

# The decoder of `raw_events`, without its two async generators: those cost as much again.
from anthropic._streaming import SSEDecoder

from anthropic_plugins.reducer import EVENT_TYPES
from anthropic_plugins.transport.reading import Reading
from turnkeep.core.errors import ProtocolError
from turnkeep.core.jsonio import Json, loads, loads_strictly

Feed = Callable[[Json], bool]
"""Takes the next event, and returns whether the message is complete."""


async def feed_reply(reading: Reading, feed: Feed) -> None:
    assert reading.response
    if "event-stream" not in reading.response.headers.get("content-type", "").lower():
        return _feed_whole(reading, await reading.json(), feed)
    decode = SSEDecoder().decode

    def take(chunk: bytes) -> None:
        for line in reading.lines(chunk):
            frame = decode(line.decode())
            if line:
                continue
            reading.event_bytes = 0
            if frame is None or not ((data := frame.data) or frame.event):
                continue
            try:
                event = loads_strictly(data)
            except (ValueError, RecursionError):
                event = None
            is_delta = type(event) is dict and event.get("type") == "content_block_delta"
            if not is_delta and (event := _other_event(reading, frame.event, data, event)) is None:
                continue
            if not reading.complete and feed(event):
                reading.finish()

    return await reading.pour(take)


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
