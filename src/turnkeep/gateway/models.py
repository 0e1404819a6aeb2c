"""The models on offer, in Anthropic's shape: the aliases, then the default upstream's own."""

from datetime import UTC, datetime
from urllib.parse import parse_qsl

import msgspec
from msgspec import Struct

from turnkeep.core.jsonio import Json
from turnkeep.gateway.errors import ApiError, invalid, upstream_fault
from turnkeep.gateway.fields import shown
from turnkeep.gateway.settings import Settings
from turnkeep.gateway.upstream import Upstreams

_DEFAULT_PAGE, _LARGEST_PAGE = 20, 1000
_LAST_SECOND = 253402300799


class _Meta(Struct):
    n_ctx: int | None = None


class _Listed(Struct):
    """vLLM, OpenRouter and llama-server each have their own name for the context window."""

    id: str
    created: float | None = None
    max_model_len: int | None = None
    context_length: int | None = None
    meta: _Meta | None = None


class _Listing(Struct):
    data: list[_Listed] | None


async def offered(settings: Settings, upstreams: Upstreams) -> dict[str, Json]:
    found = {
        name: _describe(name, route.context_window)
        for name, route in settings.aliases.items()
        if "*" not in name
    }
    if settings.default:
        async with upstreams.ask(settings.default, "/models") as answer:
            body = await answer.body()
        try:
            listing = msgspec.json.decode(body, type=_Listing, strict=False)
        except (ValueError, RecursionError):
            raise upstream_fault("sent something that is not a list of models") from None
        for each in listing.data or ():
            window = each.max_model_len or each.context_length or (each.meta or _Meta()).n_ctx
            found.setdefault(each.id, _describe(each.id, window, each.created or 0))
    return found


async def one(name: str, settings: Settings, upstreams: Upstreams) -> Json:
    if route := settings.alias(name):
        return _describe(name, route.context_window)
    found = await offered(settings, upstreams)
    # Ollama lists `name:latest` for the model that it also serves as `name`.
    if model := found.get(name) or found.get(f"{name}:latest"):
        return model
    raise ApiError(404, f"model: {shown(name)!r} is not served here. GET /v1/models lists them.")


def page(models: dict[str, Json], query_string: str) -> Json:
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


def _describe(name: str, window: int | None, created: float = 0) -> Json:
    moment = datetime.fromtimestamp(created if 0 <= created <= _LAST_SECOND else 0, UTC)
    return {
        "type": "model",
        "id": name,
        "display_name": name,
        "created_at": moment.strftime("%Y-%m-%dT%H:%M:%SZ"),
        "lifecycle": "active",
        "max_input_tokens": window,
        "max_tokens": None,
        "capabilities": None,
    }
