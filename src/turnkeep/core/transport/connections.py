"""What carries the SDK's requests: aiohttp, with sockets, proxies and certificates set our way.

The SDK's own aiohttp client has no public way to be given a session.
"""

import os
import socket
import ssl
import weakref
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import lru_cache
from ipaddress import ip_address, ip_network
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
import httpx2

from turnkeep.core.errors import ProviderError

_CHUNK_BYTES = 16 * 1024
_MAX_ERROR_BYTES = 64 * 1024
_IDLE_SECONDS = 5.0
_TIMEOUT = aiohttp.ClientTimeout(sock_connect=10.0)
_AUTHORITY_VARIABLES = ("SSL_CERT_FILE", "SSL_CERT_DIR")
# A forked child lets go of these. While it held one, a cancel would not hang up.
_made: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


class Connections(httpx2.AsyncBaseTransport):
    def __init__(self, proxy: str | None, authorities: ssl.SSLContext | None) -> None:
        self._proxy = proxy
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                limit=0,
                keepalive_timeout=_IDLE_SECONDS,
                ssl=authorities or True,
                socket_factory=_new_socket,
            ),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            timeout=_TIMEOUT,
        )

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        response = await self._session.request(
            request.method,
            str(request.url),
            headers=request.headers,
            data=await request.aread() or None,
            allow_redirects=False,
            proxy=self._proxy,
        )
        return httpx2.Response(
            response.status, headers=response.raw_headers, stream=_Body(response), request=request
        )

    async def aclose(self) -> None:
        await self._session.close()


class _Body(httpx2.AsyncByteStream):
    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self._response = response

    def __aiter__(self) -> AsyncIterator[bytes]:
        chunks = self._response.content.iter_chunked(_CHUNK_BYTES)
        return chunks if self._response.status < 300 else _capped(chunks)

    async def aclose(self) -> None:
        self._response.release()
        await self._response.wait_for_close()


async def _capped(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """The SDK reads an error's body whole, however long it goes on."""
    room = _MAX_ERROR_BYTES
    async for chunk in chunks:
        yield chunk
        if (room := room - len(chunk)) < 0:
            return


def proxy_for(url: str) -> str | None:
    """The proxy that the environment names for this URL."""
    parts, proxies = urlsplit(url), getproxies()
    kind = parts.scheme if proxies.get(parts.scheme) else "all"
    if not (proxy := proxies.get(kind)) or proxy_bypass(parts.netloc):
        return None
    for network in proxies.get("no", "").split(","):  # `proxy_bypass` knows only names.
        with suppress(ValueError):
            if ip_address(parts.hostname or "") in ip_network(network.strip(), strict=False):
                return None
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    if not proxy.lower().startswith(("http://", "https://")):
        raise ProviderError(  # The rest of its URL may hold a password.
            f"{kind.upper()}_PROXY names a {proxy.partition('://')[0][:16]} proxy, and turnkeep "
            f"speaks only to HTTP proxies. Set {parts.scheme.upper()}_PROXY to one, or add "
            f"{parts.hostname} to NO_PROXY.",
            category="connection",
        )
    return proxy


def certificates() -> ssl.SSLContext:
    named = [(name, path) for name in _AUTHORITY_VARIABLES if (path := os.environ.get(name))]
    return _certificates(*named[0]) if named else _certificates(None, None)


@lru_cache(maxsize=4)
def _certificates(variable: str | None, path: str | None) -> ssl.SSLContext:
    try:
        if path:
            Path(path).stat()  # OpenSSL takes a missing folder in silence.
        return httpx2.create_ssl_context()
    except (FileNotFoundError, IsADirectoryError, PermissionError, ssl.SSLError) as error:
        cause = "It holds no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
        raise ProviderError(
            f"{variable} names {path}, which cannot be used. {cause}. Correct it, or unset it.",
            category="connection",
        ) from None


def _new_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    _made.add(made := socket.socket(*address[:3]))
    return made


def _let_go() -> None:
    """The numbers stay taken, since the objects that own them live on in the child."""
    with Path(os.devnull).open("rb") as nothing:
        for number in {each.fileno() for each in _made} - {-1}:
            os.dup2(nothing.fileno(), number, inheritable=False)
    _made.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_let_go)
