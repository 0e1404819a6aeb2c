"""The table of sessions: a head, the overrides, and what a listing shows."""

import time
from dataclasses import dataclass, field, fields
from typing import Any

from turnkeep.core.errors import ConfigError, StoreError
from turnkeep.core.history import new_id
from turnkeep.core.jsonio import Json, dumps, loads
from turnkeep.store.database import Sql


@dataclass(frozen=True, slots=True, kw_only=True)
class SessionRow:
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


_NAMES = [column.name for column in fields(SessionRow)]
_COLUMNS = ", ".join(_NAMES)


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


def by_id(sql: Sql, session_id: str) -> SessionRow | None:
    return next(iter(select(sql, "WHERE id = ?", [session_id])), None)


def update(sql: Sql, key: str, changes: Json) -> None:
    assignments = ", ".join(f"{name} = ?" for name in changes)
    values = [*map(_stored, changes.values()), key]
    sql.execute(f"UPDATE turnkeep_sessions SET {assignments} WHERE key = ?", values)


def select(sql: Sql, clause: str, parameters: list[Any]) -> list[SessionRow]:
    found = []
    for row in sql.execute(
        f"SELECT {_COLUMNS} FROM turnkeep_sessions {clause}", parameters
    ).fetchall():
        values = dict(zip(_NAMES, row, strict=True))
        try:
            values["overrides"] = dict(loads(values["overrides"]))
        except (TypeError, ValueError):
            raise StoreError(f"Session {values['id']!r} is damaged. Restore a backup.") from None
        found.append(SessionRow(**values))
    return found


def checked_owner(owner: object) -> str | None:
    """What both engines can hold and index, so that two owners never become one."""
    if owner is None or (isinstance(owner, str) and len(owner) <= 256 and owner.isprintable()):
        return owner
    raise ConfigError("An owner is a string of up to 256 printable characters.")


def _stored(value: Any) -> Any:
    return dumps(value).decode() if isinstance(value, dict) else value
