"""The models on offer, in Anthropic's shape: the aliases, then the default upstream's own."""

from datetime import UTC, datetime
from urllib.parse import parse_qsl

from turnkeep.gateway.discovery import Discovery
from turnkeep.gateway.errors import ApiError, invalid, shown
from turnkeep.gateway.settings import Route, Settings
from turnkeep.util.jsonio import Json

_DEFAULT_PAGE, _LARGEST_PAGE = 20, 1000
_LAST_SECOND = 253402300799


async def offered(settings: Settings, discovery: Discovery) -> dict[str, Json]:
    listing = await discovery.listing(settings.default) if settings.default else {}
    return {
        name: await _describe(
            name, route, discovery, listing[name].created if name in listing else 0
        )
        for name in (*(alias for alias in settings.aliases if "*" not in alias), *listing)
        if (route := settings.route(name))
    }


async def one(name: str, settings: Settings, discovery: Discovery) -> Json:
    if route := settings.alias(name):
        return await _describe(name, route, discovery)
    found = await offered(settings, discovery)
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
