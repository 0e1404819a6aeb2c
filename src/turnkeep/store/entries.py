"""The table of entries: a forest in which each row names its parent."""

from collections.abc import Sequence
from typing import Any

from turnkeep.core.errors import StoreError
from turnkeep.core.history import Entry
from turnkeep.core.jsonio import dumps, loads
from turnkeep.store.database import Sql
from turnkeep.store.sessions import SessionRow

_COLUMNS = "e.kind, e.message, e.meta, e.id, e.created"


def insert(sql: Sql, session: SessionRow, parent: str | None, entries: Sequence[Entry]) -> None:
    """Add the entries as a chain below `parent`."""
    rows = []
    for entry in entries:
        data = dumps(entry.meta).decode(), dumps(entry.message).decode()
        rows.append((entry.id, parent, session.tree, session.key, entry.kind, entry.created, *data))
        parent = entry.id
    sql.executemany("INSERT INTO turnkeep_entries VALUES (?, ?, ?, ?, ?, ?, ?, ?)", rows)


def get(sql: Sql, entry_id: str) -> Entry:
    statement = f"SELECT {_COLUMNS} FROM turnkeep_entries e WHERE id = ?"
    return _entry(sql.execute(statement, (entry_id,)).fetchone())


def branch(sql: Sql, head: str | None, known: str | None) -> tuple[bool, list[Entry]]:
    """Whether `known` is an ancestor of `head`, and the entries since it (else since the root)."""
    if head in (known, None):
        return head == known, []
    rows = sql.execute(
        f"""WITH RECURSIVE chain (id, parent, depth) AS (
                SELECT id, parent, 0 FROM turnkeep_entries WHERE id = ?
                UNION ALL
                SELECT e.id, e.parent, depth + 1
                FROM chain JOIN turnkeep_entries e ON e.id = chain.parent WHERE e.id <> ?
            )
            SELECT {_COLUMNS}, e.parent, depth FROM chain JOIN turnkeep_entries e USING (id)""",
        (head, known or ""),
    ).fetchall()
    rows.sort(key=lambda row: -row[-1])
    if not rows or rows[0][-2] not in (known, None):
        raise _damaged()
    return rows[0][-2] == known, [_entry(row) for row in rows]


def written_by(sql: Sql, session: SessionRow) -> list[Entry]:
    """All that the session ever added, on its branch or off it, oldest first."""
    statement = f"SELECT {_COLUMNS} FROM turnkeep_entries e WHERE tree = ? AND writer = ?"
    rows = sql.execute(f"{statement} ORDER BY created, id", (session.tree, session.key))
    return [_entry(row) for row in rows.fetchall()]


def prune(sql: Sql, tree: str) -> None:
    """Delete the entries of a tree that none of its remaining sessions can reach."""
    sql.execute(
        """WITH RECURSIVE kept (id) AS (
               SELECT head FROM turnkeep_sessions WHERE tree = ?
               UNION
               SELECT e.id FROM turnkeep_entries e
               JOIN turnkeep_sessions s ON s.key = e.writer WHERE e.tree = ?
               UNION
               SELECT e.parent FROM kept JOIN turnkeep_entries e ON e.id = kept.id
           )
           DELETE FROM turnkeep_entries
           WHERE tree = ? AND id NOT IN (SELECT id FROM kept WHERE id IS NOT NULL)""",
        (tree, tree, tree),
    )


def _entry(row: Any) -> Entry:
    try:
        return Entry(row[0], loads(row[1]), loads(row[2]), row[3], row[4])
    except (TypeError, ValueError):
        raise _damaged() from None


def _damaged() -> StoreError:
    return StoreError("An entry of this session is missing or damaged. Restore a backup.")
