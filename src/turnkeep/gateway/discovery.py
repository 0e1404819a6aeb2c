"""What an upstream tells of itself (models, windows, kind of server), and the models on offer."""

import asyncio
import time
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import msgspec
from msgspec import Struct

from turnkeep.core.overflow import loaded_window
from turnkeep.gateway.errors import ApiError, invalid, shown, upstream_fault
from turnkeep.gateway.settings import Route, Settings, Upstream
from turnkeep.gateway.upstream import Upstreams
from turnkeep.util import jsonio
from turnkeep.util.jsonio import Json

_ASK_SECONDS = 5
_TRUSTED_SECONDS = 60
_BRIEF_SECONDS = 10
_OLLAMA, _LM_STUDIO = "/api/ps", "/api/v0/models"
_BY_HOST = {
    "openrouter.ai": "openrouter",
    "api.deepseek.com": "deepseek",
    "api.mistral.ai": "mistral",
    "generativelanguage.googleapis.com": "gemini",
}
_BY_OWNER = {
    "vllm": "vllm",
    "sglang": "sglang",
    "llamacpp": "llama.cpp",
    "deepseek": "deepseek",
    "mistralai": "mistral",
}
_DEFAULT_PAGE, _LARGEST_PAGE = 20, 1000
_LAST_SECOND = 253402300799


class _Meta(Struct):
    n_ctx: int | None = None


class Listed(Struct):
    id: str
    created: float | None = None
    owned_by: str | None = None
    max_model_len: int | None = None  # vLLM, SGLang
    context_length: int | None = None  # OpenRouter
    context_window: int | None = None  # Groq
    max_context_length: int | None = None  # Mistral
    loaded_context_length: int | None = None  # LM Studio
    meta: _Meta | None = None  # llama.cpp

    @property
    def window(self) -> int | None:
        told = self.max_model_len or self.context_length or self.context_window
        return told or self.max_context_length or (self.meta or _Meta()).n_ctx


class _Listing(Struct):
    data: list[Listed] | None


@dataclass(frozen=True, slots=True)
class Found:
    dialect: str | None
    window: int | None

    @classmethod
    def configured(cls, route: Route) -> "Found":
        upstream = route.upstream
        dialect = upstream.dialect or _BY_HOST.get(urlsplit(upstream.url).hostname or "")
        return cls(dialect, route.context_window)


class Discovery:
    """Answers are kept for a while, failures too, and requests that come together share one."""

    def __init__(self, upstreams: Upstreams) -> None:
        self._upstreams = upstreams
        self._answers: dict[tuple[str, str], tuple[float, asyncio.Task[Any]]] = {}

    async def listing(self, upstream: Upstream) -> dict[str, Listed]:
        """As it is now. Raises ApiError."""
        answer: dict[str, Listed] | ApiError = await self._get(upstream, "/models", is_fresh=True)
        if isinstance(answer, ApiError):
            raise answer
        return answer

    async def find(self, route: Route, model: str, *, is_fresh: bool = False) -> Found:
        """Never fails. `is_fresh` is for after a request, which may have loaded the model."""
        upstream, known = route.upstream, Found.configured(route)
        listing = await self._get(upstream, "/models")
        if isinstance(listing, ApiError):
            if listing.status == 504:  # More questions would only hold up a fallback.
                return known
            listing = {}
        # llama-server has one model, and answers to any name.
        first = next(iter(listing.values()), Listed(""))
        dialect = known.dialect or _BY_OWNER.get(first.owned_by or "")
        listed = listing.get(model, first if dialect == "llama.cpp" else Listed(model))
        window = known.window or listed.window
        if dialect in (None, "ollama") and not listed.window:
            loaded = await self._get(upstream, _OLLAMA)
            if isinstance(loaded, dict) and "models" in loaded:
                if is_fresh:
                    loaded = await self._get(upstream, _OLLAMA, is_fresh=True)
                return Found("ollama", window or loaded_window(loaded, model))
        if dialect is None and not window:
            loaded = await self._get(upstream, _LM_STUDIO)
            if isinstance(loaded, dict) and model in loaded:
                if is_fresh and not loaded[model].loaded_context_length:
                    await self._get(upstream, _LM_STUDIO, is_fresh=True)
                    return await self.find(route, model)
                window = loaded[model].loaded_context_length
        return Found(dialect, window)

    async def _get(self, upstream: Upstream, path: str, is_fresh: bool = False) -> Any:
        key, now = (upstream.url, path), time.monotonic()
        if is_fresh or key not in self._answers or self._answers[key][0] < now:
            seconds = _BRIEF_SECONDS if path == _OLLAMA else _TRUSTED_SECONDS
            self._answers[key] = now + seconds, asyncio.create_task(self._ask(upstream, path))
        until, asking = self._answers[key]
        answer = await asyncio.shield(asking)
        if isinstance(answer, ApiError) and answer.is_outage:  # It may be back in a moment.
            self._answers[key] = min(until, now + _BRIEF_SECONDS), asking
        return answer

    async def _ask(self, upstream: Upstream, path: str) -> Any:
        try:
            async with asyncio.timeout(_ASK_SECONDS), self._upstreams.ask(upstream, path) as answer:
                body = await answer.body()
            if path == _OLLAMA:
                return jsonio.loads(body)
            listing = msgspec.json.decode(body, type=_Listing, strict=False)
            return {each.id: each for each in listing.data or ()}
        except ApiError as error:
            return error
        except TimeoutError:
            return upstream_fault(f"took over {_ASK_SECONDS} s to list its models", status=504)
        except (ValueError, RecursionError):
            return upstream_fault("sent something that is not a list of models")


async def offered_models(settings: Settings, discovery: Discovery) -> dict[str, Json]:
    """In Anthropic's shape: the aliases, then the default upstream's own."""
    listing = await discovery.listing(settings.default) if settings.default else {}
    return {
        name: await _describe(name, route, discovery, listing.get(name, Listed(name)).created)
        for name in (*(alias for alias in settings.aliases if "*" not in alias), *listing)
        if (route := settings.route(name))
    }


async def one_model(name: str, settings: Settings, discovery: Discovery) -> Json:
    if route := settings.alias(name):
        return await _describe(name, route, discovery)
    found = await offered_models(settings, discovery)
    # Ollama lists `name:latest` for the model that it also serves as `name`.
    if model := found.get(name) or found.get(f"{name}:latest"):
        return model
    raise ApiError(404, f"model: {shown(name)!r} is not served here. GET /v1/models lists them.")


def page_of(models: dict[str, Json], query_string: str) -> Json:
    query, names = dict(parse_qsl(query_string)), list(models)
    limit = query.get("limit", str(_DEFAULT_PAGE))
    if not (limit.isdecimal() and len(limit) < 5 and 1 <= int(limit) <= _LARGEST_PAGE):
        raise invalid("limit", f"expected 1 to {_LARGEST_PAGE}.")
    for cursor in ("after_id", "before_id"):
        if cursor in query and query[cursor] not in models:
            raise invalid(cursor, "expected the id of a listed model.")
    start = names.index(query["after_id"]) + 1 if "after_id" in query else 0
    end = names.index(query["before_id"]) if "before_id" in query else None
    between = names[start:end]
    chosen = between[: int(limit)] if end is None else between[-int(limit) :]
    return {
        "data": [models[name] for name in chosen],
        "has_more": len(chosen) < len(between),
        "first_id": chosen[0] if chosen else None,
        "last_id": chosen[-1] if chosen else None,
    }


async def _describe(
    name: str, route: Route, discovery: Discovery, created: float | None = 0
) -> Json:
    window = route.context_window or (await discovery.find(route, route.model or name)).window
    moment = datetime.fromtimestamp(created if created and 0 < created <= _LAST_SECOND else 0, UTC)
    return {
        "type": "model",
        "id": name,
        "display_name": name,
        "created_at": moment.strftime("%Y-%m-%dT%H:%M:%SZ"),
        "lifecycle": "active",
        "max_input_tokens": window,
        "max_tokens": route.max_tokens,
        "capabilities": None,
    }
