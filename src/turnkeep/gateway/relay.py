"""One request taken to its model: fitted to it, mended after a refusal, or sent to a fallback."""

from collections.abc import Callable

from turnkeep.core.overflow import was_cut
from turnkeep.gateway import dialects, estimates, ollama
from turnkeep.gateway.discovery import Discovery, Found
from turnkeep.gateway.errors import ApiError, too_long
from turnkeep.gateway.exchange import Exchange
from turnkeep.gateway.output import Events, Whole, empty_message
from turnkeep.gateway.reply import Reply
from turnkeep.gateway.request import Request
from turnkeep.gateway.settings import Route
from turnkeep.gateway.upstream import Upstreams
from turnkeep.util.jsonio import Json, dumps

# No server's default is smaller, so a request below it need not wait to learn the window.
_SMALLEST_WINDOW = 2048
# The prompt's size is an estimate. One that is too high must not leave the reply without room.
_MIN_ROOM_SHARE = 8


class Relay:
    def __init__(
        self,
        request: Request,
        exchange: Exchange,
        upstreams: Upstreams,
        discovery: Discovery,
        name_changes: Callable[[set[str]], None],
    ) -> None:
        self._request = request
        self._exchange = exchange
        self._upstreams = upstreams
        self._discovery = discovery
        self._name_changes = name_changes
        self._size = estimates.measure(request.chat)
        self._message = empty_message(f"msg_{exchange.id}", request.model, self._size.likely_tokens)
        self._events: Events | None = None

    async def run(self, routes: list[Route]) -> Json | None:
        """Returns the message, unless it was streamed."""
        for route, fallback in zip(routes, [*routes[1:], None], strict=True):
            try:
                await self._ask(route)
                break
            except ApiError as error:
                has_output = self._events is not None and self._events.has_content
                if fallback is None or has_output or not error.is_outage:
                    raise
                self._exchange.facts |= {"fallback": fallback.name, "cause": error.cause}
        return None if self._events else self._message

    async def _ask(self, route: Route) -> None:
        request, model = self._request, route.model or route.name or self._request.model
        is_large = self._size.max_tokens + request.max_tokens >= _SMALLEST_WINDOW
        found = Found.configured(route)
        if is_large or request.effort:
            found = await self._discovery.find(route, model)
        chat, changes = self._fit(route, model, found)
        fits = self._size.max_tokens < (found.window or _SMALLEST_WINDOW)
        if found.dialect == "ollama" and not fits:
            fits = await ollama.check_fit(_merged(chat, route), route.upstream, self._upstreams)

        recovery = dialects.Recovery(chat, request.tolerate)
        while True:
            self._name_changes(changes)
            try:
                reply = await self._send(route, chat)
                break
            except ApiError as error:
                if (self._events and self._events.has_content) or not (
                    names := recovery.after(error)
                ):
                    raise
                changes.update(names)

        if not (found.window or fits):
            found = await self._discovery.find(route, model, is_fresh=True)
        if route.context_window or found.dialect in (None, "ollama"):  # The others refuse.
            self._check_whole(reply.prompt_tokens, found, fits)
        self._exchange.facts |= reply.finish(self._size.likely_tokens)

    def _fit(self, route: Route, model: str, found: Found) -> tuple[Json, set[str]]:
        request, upstream = self._request, route.upstream
        limit = min(request.max_tokens, route.max_tokens or request.max_tokens)
        if window := found.window:
            room = window - self._size.likely_tokens
            limit = min(limit, max(room, window // _MIN_ROOM_SHARE, 1))
        chat = {"model": model, upstream.max_tokens_field: limit, **request.chat}
        if upstream.reasoning_field != "reasoning_content":
            chat["messages"] = [
                _with_reasoning(each, upstream.reasoning_field) for each in chat["messages"]
            ]
        changes = {"max_tokens"} if limit < request.max_tokens else set()
        if request.effort:
            chat |= dialects.reasoning_controls(found.dialect, request.effort)
        if request.tolerate:
            changes.update(dialects.prepare(chat, found.dialect))
        return chat, changes

    async def _send(self, route: Route, chat: Json) -> Reply:
        request, exchange = self._request, self._exchange
        async with self._upstreams.ask(
            route.upstream, "/chat/completions", dumps(_merged(chat, route))
        ) as answer:
            if request.is_streamed and not self._events:
                await exchange.start_stream()
                self._events = Events(self._message, exchange.frames)
            reply = Reply(request, self._events or Whole(self._message))
            try:
                await answer.relay(reply.feed, exchange.flush)
            finally:
                exchange.first_token_at = reply.first_token_at
        reply.check_ended()
        return reply

    def _check_whole(self, counted: int, found: Found, fits: bool) -> None:
        if not (counted and found.window):
            return
        is_short = not fits and counted < self._size.likely_tokens >= found.window
        expected = estimates.min_tokens(self._request.chat) if is_short else 0
        if was_cut(counted, expected, found.window):
            raise too_long(f"the upstream cut it to the model's window of {found.window} tokens.")


def _with_reasoning(message: Json, field: str) -> Json:
    if "reasoning_content" not in message:
        return message
    spelled = message | {"reasoning": message["reasoning_content"]}
    if field == "reasoning":
        del spelled["reasoning_content"]
    return spelled


def _merged(chat: Json, route: Route) -> Json:
    """The operator's `extra_body` has the last word. A table adds to the one that is there."""
    merged = dict(chat)
    for name, value in route.extra_body.items():
        are_tables = isinstance(value, dict) and isinstance(chat.get(name), dict)
        merged[name] = chat[name] | value if are_tables else value
    return merged
