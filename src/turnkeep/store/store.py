"""What can be done to stored sessions. Each method is one blocking transaction."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from turnkeep.core import paths
from turnkeep.core.errors import ConfigError, SessionNotFound
from turnkeep.core.history import Entry
from turnkeep.core.jsonio import Json
from turnkeep.core.threads import Workers
from turnkeep.store import entries, sessions
from turnkeep.store.claims import Claim, Claims
from turnkeep.store.database import Database, Sql
from turnkeep.store.sessions import SessionRow
from turnkeep.store.sqlite import SQLite


class Snapshot(NamedTuple):
    """A session as it is now. If it `continues` what was known, `entries` has just the news."""

    row: SessionRow
    continues: bool
    entries: list[Entry]


def open_store(location: str | os.PathLike[str]) -> "Store":
    if location == "default":
        return Store(SQLite(paths.data_folder() / "sessions.db"))
    if not isinstance(location, str | os.PathLike) or "://" in str(location):
        raise ConfigError('store must be the path of a SQLite file, or "default".')
    if location in ("", ":memory:"):
        raise ConfigError("For history in memory, leave out store and call session() with no id.")
    return Store(SQLite(Path(location).expanduser().absolute()))


class Store:
    def __init__(self, database: Database) -> None:
        self.database = database
        self.claims = Claims(database)
        self.workers = Workers("turnkeep-store", database.connections)

    def find(self, session_id: str) -> SessionRow | None:
        with self.database.transaction(write=False) as sql:
            return next(iter(sessions.select(sql, "WHERE id = ?", [session_id])), None)

    def create(self, row: SessionRow) -> bool:
        """False if the id is taken."""
        with self.database.transaction(write=True) as sql:
            return sessions.insert(sql, row)

    def fork(self, origin: SessionRow, row: SessionRow) -> bool:
        with self.database.transaction(write=True) as sql:
            _lock_tree(sql, origin)
            return sessions.insert(sql, row)

    def read(self, row: SessionRow, known: str | None) -> Snapshot:
        with self.database.transaction(write=False) as sql:
            return _snapshot(sql, row, known)

    def claim(self, claim: Claim, row: SessionRow, known: str | None) -> Snapshot:
        try:
            with self.database.transaction(write=True) as sql:
                self.claims.take(sql, claim)
                return _snapshot(sql, row, known)
        except BaseException:
            self.claims.forget(claim)
            raise

    def write(self, claim: Claim, row: SessionRow, added: Sequence[Entry], changes: Json) -> None:
        """Add entries below the row's head, and change the row, all or nothing."""
        with self.database.transaction(write=True) as sql:
            self.claims.verify(sql, claim)
            entries.insert(sql, row, row.head, added)
            sessions.update(sql, row.key, changes)

    def update(self, row: SessionRow, changes: Json) -> None:
        """Change what needs no claim, such as the title."""
        with self.database.transaction(write=True) as sql:
            sessions.update(sql, row.key, changes)

    def revise_overrides(self, row: SessionRow, revise: Callable[[Json], Json]) -> Json:
        with self.database.transaction(write=True) as sql:
            sessions.update(sql, row.key, {"id": row.id})  # Holds the row until the commit.
            revised = revise(_current(sql, row).overrides)
            sessions.update(sql, row.key, {"overrides": revised})
            return revised

    def entry(self, entry_id: str) -> Entry:
        with self.database.transaction(write=False) as sql:
            return entries.get(sql, entry_id)

    def written_by(self, row: SessionRow) -> list[Entry]:
        with self.database.transaction(write=False) as sql:
            return entries.written_by(sql, row)

    def recent(self, filters: Json, limit: int, after: SessionRow | None) -> list[SessionRow]:
        """Sessions whose columns equal the filters, the one last used first."""
        conditions = [f"{column} = ?" for column in filters]
        parameters: list[Any] = [*filters.values()]
        if after:
            conditions.append("(updated, id) < (?, ?)")
            parameters += after.updated, after.id
        clause = (
            f"WHERE {' AND '.join(conditions) or 'TRUE'} ORDER BY updated DESC, id DESC LIMIT ?"
        )
        with self.database.transaction(write=False) as sql:
            return sessions.select(sql, clause, [*parameters, limit])

    def delete(self, row: SessionRow) -> None:
        claim = Claim(row.key, row.id)
        try:
            with self.database.transaction(write=True) as sql:
                self.claims.take(sql, claim)
                _lock_tree(sql, row)
                sql.execute("DELETE FROM turnkeep_claims WHERE session = ?", (row.key,))
                sql.execute("DELETE FROM turnkeep_sessions WHERE key = ?", (row.key,))
                entries.prune(sql, row.tree)
        finally:
            self.claims.forget(claim)
        self.database.scrub()


def _current(sql: Sql, row: SessionRow) -> SessionRow:
    for current in sessions.select(sql, "WHERE key = ?", [row.key]):
        return current
    raise SessionNotFound(f"Session {row.id!r} was deleted.")


def _snapshot(sql: Sql, row: SessionRow, known: str | None) -> Snapshot:
    current = _current(sql, row)
    return Snapshot(current, *entries.branch(sql, current.head, known))


def _lock_tree(sql: Sql, row: SessionRow) -> None:
    """A fork and a delete in one tree take turns, or the fork could lose its entries."""
    sql.execute("UPDATE turnkeep_sessions SET tree = tree WHERE tree = ?", (row.tree,))
    _current(sql, row)
