"""One request through an SDK. It always closes its response, and raises only our errors."""

import asyncio
import errno
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import aiohttp
import httpx2

from turnkeep.core.errors import ProtocolError, ProviderError, TurnkeepError
from turnkeep.core.transport import errors
from turnkeep.core.transport.address import Address
from turnkeep.core.transport.connections import proxy_for
from turnkeep.core.transport.pool import pools
from turnkeep.core.transport.reading import Reading, Silence
from turnkeep.util.jsonio import Json

_FAILURES = (httpx2.HTTPError, aiohttp.ClientError, ConnectionError, TimeoutError, UnicodeError)
_CHECK_PROXY = "Check HTTPS_PROXY, HTTP_PROXY, ALL_PROXY and NO_PROXY."


class Sdk(NamedTuple):
    client: Callable[[Any, httpx2.AsyncClient], Any]
    """For an address, an object whose `open(method, path, call)` gives an unread response."""
    error: type[Exception]
    status_error: Any
    """The subclass that has `status_code`, `body` and `response`."""
    explain: Callable[[Exception, Reading], ProviderError | None] = lambda error, reading: None
    """For the errors of other libraries, which the SDK lets through."""


async def exchange(
    sdk: Sdk,
    endpoint: Address,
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
            reading.response = await pool.client(endpoint, sdk.client).open(method, path, call)
            reading.value = await read(reading)
    except sdk.status_error as error:
        failure = endpoint.error(error.status_code, error.body, error.response.headers)
    except (sdk.error, *_FAILURES) as error:
        failure = _translate(error, endpoint, timeout)
    except ProviderError as error:
        # Its frames hold what the endpoint sent, in which the key may be echoed.
        failure, error.__context__ = error.with_traceback(None), None
    except Exception as error:
        if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
            failure = _not_reached(error, endpoint)
        elif isinstance(error, TurnkeepError) or not (failure := sdk.explain(error, reading)):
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


def _translate(error: Exception, endpoint: Address, timeout: float) -> ProviderError:
    if isinstance(error, UnicodeError | httpx2.DecodingError):
        return ProtocolError("The endpoint sent bytes that cannot be decoded.")
    if isinstance(error, TimeoutError):
        words = f"{endpoint.base_url} was silent for {timeout:g} s. Try again, or raise timeout."
        return ProviderError(words, category="timeout", retryable=True)
    return _not_reached(error.__cause__ or error, endpoint)


def _not_reached(error: BaseException, endpoint: Address) -> ProviderError:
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
