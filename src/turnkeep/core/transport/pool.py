"""Connections, which all the agents on one event loop share, and so nothing else may ride on."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable
from typing import Any

import httpx2

from turnkeep.core.secrets import redact
from turnkeep.core.transport.address import Address, note_token
from turnkeep.core.transport.connections import Connections, certificates, proxy_for
from turnkeep.util.forks import reset_after_fork

_MAX_CLIENTS = 1024


class _Pool:
    """The connections of one event loop, and an SDK client on them for each endpoint and key."""

    def __init__(self) -> None:
        self.busy = 0
        self.clients: dict[Address, Any] = {}
        self._http: dict[tuple[object, ...], httpx2.AsyncClient] = {}
        self.lifetime = self._until_the_loop_ends()

    def client(self, endpoint: Address, make: Callable[[Any, httpx2.AsyncClient], Any]) -> Any:
        if endpoint not in self.clients:
            if len(self.clients) == _MAX_CLIENTS:
                del self.clients[next(iter(self.clients))]
            self.clients[endpoint] = make(endpoint, self._connections(endpoint))
        return self.clients[endpoint]

    async def close(self) -> None:
        closing, self._http, self.clients = self._http, {}, {}
        for http in closing.values():
            await http.aclose()

    def _connections(self, endpoint: Address) -> httpx2.AsyncClient:
        # HTTP_PROXY would capture loopback too.
        proxy = None if endpoint.is_local else proxy_for(endpoint.base_url)
        authorities = certificates() if endpoint.base_url.startswith("https:") else None
        kind = proxy, authorities, bool(endpoint.login)
        if kind not in self._http:
            self._http[kind] = _WithoutCookies(
                transport=Connections(proxy, authorities),
                event_hooks={"request": [_note_credentials] if endpoint.login else []},
            )
        return self._http[kind]

    async def _until_the_loop_ends(self) -> AsyncGenerator[None, None]:
        """A loop closes its async generators before it ends, so no `with` is needed."""
        try:
            yield
        finally:
            pools.by_loop.pop(asyncio.get_running_loop(), None)
            await self.close()


class _Pools(logging.Filter):
    """One pool for each event loop, shared by all agents."""

    def __init__(self) -> None:
        super().__init__()
        self.reset()
        reset_after_fork(self)

    def reset(self) -> None:
        self.by_loop: dict[asyncio.AbstractEventLoop, _Pool] = {}

    async def current(self) -> _Pool:
        loop = asyncio.get_running_loop()
        if (pool := self.by_loop.get(loop)) is None:
            pool = self.by_loop[loop] = _Pool()
            await anext(pool.lifetime)
        return pool

    async def close_idle(self) -> None:
        if (pool := self.by_loop.get(asyncio.get_running_loop())) and not pool.busy:
            await pool.close()

    def filter(self, record: logging.LogRecord) -> bool:
        """The SDK's debug log quotes response headers, in which a server may echo the key."""
        endpoints = [each for pool in list(self.by_loop.values()) for each in list(pool.clients)]
        secrets = [secret for each in endpoints for secret in each.secrets]
        record.msg, record.args = redact(record.getMessage(), secrets), ()
        if record.exc_info:
            record.msg += f" ({type(record.exc_info[1]).__name__})"
            record.exc_info = None
        return True


pools = _Pools()


def redact_logs(*loggers: str) -> None:
    for name in ("httpx2", *loggers):
        logging.getLogger(name).addFilter(pools)


class _NoCookies(httpx2.Cookies):
    def extract_cookies(self, response: httpx2.Response) -> None:
        pass


class _WithoutCookies(httpx2.AsyncClient):
    """A cookie set for one tenant would go out with another's key."""

    cookies: Any = _NoCookies()


async def _note_credentials(request: httpx2.Request) -> None:
    """Only here can one see the token that a cloud's library found or made."""
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    if scheme == "Bearer":
        note_token(token)
    note_token(request.headers.get("x-amz-security-token"))
