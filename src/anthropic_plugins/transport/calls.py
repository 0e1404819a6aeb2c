"""The kinds of request."""

from collections.abc import Callable, Mapping
from contextlib import aclosing
from functools import partial
from typing import Any, cast

import anthropic

from anthropic_plugins.endpoints.endpoint import Endpoint
from anthropic_plugins.response.reducer import EVENT_TYPES
from anthropic_plugins.transport.clients import Client
from turnkeep.core.errors import ProtocolError, ProviderError
from turnkeep.core.transport import errors
from turnkeep.core.transport.exchange import Sdk, exchange
from turnkeep.core.transport.frames import Feed, feed_events
from turnkeep.core.transport.pool import redact_logs
from turnkeep.core.transport.reading import Reading
from turnkeep.util.jsonio import Json
from turnkeep.util.limits import MIB

_MAX_BYTES_OF_LINES = 4096 * MIB
_BINARY = {"options": {"headers": {"Accept": "application/binary"}}}


async def post_message(
    endpoint: Endpoint, body: bytes, headers: Mapping[str, str], timeout: float, feed: Feed
) -> str | None:
    """Send ready bytes and feed the reply, streamed or whole. Returns the request id."""
    read = partial(_feed_reply, feed=feed)
    call = {"content": body, "options": {"headers": headers}}
    return (await _exchange(endpoint, timeout, "post", "/v1/messages", call, read)).request_id


async def request_json(
    endpoint: Endpoint,
    path: str,
    timeout: float,
    *,
    params: Json | None = None,
    body: bytes | None = None,
    file: tuple[str, bytes, str] | None = None,
    headers: Mapping[str, str] | None = None,
    method: str = "get",
) -> Any:
    """A request whose answer is JSON. With a body or a file (name, data, type) it is a POST."""
    options: Json = {"params": params or {}, "headers": dict(headers or {})}
    call: Json = {"options": options}
    if file:
        options["headers"]["Content-Type"] = "multipart/form-data"
        method, call["files"] = "post", [("file", file)]
    elif body is not None:
        method, call["content"] = "post", body
    return (await _exchange(endpoint, timeout, method, path, call, Reading.json)).value


async def download(endpoint: Endpoint, path: str, timeout: float) -> bytes:
    async def read(reading: Reading) -> bytes:
        reading.event_bytes = -reading.most_bytes  # A file has no events, so only the total counts.
        return await reading.whole()

    return bytes((await _exchange(endpoint, timeout, "get", path, _BINARY, read)).value)


async def read_lines(
    endpoint: Endpoint, path: str, timeout: float, take: Callable[[bytes], None]
) -> None:
    """Hand over each line of a long answer as it arrives."""

    async def read(reading: Reading) -> None:
        reading.most_bytes, unended = _MAX_BYTES_OF_LINES, bytearray()
        async with aclosing(reading.chunks(bytes)) as chunks:
            async for chunk in chunks:
                *ends, rest = chunk.split(b"\n")
                for end in ends:
                    line, unended, reading.event_bytes = bytes(unended + end), bytearray(), 0
                    if line.strip():
                        take(line)
                unended += rest
        if unended.strip():
            take(bytes(unended))

    await _exchange(endpoint, timeout, "get", path, _BINARY, read)


def _of_a_cloud(error: Exception, reading: Reading) -> ProviderError | None:
    """The SDK lets the errors of AWS's and Google's libraries through as they are."""
    endpoint = cast(Endpoint, reading.endpoint)
    if not endpoint.cloud:
        return None
    if reading.response:
        is_framing = type(error).__module__.startswith("botocore")
        return ProtocolError("The endpoint sent a malformed frame.") if is_framing else None
    cause = errors.safe(error, endpoint.secrets, 300).rstrip(".")
    words = f"The request to {endpoint.cloud} could not be signed: {cause}. Log in, or set api_key."
    return ProviderError(words, category="authentication")


async def _feed_reply(reading: Reading, feed: Feed) -> None:
    if reading.is_stream:
        return await feed_events(reading, feed, "content_block_delta", EVENT_TYPES)
    message = await reading.json()
    if isinstance(message, dict) and message.get("error"):
        raise reading.error(message)
    if not isinstance(message, dict) or "content" not in message:
        raise ProtocolError("The endpoint's answer is not a message. Check base_url.")
    feed({"type": "message_start", "message": message})
    feed({"type": "message_stop"})
    return None


_exchange = partial(
    exchange, Sdk(Client, anthropic.AnthropicError, anthropic.APIStatusError, _of_a_cloud)
)
redact_logs("anthropic._base_client", "anthropic._response", "anthropic.lib.credentials._cache")
