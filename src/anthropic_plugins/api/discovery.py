"""Listing an endpoint's models, and remembering the list for each endpoint and credential."""

import asyncio
import logging
import time
import weakref
from pathlib import Path
from typing import Any

import msgspec

from anthropic_plugins.api import disk_cache
from anthropic_plugins.endpoints.endpoint import Endpoint
from anthropic_plugins.endpoints.models import describe
from anthropic_plugins.request.options import ON_DEMAND_COMPACTION
from anthropic_plugins.transport import sdk_loader
from turnkeep.core.errors import ProtocolError, ProviderError, TurnkeepError
from turnkeep.core.plugins import Model
from turnkeep.core.secrets import redact
from turnkeep.util.jsonio import Json, clean, dumps, loads

log = logging.getLogger("turnkeep")

_MAX_PAGES = 20
_MAX_REMEMBERED = 1024
PATIENT_SECONDS = 10.0
_BEFORE_A_PROMPT_SECONDS = 1.0
_SHORT_AGE = 60.0
_FAILURE_AGE = 300.0
_FILE_AGE = 7 * 86400.0


class _Listing(msgspec.Struct):
    time: float
    failed: bool
    models: list[Model]
    error: Json | None = None


class Discovery:
    def __init__(self) -> None:
        self._known: dict[Endpoint, _Listing] = {}
        self._locks: weakref.WeakValueDictionary[Any, asyncio.Lock] = weakref.WeakValueDictionary()

    async def for_display(self, endpoint: Endpoint) -> list[Model]:
        """For someone who asked to see them: recent, and worth a wait."""
        async with self._one_at_a_time(endpoint):
            listing = self._recall(endpoint)
            if not listing or listing.failed or _age(listing) > _SHORT_AGE:
                listing = await self._refresh(endpoint, PATIENT_SECONDS, logging.WARNING)
        return [] if listing.failed else listing.models

    async def before_a_prompt(
        self, endpoint: Endpoint, max_age: float, wanted: str | None
    ) -> list[Model]:
        """From the cache if at all possible. After a failure, the last good list serves."""

        def usable() -> _Listing | None:
            if not (listing := self._recall(endpoint)):
                return None
            is_listed = any(model["id"].startswith(wanted or "") for model in listing.models)
            limit = max_age if is_listed and not listing.failed else min(max_age, _FAILURE_AGE)
            return listing if 0 <= _age(listing) < limit and (wanted or listing.models) else None

        if not (listing := usable()):
            async with self._one_at_a_time(endpoint):
                patience = _BEFORE_A_PROMPT_SECONDS if wanted else PATIENT_SECONDS
                # Some endpoints never list their models, and one warning of that is enough.
                is_known = (last := self._recall(endpoint)) and last.failed
                level = logging.INFO if is_known else logging.WARNING
                listing = usable() or await self._refresh(endpoint, patience, level)
        # With no model to ask for, this is the request that failed.
        error = None if wanted or listing.models else listing.error
        if error and error["category"] in ("authentication", "permission", "connection"):
            raise ProviderError(**error)
        return listing.models

    def _one_at_a_time(self, endpoint: Endpoint) -> asyncio.Lock:
        return self._locks.setdefault((endpoint, asyncio.get_running_loop()), asyncio.Lock())

    def _recall(self, endpoint: Endpoint) -> _Listing | None:
        if endpoint not in self._known and (saved := disk_cache.read(_file(endpoint), _Listing)):
            self._keep(endpoint, saved)
        return self._known.get(endpoint)

    def _keep(self, endpoint: Endpoint, listing: _Listing) -> None:
        if len(self._known) >= _MAX_REMEMBERED:
            self._known.clear()
        self._known[endpoint] = listing

    async def _refresh(self, endpoint: Endpoint, patience: float, level: int) -> _Listing:
        await sdk_loader.load()
        try:
            async with asyncio.timeout(patience):
                listing = _Listing(time.time(), False, await _fetch(endpoint, patience))
        except (TurnkeepError, TimeoutError, ValueError) as error:
            cause = str(error) or f"It gave no answer in {patience:g} s."
            log.log(level, "Cannot list the models of %s. %.400s", endpoint.base_url, cause)
            last = self._known.get(endpoint)
            known = error.to_dict() if isinstance(error, ProviderError) else None
            listing = _Listing(time.time(), True, last.models if last else [], known)
        self._keep(endpoint, listing)
        disk_cache.write(_file(endpoint), listing)
        disk_cache.prune(_file(endpoint).parent, _FILE_AGE)
        return listing


async def _fetch(endpoint: Endpoint, timeout: float) -> list[Model]:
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


def _age(listing: _Listing) -> float:
    return time.time() - listing.time


def _file(endpoint: Endpoint) -> Path:
    return disk_cache.place("models", endpoint.identity)
