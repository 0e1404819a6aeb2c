"""`agent.sessions`: the stored sessions as a whole."""

import builtins
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from turnkeep.agent.session import Session
from turnkeep.core.history import Status
from turnkeep.engine.spec import AgentSpec
from turnkeep.store import listing, sessions
from turnkeep.store.journal import Journal
from turnkeep.store.listing import SessionInfo
from turnkeep.store.sessions import Owner, SessionRow, checked_owner
from turnkeep.store.store import Store
from turnkeep.util.threads import in_thread, to_the_end

if TYPE_CHECKING:
    from turnkeep.archive.jsonl import Source

Format = Literal["jsonl", "markdown", "html"]


class Sessions:
    """`agent.sessions`. Given an `owner`, a method sees only that owner's sessions.

    Without one it sees them all, and an explicit None means the sessions that have no owner.
    """

    # Long jobs run in their own threads, so that no turn's write waits for the store's workers.

    def __init__(self, spec: AgentSpec) -> None:
        self._spec = spec

    def list(
        self,
        *,
        owner: Owner = ...,
        folder: str | None = None,
        query: str | None = None,
        status: Status | None = None,
        limit: int | None = 100,
        after: str | None = None,
    ) -> builtins.list[SessionInfo]:
        """The most recently used first. For the next page, give the last one's id as `after`.

        With `query`, those that have all its words. No character in it has a special meaning.
        """
        return listing.recent(
            self._store.database,
            self._spec.layers.converter({}).text,
            owner=owner,
            folder=folder,
            query=query,
            status=status,
            limit=limit,
            after=after,
        )

    async def alist(self, **filters: Any) -> builtins.list[SessionInfo]:
        run = in_thread if filters.get("query") else self._store.workers.run
        return await run(partial(self.list, **filters))

    def get(self, id: str, *, owner: Owner = ...) -> SessionInfo:
        return listing.describe(self._store.database, id, owner)

    async def aget(self, id: str, *, owner: Owner = ...) -> SessionInfo:
        return await self._store.workers.run(partial(self.get, id, owner=owner))

    def delete(self, id: str, *more: str, owner: Owner = ...) -> None:
        """Remove the sessions and their text, but for what a fork still shares. All or none."""
        self._delete([self._find(each, owner) for each in (id, *more)])

    async def adelete(self, id: str, *more: str, owner: Owner = ...) -> None:
        await to_the_end(self._store.workers.run(partial(self.delete, id, *more, owner=owner)))

    def delete_all(self, *, owner: str) -> int:
        """Remove all of one owner's sessions, such as a job's, and return how many there were."""
        clause = "WHERE owner = ? AND root IS NULL", [checked_owner(owner or "")]
        database = self._store.database
        rows = database.read(lambda sql: sessions.select(sql, *clause)) if database.exists() else []
        if rows:
            self._delete(rows)
        return len(rows)

    async def adelete_all(self, *, owner: str) -> int:
        return await to_the_end(in_thread(partial(self.delete_all, owner=owner)))

    def export(self, id: str, format: Format = "jsonl", *, owner: Owner = ...) -> str:
        """`jsonl` is lossless, and can be imported. `markdown` and `html` are for reading."""
        from turnkeep.archive.exporting import export

        return export(self._store, self._spec.layers, self._find(id, owner), format)

    async def aexport(self, id: str, format: Format = "jsonl", *, owner: Owner = ...) -> str:
        return await in_thread(partial(self.export, id, format, owner=owner))

    def import_(
        self, source: "Source", *, id: str | None = None, owner: str | None = None
    ) -> Session:
        """Add an exported session, all or nothing, under its own id unless another is given.

        `source` is the export itself as text or bytes, a binary file, or an `os.PathLike`.
        """
        from turnkeep.archive.importing import import_session

        row = import_session(self._store, self._spec.layers, source, id, owner)
        return Session(self._spec, Journal.of(self._store, row))

    async def aimport_(
        self, source: "Source", *, id: str | None = None, owner: str | None = None
    ) -> Session:
        return await to_the_end(in_thread(partial(self.import_, source, id=id, owner=owner)))

    @property
    def _store(self) -> Store:
        return self._spec.required_store()

    def _delete(self, rows: builtins.list[SessionRow]) -> None:
        self._store.delete(rows)
        for hook in self._spec.hooks.all:
            if on_delete := getattr(hook, "on_delete", None):
                on_delete([row.id for row in rows])

    def _find(self, session_id: str, owner: Owner) -> SessionRow:
        return listing.require(self._store.database, session_id, owner)
