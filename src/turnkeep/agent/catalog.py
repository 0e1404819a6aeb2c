"""`agent.sessions`: the stored sessions as a whole."""

import builtins
from datetime import UTC, datetime
from functools import partial
from typing import Any, TypedDict

from turnkeep.agent.runtime import Runtime
from turnkeep.agent.session import checked_id
from turnkeep.core.errors import ConfigError, SessionNotFound
from turnkeep.core.threads import to_the_end
from turnkeep.store.sessions import SessionRow
from turnkeep.store.store import Store


class SessionInfo(TypedDict):
    id: str
    title: str | None
    owner: str | None
    folder: str | None
    created: str
    updated: str


class Catalog:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def list(
        self,
        *,
        owner: str | None = None,
        folder: str | None = None,
        limit: int = 100,
        after: str | None = None,
    ) -> builtins.list[SessionInfo]:
        """The most recently used first. For the next page, give the last one's id as `after`."""
        if limit < 0:
            raise ConfigError("limit cannot be negative.")
        filters = {k: v for k, v in (("owner", owner), ("folder", folder)) if v is not None}
        rows = self._store.recent(filters, limit, self._find(after) if after else None)
        return [_info(row) for row in rows]

    async def alist(self, **filters: Any) -> builtins.list[SessionInfo]:
        return await self._store.workers.run(partial(self.list, **filters))

    def get(self, id: str) -> SessionInfo:
        return _info(self._find(id))

    async def aget(self, id: str) -> SessionInfo:
        return await self._store.workers.run(self.get, id)

    def delete(self, id: str, *, owner: str | None = None) -> None:
        """Remove the session and its text, but for what a fork still shares."""
        self._store.delete(self._find(id, owner))

    async def adelete(self, id: str, *, owner: str | None = None) -> None:
        await to_the_end(self._store.workers.run(partial(self.delete, id, owner=owner)))

    @property
    def _store(self) -> Store:
        return self._runtime.required_store()

    def _find(self, session_id: str, owner: str | None = None) -> SessionRow:
        row = self._store.find(checked_id(session_id))
        if row is None or owner not in (None, row.owner):
            raise not_found(session_id)
        return row


def not_found(session_id: str) -> SessionNotFound:
    return SessionNotFound(
        f"There is no session {session_id!r}. List the sessions to see their ids."
    )


def _info(row: SessionRow) -> SessionInfo:
    return {
        "id": row.id,
        "title": row.title,
        "owner": row.owner,
        "folder": row.folder,
        "created": datetime.fromtimestamp(row.created, UTC).isoformat(timespec="seconds"),
        "updated": datetime.fromtimestamp(row.updated, UTC).isoformat(timespec="seconds"),
    }
