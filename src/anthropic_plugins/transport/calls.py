"""The kinds of request. Each closes its response however it ends, and lets only our errors out."""

import asyncio
import errno
from collections.abc import Awaitable, Callable, Mapping
from contextlib import aclosing
from functools import partial
from typing import Any

import aiohttp
import anthropic
import httpx2

from anthropic_plugins import errors
from anthropic_plugins.endpoints.endpoint import Endpoint
from anthropic_plugins.transport.connections import proxy_for
from anthropic_plugins.transport.pool import pools
from anthropic_plugins.transport.reading import Feed, Reading, Silence, feed_reply
from turnkeep.core.errors import ProtocolError, ProviderError, TurnkeepError
from turnkeep.util.jsonio import Json
from turnkeep.util.limits import MIB

_MAX_BYTES_OF_LINES = 4096 * MIB
_FAILURES = (
    *(anthropic.AnthropicError, httpx2.HTTPError, aiohttp.ClientError),
    *(ConnectionError, TimeoutError, UnicodeError),
)
_CHECK_PROXY = "Check HTTPS_PROXY, HTTP_PROXY, ALL_PROXY and NO_PROXY."
_BINARY = {"options": {"headers": {"Accept": "application/binary"}}}


async def post_message(
    endpoint: Endpoint, body: bytes, headers: Mapping[str, str], timeout: float, feed: Feed
) -> str | None:
    """Send ready bytes and feed the reply, streamed or whole. Returns the request id."""
    read = partial(feed_reply, feed=feed)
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


async def _exchange(
    endpoint: Endpoint,
    timeout: float,
    method: str,
    path: str,
    call: Json,
    read: Callable[[Reading], Awaitable[Any]],
) -> Reading:
    pool = await pools.current()
    limit = asyncio.timeout(None)
    reading = Reading(endpoint, silence := Silence(limit, timeout))
    failure = None
    pool.busy += 1
    try:
        async with limit:
            reading.response = await pool.client(endpoint).open(method, path, call)
            reading.value = await read(reading)
    except _FAILURES as error:
        failure = _translate(error, endpoint, timeout)
    except ProviderError as error:
        # Its frames hold what the endpoint sent, in which the key may be echoed.
        failure, error.__context__ = error.with_traceback(None), None
    except Exception as error:
        if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
            failure = _not_reached(error, endpoint)
        elif isinstance(error, TurnkeepError) or not (failure := _of_a_cloud(error, reading)):
            raise
    finally:
        silence.stop()
        pool.busy -= 1
        if reading.response:
            await reading.response.aclose()
    if failure and not reading.complete:
        failure.provider_request_id = failure.provider_request_id or reading.request_id
        raise failure  # Out here, the SDK's error, which holds the key, is not chained to it.
    return reading


def _translate(error: Exception, endpoint: Endpoint, timeout: float) -> ProviderError:
    if isinstance(error, anthropic.APIStatusError):
        return errors.from_response(
            error.status_code, error.body, error.response.headers, endpoint.secrets
        )
    if isinstance(error, UnicodeError | httpx2.DecodingError):
        return ProtocolError("The endpoint sent bytes that cannot be decoded.")
    if isinstance(error, TimeoutError):
        words = f"{endpoint.base_url} was silent for {timeout:g} s. Try again, or raise timeout."
        return ProviderError(words, category="timeout", retryable=True)
    return _not_reached(error.__cause__ or error, endpoint)


def _not_reached(error: BaseException, endpoint: Endpoint) -> ProviderError:
    """The endpoint gets the blame only where this machine is not the cause."""
    url, is_retryable = endpoint.base_url, True
    match error:
        case aiohttp.ClientConnectorCertificateError():
            reason = getattr(error.certificate_error, "verify_message", error.certificate_error)
            words = (
                f"The certificate of {url} is not trusted: {str(reason).rstrip('.')}. If a private "
                "authority signed it, set SSL_CERT_FILE to that authority's PEM file."
            )
            is_retryable = False
        case OSError(errno=errno.EMFILE | errno.ENFILE):
            words = errors.NO_MORE_FILES
        case aiohttp.ClientProxyConnectionError():
            words = f"The proxy at {error.host}:{error.port} cannot be reached. {_CHECK_PROXY}"
        case aiohttp.ClientHttpProxyError():
            words = f"The proxy answered {error.status} when asked for {url}. {_CHECK_PROXY}"
            is_retryable = error.status >= 500
        case aiohttp.InvalidURL() if not endpoint.is_local and proxy_for(url):
            words, is_retryable = f"The proxy's URL is malformed. {_CHECK_PROXY}", False
        case _:
            # A response error's text quotes what the server sent.
            said = "" if isinstance(error, aiohttp.ClientResponseError) else str(error)
            detail = errors.safe(said, endpoint.secrets, 200).rstrip(".")
            advice = f"Check that {url} is up and can be reached."
            words = f"Connection error{detail and ': '}{detail}. {advice}"
    return ProviderError(words, category="connection", retryable=is_retryable)


def _of_a_cloud(error: Exception, reading: Reading) -> ProviderError | None:
    """The SDK lets the errors of AWS's and Google's libraries through as they are."""
    endpoint = reading.endpoint
    if not endpoint.cloud:
        return None
    if reading.response:
        is_framing = type(error).__module__.startswith("botocore")
        return ProtocolError("The endpoint sent a malformed frame.") if is_framing else None
    cause = errors.safe(error, endpoint.secrets, 300).rstrip(".")
    words = f"The request to {endpoint.cloud} could not be signed: {cause}. Log in, or set api_key."
    return ProviderError(words, category="authentication")
