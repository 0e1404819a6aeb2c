"""The ASGI application: the key, the routes, the limits, and one log line for each request."""

import asyncio
import hashlib
import json
import logging
import time
import traceback
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

from turnkeep.core.secrets import redact
from turnkeep.gateway import estimates, metrics
from turnkeep.gateway.discovery import Discovery, offered_models, one_model, page_of
from turnkeep.gateway.errors import ApiError, invalid
from turnkeep.gateway.exchange import ClientGone, Exchange, Receive, Send
from turnkeep.gateway.pdfs import Pdfs
from turnkeep.gateway.relay import Relay
from turnkeep.gateway.request import Request, parse, routes, translate
from turnkeep.gateway.settings import Route, Settings
from turnkeep.gateway.upstream import Upstreams
from turnkeep.util.jsonio import Json
from turnkeep.util.limits import MIB

log = logging.getLogger("turnkeep.gateway")

VERSIONS = (b"2026-10-21", b"2023-06-01")
_ONE_MODEL = "/v1/models/"
_METRICS = "/metrics"
_CLIENT_CLOSED = 499
_LAST_WORDS_SECONDS = 1
_RETRY_SOON = {"retry-after": "1"}


class Gateway:
    """It holds only settings until it is started, so it can be sent to a worker process."""

    _upstreams: Upstreams
    _discovery: Discovery
    _pdfs: Pdfs
    _metrics: metrics.Metrics

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._options = settings.options
        self._key_names = {
            hashlib.sha256(key.reveal().encode()).digest(): name
            for name, key in settings.keys.items()
        }
        self._active = 0
        self._routes: dict[str, tuple[str, Callable[[Exchange], Awaitable[None]]]] = {
            "/v1/messages": ("POST", self._messages),
            "/v1/messages/count_tokens": ("POST", self._count_tokens),
            "/v1/models": ("GET", self._models),
            _ONE_MODEL: ("GET", self._model),
            _METRICS: ("GET", self._show_metrics),
        }

    async def __call__(self, scope: Json, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._live(receive, send)
        exchange, began = Exchange(scope, receive, send, self._options.vendor), time.monotonic()
        if exchange.path == "/health" and exchange.method in ("GET", "HEAD"):
            return await exchange.respond(200, {"status": "ok"})
        route = _ONE_MODEL if exchange.path.startswith(_ONE_MODEL) else exchange.path
        try:
            await self._handle(exchange, route)
        except ClientGone:
            exchange.status = _CLIENT_CLOSED
        except (Exception, asyncio.CancelledError) as raised:
            error = _as_api_error(raised)
            exchange.facts |= {"error": error.type, "cause": error.cause or None}
            with suppress(TimeoutError):
                is_stopping = isinstance(raised, asyncio.CancelledError)
                patience = _LAST_WORDS_SECONDS if is_stopping else self._options.timeout
                async with asyncio.timeout(patience):
                    await exchange.fail(error)
        finally:
            self._log(exchange, route, began)

    async def _live(self, receive: Receive, send: Send) -> None:
        await receive()
        self._upstreams = Upstreams(self._options.timeout)
        self._discovery, self._pdfs = Discovery(self._upstreams), Pdfs()
        self._metrics = metrics.Metrics()
        await send({"type": "lifespan.startup.complete"})
        await receive()
        # Requests that outlasted the drain have just been cancelled, and still owe an error.
        with suppress(TimeoutError):
            async with asyncio.timeout(_LAST_WORDS_SECONDS):
                while self._active:
                    await asyncio.sleep(0.01)
        await self._upstreams.close()
        await send({"type": "lifespan.shutdown.complete"})

    async def _handle(self, exchange: Exchange, route: str) -> None:
        self._check_key(exchange)
        if route not in self._routes:
            raise ApiError(404, "There is no such route. The base URL takes no /v1 of its own.")
        method, handler = self._routes[route]
        if exchange.method != method:
            raise ApiError(405, f"This route takes {method}.", {"allow": method})
        version = exchange.request_headers.get(b"anthropic-version")
        if version not in VERSIONS and (version is not None or method == "POST"):
            choices = b" or ".join(VERSIONS).decode()
            raise invalid("anthropic-version", f"this header is required, and must be {choices}.")
        if self._active >= self._options.max_requests and route != _METRICS:
            message = f"The gateway is at its limit of {self._active} requests. Try again shortly."
            raise ApiError(529, message, _RETRY_SOON, "max_requests reached")
        self._active += 1
        try:
            await handler(exchange)
        finally:
            self._active -= 1

    def _check_key(self, exchange: Exchange) -> None:
        scheme, _, token = exchange.request_headers.get(b"authorization", b"").partition(b" ")
        bearer = token if scheme.lower() == b"bearer" else b""
        for offered in (bearer, exchange.request_headers.get(b"x-api-key", b"")):
            # Digests are compared, so that the time tells nothing of a key.
            name = self._key_names.get(hashlib.sha256(offered.strip()).digest())
            if name is not None:
                exchange.facts["key"] = name
                return
        message = "Send the gateway's key as `Authorization: Bearer KEY` or `x-api-key: KEY`."
        raise ApiError(
            401, f"The key is missing or wrong. {message}", {"www-authenticate": "Bearer"}
        )

    async def _read(
        self, exchange: Exchange, *, to_count: bool = False
    ) -> tuple[Request, list[Route]]:
        parsed = parse(await exchange.body(self._options.max_body_mib * MIB))
        found = routes(parsed.get("model"), self._settings)
        exchange.facts["model"] = redact(parsed["model"], self._settings.keys.values())
        tolerate, takes_files = self._options.tolerate, all(each.takes_pdfs for each in found)
        if tolerate and not takes_files:
            await self._pdfs.replace_with_text(parsed)
        request = translate(parsed, tolerate=tolerate, takes_files=takes_files, to_count=to_count)
        if b"anthropic-beta" in exchange.request_headers:
            request.policy.dropped.add("anthropic-beta")
        exchange.tell("dropped", *request.policy.dropped)
        return request, found

    async def _messages(self, exchange: Exchange) -> None:
        request, found = await self._read(exchange)
        exchange.tell("thinking-signature", "unavailable")
        relay = Relay(request, exchange, self._upstreams, self._discovery)
        await exchange.while_connected(relay.run(found), self._options.timeout)

    async def _count_tokens(self, exchange: Exchange) -> None:
        request, _ = await self._read(exchange, to_count=True)
        exchange.tell("token-count", "estimate")
        tokens = estimates.measure(request.chat).likely_tokens
        await exchange.respond(200, {"input_tokens": tokens, "estimated": True})

    async def _models(self, exchange: Exchange) -> None:
        found = await offered_models(self._settings, self._discovery)
        await exchange.respond(200, page_of(found, exchange.query))

    async def _model(self, exchange: Exchange) -> None:
        name = exchange.path.removeprefix(_ONE_MODEL)
        await exchange.respond(200, await one_model(name, self._settings, self._discovery))

    async def _show_metrics(self, exchange: Exchange) -> None:
        await exchange.respond_with(200, self._metrics.render(), metrics.CONTENT_TYPE)

    def _log(self, exchange: Exchange, route: str, began: float) -> None:
        line = {
            "time": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
            "id": exchange.headers["request-id"],
            "method": exchange.method,
            "route": route if route in self._routes else None,  # Any other may hold a key.
            "status": exchange.status,
            "ms": round((time.monotonic() - began) * 1000),
            **exchange.facts,
        }
        line = {name: value for name, value in line.items() if value is not None}
        log.info(json.dumps(line))
        if route != _METRICS or "error" in line:
            self._metrics.count(line, exchange.first_token_at and exchange.first_token_at - began)


def _as_api_error(raised: BaseException) -> ApiError:
    if isinstance(raised, ApiError):
        return raised
    if isinstance(raised, asyncio.CancelledError):
        return ApiError(529, "The gateway is shutting down. Try again.", _RETRY_SOON, "shutdown")
    # The place is logged and the exception's own words are not, since they may quote the prompt.
    place = traceback.extract_tb(raised.__traceback__)[-1]
    cause = f"{type(raised).__name__} at {Path(place.filename).name}:{place.lineno}"
    return ApiError(500, "The gateway failed. Its log has the cause under this id.", cause=cause)
