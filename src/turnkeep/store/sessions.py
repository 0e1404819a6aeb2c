"""The table of sessions: a head, the overrides, and what a listing shows."""

import time
from types import EllipsisType
from typing import Any

import msgspec
from msgspec import Struct, field

from turnkeep.core.errors import SessionNotFound, StoreError
from turnkeep.core.history import Status, new_id
from turnkeep.core.inputs import checked_name
from turnkeep.core.totals import Totals
from turnkeep.store.database import Sql
from turnkeep.util.jsonio import Json, dumps, loads

Owner = str | None | EllipsisType
"""`...` stands for anyone, so that an owner that is None by mistake does not."""

_MAX_OWNER_LENGTH = 256


class SessionRow(Struct, frozen=True, kw_only=True):
    id: str
    key: str = field(default_factory=new_id)
    tree: str = field(default_factory=new_id)
    head: str | None = None
    aside: str | None = None
    overrides: Json = field(default_factory=dict)
    owner: str | None = None
    title: str | None = None
    folder: str | None = None
    created: float = field(default_factory=time.time)
    updated: float = field(default_factory=time.time)
    status: Status = "idle"
    """`running` stays behind if the writer dies."""
    totals: Totals | None = None
    """None until it first differs from what the branch shows."""
    request_id: str | None = None
    root: str | None = None
    """For a sub-agent, the key of the top session. Its id is `PARENT KEY/REPLY ID/POSITION`."""
    summary: str | None = None
    mail: int = 0
    queued: int = 0


_NAMES = SessionRow.__struct_fields__
_COLUMNS = ", ".join(_NAMES)
_read_totals = msgspec.json.Decoder(Totals).decode


def insert(sql: Sql, row: SessionRow) -> bool:
    """False if the id is taken."""
    checked_owner(row.owner)
    statement = (
        f"INSERT INTO turnkeep_sessions ({_COLUMNS}) VALUES ({', '.join('?' * len(_NAMES))})"
    )
    values = [_stored(getattr(row, name)) for name in _NAMES]
    return sql.execute(f"{statement} ON CONFLICT DO NOTHING", values).rowcount > 0


def by_key(sql: Sql, key: str) -> SessionRow | None:
    return next(iter(select(sql, "WHERE key = ?", [key])), None)


def current(sql: Sql, key: str, ending: str = "") -> SessionRow:
    for row in select(sql, f"WHERE key = ?{ending}", [key]):
        return row
    raise SessionNotFound("This session was deleted.")


def descendants(sql: Sql, root: SessionRow) -> list[SessionRow]:
    """Its sub-agents' sessions, each after its parent."""
    return select(sql, "WHERE tree = ? AND root = ? ORDER BY key", [root.tree, root.key])


def by_id(sql: Sql, session_id: str) -> SessionRow | None:
    return next(iter(select(sql, "WHERE id = ?", [session_id])), None)


def update(sql: Sql, key: str, changes: Json) -> None:
    assignments = ", ".join(f"{name} = ?" for name in changes)
    values = [*map(_stored, changes.values()), key]
    sql.execute(f"UPDATE turnkeep_sessions SET {assignments} WHERE key = ?", values)


def select(
    sql: Sql, clause: str, parameters: list[Any], status: str = "status"
) -> list[SessionRow]:
    found = []
    for row in sql.execute(
        f"SELECT {_COLUMNS.replace('status', status)} FROM turnkeep_sessions {clause}", parameters
    ).fetchall():
        values = dict(zip(_NAMES, row, strict=True))
        try:
            values["overrides"] = dict(loads(values["overrides"]))
            values["totals"] = values["totals"] and _read_totals(values["totals"])
        except (TypeError, ValueError):
            raise StoreError(f"Session {values['id']!r} is damaged. Restore a backup.") from None
        found.append(SessionRow(**values))
    return found


def checked_owner(owner: object) -> str | None:
    return None if owner is None else checked_name(owner, "An owner", _MAX_OWNER_LENGTH)


def owned_by(owner: Owner) -> Json:
    """A condition with its parameter. None has no parameter, and means those with no owner."""
    if owner is ...:
        return {}
    return {"owner IS NULL": None} if owner is None else {"owner = ?": checked_owner(owner)}


def _stored(value: Any) -> Any:
    return dumps(value).decode() if isinstance(value, dict | Totals) else value
