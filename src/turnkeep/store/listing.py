"""Finding and listing sessions. It needs no agent, so a listing starts quickly."""

from datetime import UTC, datetime
from typing import Any, TypedDict, get_args

from turnkeep.core.errors import ConfigError, SessionNotFound, suggest
from turnkeep.core.history import Status
from turnkeep.store import claims, sessions
from turnkeep.store.database import Database, Sql
from turnkeep.store.search import Search, TextOf, catch_up
from turnkeep.store.sessions import Owner, SessionRow
from turnkeep.util.jsonio import clean_text


class SessionInfo(TypedDict):
    """A stored session. `folder` is where it was begun, and times are in ISO 8601."""

    id: str
    title: str | None
    owner: str | None
    folder: str | None
    created: str
    updated: str
    status: Status


def find(database: Database, session_id: str) -> SessionRow | None:
    if not (isinstance(session_id, str) and session_id.isprintable() and database.exists()):
        return None
    return database.read(lambda sql: sessions.by_id(sql, session_id))


def describe(database: Database, session_id: str, owner: Owner) -> SessionInfo:
    row = require(database, session_id, owner)
    found = database.read(
        lambda sql: sessions.select(sql, "WHERE key = ?", [row.key], _status(sql, database))
    )
    return info(found[0] if found else row)


def require(database: Database, session_id: str, owner: Owner = ...) -> SessionRow:
    row = find(database, session_id)
    if row is None or row.root or owner not in (..., row.owner):
        raise not_found(session_id)
    return row


def recent(
    database: Database,
    text_of: TextOf | None = None,
    *,
    owner: Owner = ...,
    folder: str | None = None,
    query: str | None = None,
    status: Status | None = None,
    limit: int | None = 100,
    after: str | None = None,
) -> list[SessionInfo]:
    most = 2**31 if limit is None else limit
    if not isinstance(most, int) or most < 0:
        raise ConfigError("limit is a whole number, 0 or more, or None for all.")
    if not isinstance(query, str | None):
        raise ConfigError("query is a string.")
    if status not in (None, *get_args(Status)):
        raise ConfigError(
            f"There is no status {status!r}. {suggest(str(status), get_args(Status))}"
        )
    equal = sessions.owned_by(owner) | {"root IS NULL": None}
    if folder is not None:
        equal["folder = ?"] = clean_text(str(folder)).replace("\0", "\ufffd")
    conditions = list(equal)
    parameters = [value for value in equal.values() if value is not None]
    search = Search(database, query) if query and query.strip() else None
    if search:
        conditions += search.conditions
        parameters += search.parameters
    start = require(database, after, owner) if after else None

    def work(sql: Sql) -> list[SessionRow]:
        found: list[SessionRow] = []
        last, size = start, min(most, 2**31)
        shown = _status(sql, database)
        wanted = [*conditions, *([f"{shown} = '{status}'"] if status else [])]
        while True:
            page = _page(sql, wanted, parameters, last, size, shown)
            found += search.narrow(sql, page) if search else page
            if len(page) < size or len(found) >= most:
                return found[:most]
            last, size = page[-1], size * 4

    if not database.exists():
        return []
    if search and text_of:
        catch_up(database, text_of, owner)
    return list(map(info, database.read(work)))


def info(row: SessionRow) -> SessionInfo:
    return {
        "id": row.id,
        "title": row.title,
        "owner": row.owner,
        "folder": row.folder,
        "created": datetime.fromtimestamp(row.created, UTC).isoformat(timespec="seconds"),
        "updated": datetime.fromtimestamp(row.updated, UTC).isoformat(timespec="seconds"),
        "status": row.status,
    }


def not_found(session_id: str) -> SessionNotFound:
    return SessionNotFound(
        f"There is no session {session_id!r}. List the sessions to see their ids."
    )


def _status(sql: Sql, database: Database) -> str:
    """SQL. A writer that dies leaves `running` behind."""
    written = f"SELECT session FROM turnkeep_claims c WHERE {claims.is_alive(sql, database.now)}"
    has_died = f"status = 'running' AND key NOT IN ({written})"
    return f"CASE WHEN {has_died} THEN 'interrupted' ELSE status END"


def _page(
    sql: Sql,
    conditions: list[str],
    parameters: list[Any],
    after: SessionRow | None,
    size: int,
    status: str,
) -> list[SessionRow]:
    if after:
        conditions = [*conditions, "(updated, id) < (?, ?)"]
        parameters = [*parameters, after.updated, after.id]
    clause = f"WHERE {' AND '.join(conditions) or 'TRUE'} ORDER BY updated DESC, id DESC LIMIT ?"
    return sessions.select(sql, clause, [*parameters, size], status)
