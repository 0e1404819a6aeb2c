"""Listing an endpoint's models."""

from anthropic_plugins.endpoints.endpoint import Endpoint
from anthropic_plugins.endpoints.models import describe
from anthropic_plugins.request.options import ON_DEMAND_COMPACTION
from turnkeep.core.errors import ProtocolError, ProviderError
from turnkeep.core.plugins import Model
from turnkeep.core.secrets import redact
from turnkeep.util.jsonio import Json, clean, dumps, loads

_MAX_PAGES = 20


async def fetch_models(endpoint: Endpoint, timeout: float) -> list[Model]:
    if endpoint.serves_claude:
        try:
            # Only under its beta does the list say which models compact on demand.
            return await _read_pages(endpoint, timeout, {"anthropic-beta": ON_DEMAND_COMPACTION})
        except ProviderError as error:
            if error.category != "invalid_request":
                raise
    return await _read_pages(endpoint, timeout, {})


async def _read_pages(endpoint: Endpoint, timeout: float, headers: dict[str, str]) -> list[Model]:
    from anthropic_plugins.transport import calls

    found: dict[str, Model] = {}
    params: Json = {"limit": 1000}
    for _ in range(_MAX_PAGES):
        page = await calls.request_json(
            endpoint, "/v1/models", timeout, params=params, headers=headers
        )
        page = loads(redact(dumps(clean(page)).decode(), endpoint.secrets))
        if not isinstance(page, dict) or not isinstance(page.get("data", 0), list | None):
            raise ProtocolError("Its answer is not a list of models.")
        known = len(found)
        for entry in page["data"] or ():
            if isinstance(entry, dict) and isinstance(entry.get("id"), str):
                found[entry["id"]] = describe(entry)
        # Some servers ignore the cursor, and would give the same page for ever.
        if page.get("has_more") is not True or not page.get("last_id") or len(found) == known:
            break
        params["after_id"] = str(page["last_id"])
    return list(found.values())
