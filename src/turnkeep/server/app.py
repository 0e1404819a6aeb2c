"""The ASGI app: who may ask, what every route shares, and the life of its worker."""

import asyncio
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from contextlib import ExitStack, asynccontextmanager
from contextvars import Context
from dataclasses import dataclass
from typing import Any

import prometheus_client
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route as Path
from starlette.types import Receive, Scope, Send

from turnkeep import Agent, ConfigError, TurnInfo
from turnkeep.server.client import Client, json_response
from turnkeep.server.errors import Refusal, log, status_of, told
from turnkeep.server.metrics import Metrics
from turnkeep.server.routes import ROUTES, Route, openapi
from turnkeep.server.streams import Streams
from turnkeep.util import threads
from turnkeep.util.limits import MIB

Authenticate = Callable[[Request], Awaitable[str | None] | str | None]

_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://[^/*\sA-Z]+")
_RESTART_SECONDS = 1


def create_app(
    agent: Agent,
    *,
    authenticate: Authenticate,
    prepare: Callable[[TurnInfo], Any] | None = None,
    work: bool = True,
    concurrency: int = 2048,
    per_owner: int | None = None,
    grace: float = 25,
    origins: Collection[str] = (),
    client_may_set: Collection[str] = (),
    max_body_bytes: int = 32 * MIB,
    max_streams: int = 4096,
) -> "App":
    """`authenticate(request)`, sync or async, gives the owner, or None for a 401."""
    if not callable(authenticate):
        raise ConfigError("authenticate is a function from a request to its owner, or to None.")
    if not agent.name:
        raise ConfigError("Workers know an agent by its name. Give it one: Agent(name=...).")
    if isinstance(origins, str) or not all(map(_ORIGIN.fullmatch, origins)):
        raise ConfigError('origins is a list such as ["https://example.com"], with no path or *.')
    if unknown := {*client_may_set} - {"tools", "urls", "instructions", *agent.settings}:
        raise ConfigError(
            "client_may_set is a list of settings, tools, urls and instructions. "
            f"{min(unknown)!r} is none of those."
        )
    counts = concurrency, 1 if per_owner is None else per_owner, max_body_bytes, max_streams
    if not all(type(count) is int and count > 0 for count in counts):
        raise ConfigError("concurrency, per_owner and the limits are whole numbers, 1 or more.")
    working = {"concurrency": concurrency, "per_owner": per_owner, "prepare": prepare}
    return App(
        agent,
        Policy(authenticate, [*origins], {*client_may_set}, max_body_bytes, max_streams),
        working | {"grace": grace} if work else None,
    )


@dataclass(frozen=True, slots=True)
class Policy:
    authenticate: Authenticate
    origins: list[str]
    client_may_set: set[str]
    max_body_bytes: int
    max_streams: int


class App(Starlette):
    """Get one from `create_app`."""

    def __init__(self, agent: Agent, policy: Policy, working: dict[str, Any] | None) -> None:
        self._agent, self._policy, self._working = agent, policy, working
        self._metrics = Metrics()
        self._streams = Streams(policy.max_streams, self._metrics)
        self._worker = agent.derive()  # Closing it stops its own worker and nothing else.
        self._work: asyncio.Task[None] | None = None
        self._is_draining = False
        routes = [*ROUTES, Route("GET", "/metrics", self._render_metrics)]
        super().__init__(
            routes=[
                *(Path(r.path, _Endpoint(self._serve, r), methods=[r.method]) for r in routes),
                Path("/health", self._health),
                Path("/openapi.json", self._openapi),
            ],
            exception_handlers={HTTPException: self._on_error},
            lifespan=self.lifespan,
        )
        self.router.redirect_slashes = False
        if policy.origins:
            self.add_middleware(
                CORSMiddleware,
                allow_origins=policy.origins,
                allow_methods=["GET", "POST", "DELETE"],
                allow_headers=["*"],
                allow_credentials=True,
                expose_headers=["retry-after"],
            )

    @asynccontextmanager
    async def lifespan(self, _: object = None) -> AsyncIterator[None]:
        """Give it to the app that mounts this one, since a mount gets no lifespan of its own."""
        await self._agent.sessions.alist(limit=1)  # A bad store fails now.
        self._work, self._is_draining, self._streams.is_closed = None, False, False
        self._start_working()
        try:
            yield
        finally:
            await self.drain()

    async def drain(self) -> None:
        """Hand the running turns over to other workers, and tell the readers to rejoin."""
        self._is_draining = True
        if self._work:
            await asyncio.sleep(0)  # It may not have begun.
            await self._worker.aclose(drain=True)
            await self._work
        await self._streams.close()

    def _start_working(self) -> None:
        async def work(options: dict[str, Any]) -> None:
            while not self._is_draining:
                try:
                    await self._worker.awork(**options)
                    return
                except Exception as error:
                    log.error("The worker failed, and starts again. %s", error)
                    await asyncio.sleep(_RESTART_SECONDS)

        if self._working and (not self._work or self._work.cancelled()):
            # A request may start it, and later turns must not see that request's variables.
            self._work = asyncio.create_task(work(self._working), context=Context())

    async def _serve(self, route: Route, scope: Scope, receive: Receive, send: Send) -> None:
        request, began, policy = Request(scope, receive), time.perf_counter(), self._policy
        self._start_working()
        with ExitStack() as stack:
            try:
                owner = await self._owner(request)
                client = Client(
                    request, owner, self._agent, policy.client_may_set, policy.max_body_bytes
                )
                more = []
                if route.streams:
                    more.append(self._streams.open(owner))
                    stack.callback(self._streams.release, owner, more[0])
                # No name holds the body, which may be large, while the stream lasts.
                response = await route.handler(
                    client, *([await client.body(route.body)] if route.body else []), *more
                )
            except ClientDisconnect:
                return
            except Exception as error:
                response = await self._on_error(request, error)
            name = f"{route.method} {route.path}"
            self._metrics.requests.labels(name, response.status_code).inc()
            self._metrics.seconds.labels(name).observe(time.perf_counter() - began)
            await response(scope, receive, send)

    async def _owner(self, request: Request) -> str:
        """A browser sends cookies with a form that another site posts, so CORS is not enough."""
        origin, site = request.headers.get("origin"), request.headers.get("sec-fetch-site")
        is_own = origin is None or origin.partition("://")[2] == request.headers.get("host")
        if not (is_own or site == "same-origin" or origin in self._policy.origins):
            raise Refusal("This origin is not among the server's origins.", 403, "forbidden")
        owner = await threads.call(self._policy.authenticate, request)
        if owner is None:
            raise Refusal("The credentials are missing or wrong.", 401, "unauthenticated")
        if not (isinstance(owner, str) and owner):
            raise ConfigError("authenticate returns a string that is not empty, or None.")
        return owner

    async def _on_error(self, request: Request, error: Exception) -> Response:
        headers = {}
        if isinstance(error, HTTPException):  # From the router, or from `authenticate`.
            headers = dict(error.headers or {})
            error = Refusal(f"{str(error.detail).rstrip('.')}.", error.status_code, "http")
        shown, status = told(error), status_of(error)
        self._metrics.errors.labels(shown["category"]).inc()
        response = json_response({"error": shown | {"status": status}}, status)
        response.headers.update(({"retry-after": "1"} if shown["retryable"] else {}) | headers)
        return response

    async def _health(self, request: Request) -> Response:
        self._start_working()
        try:
            if self._is_draining:
                raise Refusal("This server is shutting down.", 503, "rejoin")
            await self._agent.sessions.alist(limit=1)
        except Exception as error:
            return await self._on_error(request, error)
        return json_response({"status": "ok"})

    async def _openapi(self, _: Request) -> Response:
        return json_response(openapi(self._agent.name or ""))

    async def _render_metrics(self, _: Client) -> Response:
        text = prometheus_client.generate_latest(self._metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)


@dataclass(slots=True)
class _Endpoint:
    """Starlette hands an object the bare ASGI call, and so a stream's place is freed on any end."""

    serve: Callable[[Route, Scope, Receive, Send], Awaitable[None]]
    route: Route

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.serve(self.route, scope, receive, send)
