"""Listing an endpoint's models, and remembering the list for each endpoint and credential."""

import asyncio
import logging
import time
import weakref
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import msgspec

from turnkeep.core import disk_cache
from turnkeep.core.errors import ProviderError, TurnkeepError
from turnkeep.core.plugins import Model
from turnkeep.core.transport.address import Address
from turnkeep.core.transport.loader import Loader
from turnkeep.util.jsonio import Json

log = logging.getLogger("turnkeep")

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
    def __init__(
        self, folder: str, sdk: Loader, fetch: Callable[[Any, float], Awaitable[list[Model]]]
    ) -> None:
        """`fetch` takes an address and a timeout. `folder` is the provider's own, in the cache."""
        self._folder, self._sdk, self._fetch = folder, sdk, fetch
        self._known: dict[Address, _Listing] = {}
        self._locks: weakref.WeakValueDictionary[Any, asyncio.Lock] = weakref.WeakValueDictionary()

    async def for_display(self, endpoint: Address) -> list[Model]:
        """For someone who asked to see them: recent, and worth a wait."""
        async with self._one_at_a_time(endpoint):
            listing = self._recall(endpoint)
            if not listing or listing.failed or _age(listing) > _SHORT_AGE:
                listing = await self._refresh(endpoint, PATIENT_SECONDS, logging.WARNING)
        return [] if listing.failed else listing.models

    async def before_a_prompt(
        self, endpoint: Address, max_age: float, wanted: str | None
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

    def _one_at_a_time(self, endpoint: Address) -> asyncio.Lock:
        return self._locks.setdefault((endpoint, asyncio.get_running_loop()), asyncio.Lock())

    def _recall(self, endpoint: Address) -> _Listing | None:
        if endpoint not in self._known and (
            saved := disk_cache.read(self._file(endpoint), _Listing)
        ):
            self._keep(endpoint, saved)
        return self._known.get(endpoint)

    def _file(self, endpoint: Address) -> Path:
        return disk_cache.place(self._folder, endpoint.identity)

    def _keep(self, endpoint: Address, listing: _Listing) -> None:
        if len(self._known) >= _MAX_REMEMBERED:
            self._known.clear()
        self._known[endpoint] = listing

    async def _refresh(self, endpoint: Address, patience: float, level: int) -> _Listing:
        await self._sdk.load()
        try:
            async with asyncio.timeout(patience):
                listing = _Listing(time.time(), False, await self._fetch(endpoint, patience))
        except (TurnkeepError, TimeoutError, ValueError) as error:
            cause = str(error) or f"It gave no answer in {patience:g} s."
            log.log(level, "Cannot list the models of %s. %.400s", endpoint.base_url, cause)
            last = self._known.get(endpoint)
            known = error.to_dict() if isinstance(error, ProviderError) else None
            listing = _Listing(time.time(), True, last.models if last else [], known)
        self._keep(endpoint, listing)
        disk_cache.write(self._file(endpoint), listing)
        disk_cache.prune(self._file(endpoint).parent, _FILE_AGE)
        return listing


def _age(listing: _Listing) -> float:
    return time.time() - listing.time
