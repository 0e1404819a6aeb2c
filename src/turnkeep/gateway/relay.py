"""One request taken to its model: fitted to it, mended after a refusal, or sent to a fallback."""

from turnkeep.core.overflow import was_cut
from turnkeep.gateway import dialects, estimates
from turnkeep.gateway.discovery import Discovery, Found
from turnkeep.gateway.errors import ApiError, too_long
from turnkeep.gateway.exchange import Exchange
from turnkeep.gateway.output import Events, Whole, empty_message
from turnkeep.gateway.reply import Reply
from turnkeep.gateway.request import Request
from turnkeep.gateway.settings import Route, Upstream
from turnkeep.gateway.upstream import Upstreams
from turnkeep.util.jsonio import Json, dumps, loads

# No server's default is smaller, so a request below it need not wait to learn the window.
_SMALLEST_WINDOW = 2048
# The prompt's size is an estimate. One that is too high must not leave the reply without room.
_MIN_ROOM_SHARE = 8


class Relay:
    def __init__(
        self, request: Request, exchange: Exchange, upstreams: Upstreams, discovery: Discovery
    ) -> None:
        self._request = request
        self._exchange = exchange
        self._upstreams = upstreams
        self._discovery = discovery
        self._size = estimates.measure(request.chat)
        self._message = empty_message(f"msg_{exchange.id}", request.model, self._size.likely_tokens)
        self._events: Events | None = None

    async def run(self, routes: list[Route]) -> None:
        exchange = self._exchange
        if self._request.is_streamed:  # For the count in message_start.
            exchange.tell("token-count", "estimate")
        for route, fallback in zip(routes, [*routes[1:], None], strict=True):
            try:
                await self._ask(route)
                break
            except ApiError as error:
                has_output = self._events is not None and self._events.has_content
                if fallback is None or has_output or not error.is_outage:
                    raise
                exchange.facts |= {"fallback": fallback.name, "cause": error.cause}
        if self._events:
            return await exchange.flush(more=False)
        if self._message["usage"].get("estimated"):
            exchange.tell("token-count", "estimate")
        return await exchange.respond(200, self._message)

    async def _ask(self, route: Route) -> None:
        request, model = self._request, route.model or route.name or self._request.model
        is_large = self._size.max_tokens + request.max_tokens >= _SMALLEST_WINDOW
        found = Found.configured(route)
        if is_large or request.effort:
            found = await self._discovery.find(route, model)
        chat, changes = self._fit(route, model, found)
        fits = self._size.max_tokens < (found.window or _SMALLEST_WINDOW)
        if found.dialect == "ollama" and not fits:
            fits = await _check_fit(_merged(chat, route), route.upstream, self._upstreams)

        recovery = dialects.Recovery(chat, request.policy.tolerate)
        while True:
            self._exchange.tell("dropped", *request.policy.dropped | changes)
            try:
                reply = await self._send(route, chat)
                break
            except ApiError as error:
                has_output = self._events and self._events.has_content
                if has_output or not (names := recovery.after(error)):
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
        if request.policy.tolerate:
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


async def _check_fit(chat: Json, upstream: Upstream, upstreams: Upstreams) -> bool:
    """True if it fits, and False if Ollama did not say. Raises ApiError if it does not fit.

    Its chat-completions route drops old messages to make room, and no count in the reply proves
    it. Its own route can be told to refuse instead. The prompt that it reads there stays in its
    cache, so the real request does not pay for it again.
    """
    try:
        async with upstreams.ask(upstream, "/api/chat", dumps(_for_ollama(chat))) as answer:
            return b'"prompt_eval_count"' in await answer.body()
    except ApiError as error:
        if error.is_overflow:
            raise
        return False


def _for_ollama(chat: Json) -> Json:
    """The same prompt as Ollama makes of a chat-completions request."""
    messages: list[Json] = []
    names: dict[str, str] = {}
    for message in chat["messages"]:
        if isinstance(parts := message["content"], list):
            messages += [{"role": message["role"], **_ollama_part(part)} for part in parts]
            continue
        native = message | {"thinking": message.get("reasoning", "")}
        if calls := message.get("tool_calls"):
            names |= {call["id"]: call["function"]["name"] for call in calls}
            native["tool_calls"] = [_ollama_call(call) for call in calls]
        messages.append(native | {"tool_name": names.get(message.get("tool_call_id", ""), "")})
    effort = chat.get("reasoning_effort")
    return {
        "model": chat["model"],
        "messages": messages,
        "tools": chat.get("tools"),
        "think": False if effort == "none" else effort,
        "truncate": False,
        "stream": False,
        "options": {"num_predict": 1},
    }


def _ollama_part(part: Json) -> Json:
    if part["type"] == "image_url":
        return {"images": [part["image_url"]["url"].partition(",")[2]]}
    return {"content": part.get("text", "")}


def _ollama_call(call: Json) -> Json:
    function = call["function"]
    return {"id": call["id"], "function": function | {"arguments": loads(function["arguments"])}}
