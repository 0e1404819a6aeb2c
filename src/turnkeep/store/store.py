"""What can be done to stored sessions. Each method blocks for a transaction, or yields steps."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import Any, NamedTuple

from turnkeep.core.errors import SessionBusy, SessionNotFound, StoreError
from turnkeep.core.history import Entry
from turnkeep.core.totals import Charge
from turnkeep.core.usage import Usage
from turnkeep.store import entries, ledger, listing, search, sessions
from turnkeep.store.claims import Claim, Claims
from turnkeep.store.commits import Commits, Step, Steps
from turnkeep.store.database import Database, Sql
from turnkeep.store.entries import Node
from turnkeep.store.location import database_at
from turnkeep.store.sessions import Owner, SessionRow
from turnkeep.util.jsonio import Json
from turnkeep.util.threads import Workers

log = logging.getLogger("turnkeep")


class Snapshot(NamedTuple):
    """A session as it is now. If it `continues` what was known, `entries` has just the news."""

    row: SessionRow
    continues: bool
    entries: list[Entry]


def open_store(location: str | os.PathLike[str]) -> "Store":
    return Store(database_at(location))


class Store:
    def __init__(self, database: Database) -> None:
        self.database = database
        self.claims = Claims(database)
        self.workers = Workers("turnkeep-store", database.connections)
        self.commits = Commits(database, self.workers)

    def find(self, session_id: str) -> SessionRow | None:
        return listing.find(self.database, session_id)

    def open_steps(self, fresh: SessionRow, *, create: bool = True) -> Steps[SessionRow | None]:
        """The session with the id of `fresh`, which is added if there is none."""
        finding = Step(lambda sql: sessions.by_id(sql, fresh.id), write=False)
        row: SessionRow | None = (yield finding) if self.database.exists() else None
        if row or not create:
            return row
        self.database.check_writable()
        # It holds nothing yet, and its first entry makes it durable.
        is_added = yield Step(lambda sql: _add(sql, fresh, ()), durable=False)
        return fresh if is_added else (yield finding)

    def create(self, row: SessionRow, nodes: Sequence[Node]) -> bool:
        """Add a session with its whole tree of entries. False if the id is taken."""
        return self.database.write(lambda sql: _add(sql, row, nodes))

    def fork(self, origin: SessionRow, row: SessionRow) -> bool:
        def work(sql: Sql) -> bool:
            self.database.lock(sql, [row.tree])  # Or a delete could take the fork's entries.
            _current(sql, origin)
            if row.head and not entries.any_stored(sql, [row.head]):
                raise SessionBusy(f"Session {origin.id!r} changed meanwhile. Fork it again.")
            return _add(sql, row, ())

        return self.database.write(work)

    def read(self, row: SessionRow, known: str | None) -> Snapshot:
        return self.database.read(lambda sql: _snapshot(sql, row, known))

    def whole(self, row: SessionRow) -> tuple[SessionRow, Iterator[Node]]:
        """The session with all its entries, on its branch or off it."""
        return self.database.read(
            lambda sql: (now := _current(sql, row), entries.held_by(sql, now))
        )

    def claim_steps(self, claim: Claim, row: SessionRow, known: str | None) -> Steps[Snapshot]:
        def work(sql: Sql) -> Snapshot:
            self.claims.take(sql, claim)
            return _snapshot(sql, row, known)

        try:
            snapshot: Snapshot = yield Step(work, durable=False)
        except BaseException:
            self.claims.forget(claim)
            raise
        return snapshot

    def write_steps(
        self,
        claim: Claim,
        row: SessionRow,
        added: Sequence[Entry],
        charges: Sequence[Charge],
        changes: Json,
    ) -> Steps[None]:
        """Add entries below the row's head, and change the row, all or nothing."""
        tries = count()

        def work(sql: Sql) -> None:
            is_repeat = next(tries) > 0
            self.claims.verify(sql, claim)
            if is_repeat and added and entries.any_stored(sql, [added[0].id]):
                return
            entries.insert(sql, row, entries.chain(row.head, added))
            _note(sql, row, charges, {**changes, "stale": 1})

        yield Step(work)

    def release_steps(
        self, claim: Claim, row: SessionRow, charges: Sequence[Charge], changes: Json
    ) -> Steps[None]:
        return self.claims.release_steps(claim, lambda sql: _note(sql, row, charges, changes))

    def update(self, row: SessionRow, changes: Json) -> None:
        """Change what needs no claim, such as the title."""

        def work(sql: Sql) -> None:
            sessions.update(sql, row.key, changes)
            _current(sql, row)
            if "title" in changes:
                search.index_title(sql, row, changes["title"])

        self.database.write(work)

    def revise_overrides(self, row: SessionRow, revise: Callable[[Json], Json]) -> Json:
        def work(sql: Sql) -> Json:
            sessions.update(sql, row.key, {"id": row.id})  # Holds the row until the commit.
            revised = revise(_current(sql, row).overrides)
            sessions.update(sql, row.key, {"overrides": revised})
            return revised

        return self.database.write(work)

    def entry(self, entry_id: str) -> Entry:
        return self.database.read(lambda sql: entries.get(sql, [entry_id])[0])

    def has_any(self, entry_ids: Sequence[str]) -> bool:
        database = self.database
        return database.exists() and database.read(lambda sql: entries.any_stored(sql, entry_ids))

    def written_by(self, row: SessionRow) -> list[Entry]:
        return self.database.read(lambda sql: entries.written_by(sql, row))

    def usage(
        self, by: ledger.Grouping, since: float | None, until: float | None, owner: Owner
    ) -> list[tuple[Any, int, int, Usage]]:
        period = {"created >= ?": since, "created < ?": until}
        filters = sessions.owned_by(owner) | {k: v for k, v in period.items() if v is not None}
        if not self.database.exists():
            return []
        return self.database.read(lambda sql: ledger.sums(sql, by, filters))

    def delete(self, rows: Sequence[SessionRow]) -> None:
        """All of them, or none if one is busy."""
        claims = [Claim(key, id) for key, id in sorted({(row.key, row.id) for row in rows})]

        def work(sql: Sql) -> None:
            for claim in claims:
                self.claims.take(sql, claim)
            trees = sorted({row.tree for row in rows})
            self.database.lock(sql, trees)
            for row in rows:
                sql.execute("DELETE FROM turnkeep_claims WHERE session = ?", (row.key,))
                sql.execute("DELETE FROM turnkeep_sessions WHERE key = ?", (row.key,))
                search.forget(sql, row.tree, [row.key])
            for tree in trees:
                remaining = sessions.select(sql, "WHERE tree = ?", [tree])
                search.forget(sql, tree, entries.prune(sql, tree, remaining))

        try:
            self.database.write(work)
        finally:
            for claim in claims:
                self.claims.forget(claim)
        try:
            self.database.scrub()
        except StoreError as error:
            log.warning("Deleted, but traces stay in the file until the next delete. %s", error)


def _add(sql: Sql, row: SessionRow, nodes: Sequence[Node]) -> bool:
    if not sessions.insert(sql, row):
        return sessions.by_key(sql, row.key) is not None  # An earlier try may have been committed.
    entries.insert(sql, row, nodes)
    ledger.record(sql, row.key, row.owner, filter(None, (Charge.of(e) for _, e in nodes)))
    if row.title:
        search.index_title(sql, row, row.title)
    return True


def _note(sql: Sql, row: SessionRow, charges: Sequence[Charge], changes: Json) -> None:
    ledger.record(sql, row.key, row.owner, charges)
    if changes:
        sessions.update(sql, row.key, changes)


def _current(sql: Sql, row: SessionRow) -> SessionRow:
    if current := sessions.by_key(sql, row.key):
        return current
    raise SessionNotFound(f"Session {row.id!r} was deleted.")


def _snapshot(sql: Sql, row: SessionRow, known: str | None) -> Snapshot:
    current = _current(sql, row)
    return Snapshot(current, *entries.branch(sql, current.head, known))
