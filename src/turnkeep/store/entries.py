"""The table of entries: a forest in which each row names its parent."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from turnkeep.core.errors import StoreError
from turnkeep.core.history import Entry
from turnkeep.store import blobs
from turnkeep.store.database import Sql, batches, insert_rows
from turnkeep.store.sessions import SessionRow
from turnkeep.util.jsonio import dumps, loads

_COLUMNS = "e.kind, e.message, e.meta, e.id, e.created, e.blobs"


class Node(NamedTuple):
    parent: str | None
    entry: Entry


class Link(NamedTuple):
    """An entry's place in its tree, without its content."""

    id: str
    parent: str | None
    writer: str
    blobs: str | None


class Branch(NamedTuple):
    continues: bool
    """Whether it goes on from the known entry. If not, it begins at the root."""
    entries: list[Entry]
    size: int = 0
    skipped: int | None = None


def chain(parent: str | None, entries: Sequence[Entry]) -> list[Node]:
    return list(map(Node, [parent, *(entry.id for entry in entries)], entries))


def insert(sql: Sql, session: SessionRow, nodes: Sequence[Node]) -> int:
    """Gives their size."""
    rows, held = [], []
    found: dict[str, str] = {}
    for parent, entry in nodes:
        message, digests = blobs.take_out(dumps(entry.message).decode(), found)
        place = entry.id, parent, session.tree, session.key, digests
        rows.append((*place, entry.kind, entry.created, dumps(entry.meta).decode(), message))
        held.append(digests)
    if found:
        blobs.keep(sql, held, found)
    insert_rows(sql, "turnkeep_entries", rows)
    return sum(len(row[-1]) + len(row[-2]) for row in rows) + sum(map(len, found.values()))


def any_stored(sql: Sql, ids: Sequence[str]) -> bool:
    return any(
        sql.execute(f"SELECT 1 FROM turnkeep_entries WHERE id IN ({marks})", batch).fetchall()
        for marks, batch in batches(ids)
    )


def get(sql: Sql, ids: Sequence[str]) -> list[Entry]:
    return list(_entries(sql, _rows(sql, ids)))


def branch(sql: Sql, head: str | None, known: str | None) -> Branch:
    if head in (known, None):
        return Branch(head == known, [])
    # As a subquery, each step is one look-up. Given a join, a planner may scan the table for it.
    rows = sql.execute(
        f"""WITH RECURSIVE chain (id) AS (
                SELECT id FROM turnkeep_entries WHERE id = ?
                UNION
                SELECT (SELECT parent FROM turnkeep_entries e WHERE e.id = chain.id AND parent <> ?)
                FROM chain WHERE chain.id IS NOT NULL
            )
            SELECT {_COLUMNS}, e.parent FROM chain JOIN turnkeep_entries e USING (id)""",
        (head, known or ""),
    ).fetchall()
    by_id, ordered = {row[3]: row for row in rows}, []
    while row := by_id.pop(head, None):
        ordered.append(row)
        head = row[-1]
    if head not in (known, None):
        raise damaged()
    found = list(_entries(sql, ordered[::-1]))
    sizes = (
        len(dumps(e.message) if r[5] else r[1]) + len(r[2])
        for r, e in zip(ordered[::-1], found, strict=True)
    )
    return Branch(head == known, found, sum(sizes))


def since_summary(sql: Sql, head: str | None, summary_id: str) -> Branch | None:
    """The summary's outline and all that follows it. None if that would not do for a request."""
    if not any_stored(sql, [summary_id]):
        return None
    [summary] = get(sql, [summary_id])
    tail = branch(sql, head, summary.meta["through"])
    ids = [entry.id for entry in tail.entries]
    if not tail.continues or summary_id not in ids:  # It was rewound, or forked before it.
        return None
    later = (
        each.meta for each in tail.entries[ids.index(summary_id) :] if each.kind == "amendment"
    )
    parts = (part for each in later for part in (each, *each.get("parts", ())))
    if not {*ids}.issuperset(named for part in parts for named in part.get("entries", ())):
        return None
    found = [*get(sql, summary.meta["outline"]), *tail.entries]
    return Branch(False, found, tail.size, summary.meta["skipped"])


def written_by(sql: Sql, session: SessionRow) -> list[Entry]:
    """All that the session ever added, on its branch or off it, oldest first."""
    statement = f"SELECT {_COLUMNS} FROM turnkeep_entries e WHERE tree = ? AND writer = ?"
    rows = sql.execute(f"{statement} ORDER BY created, id", (session.tree, session.key))
    return list(_entries(sql, rows.fetchall()))


def held_by(sql: Sql, session: SessionRow, children: Sequence[SessionRow]) -> Iterator[Node]:
    """All that the store keeps for the session's sake, each entry after its parent."""
    kept = _kept(links(sql, session.tree), [session, *children])
    ordered = parents_first(kept.values())
    if len(ordered) < len(kept) or session.head not in (None, *kept):
        raise damaged()
    found = _entries(sql, _rows(sql, [link.id for link in ordered]))
    return map(Node, [link.parent for link in ordered], found)


def prune(sql: Sql, tree: str, remaining: Sequence[SessionRow]) -> list[str]:
    """Delete the entries of a tree that none of its remaining sessions needs. Returns their ids."""
    every = links(sql, tree)
    kept = _kept(every, remaining)
    doomed = [link for link in every if link.id not in kept]
    ids = [link.id for link in doomed]
    for marks, batch in batches(ids):
        sql.execute(f"DELETE FROM turnkeep_entries WHERE id IN ({marks})", batch)
    blobs.release(sql, [link.blobs for link in doomed])
    return ids


def links(sql: Sql, tree: str) -> list[Link]:
    statement = "SELECT id, parent, writer, blobs FROM turnkeep_entries WHERE tree = ?"
    return list(map(Link._make, sql.execute(statement, (tree,)).fetchall()))


def parents_first(given: Iterable[Link]) -> list[Link]:
    children = defaultdict(list)
    for link in sorted(given, reverse=True):
        children[link.parent].append(link)
    ordered, waiting = [], children.pop(None, [])
    while waiting:
        ordered.append(waiting.pop())
        waiting += children.pop(ordered[-1].id, ())
    return ordered


def damaged() -> StoreError:
    return StoreError("An entry of this session is missing or damaged. Restore a backup.")


def _kept(every: list[Link], sessions: Sequence[SessionRow]) -> dict[str, Link]:
    """The sessions' branches, all else that they wrote, and what leads to that."""
    by_id, keys = {link.id: link for link in every}, {session.key for session in sessions}
    kept: dict[str, Link] = {}
    for end in (*(each.head for each in sessions), *(e.id for e in every if e.writer in keys)):
        while end and (link := by_id.pop(end, None)):
            kept[end], end = link, link.parent
    return kept


def _rows(sql: Sql, ids: Sequence[str]) -> list[Any]:
    rows: dict[str, Any] = {}
    for marks, batch in batches(ids):
        statement = f"SELECT {_COLUMNS} FROM turnkeep_entries e WHERE id IN ({marks})"
        rows |= {row[3]: row for row in sql.execute(statement, batch).fetchall()}
    if len(rows) < len(ids):
        raise damaged()
    return [rows[each] for each in ids]


def _entries(sql: Sql, rows: list[Any]) -> Iterator[Entry]:
    """Each is parsed when it is asked for, which may be after the transaction."""

    def parsed(row: Any) -> Entry:
        try:
            message = blobs.put_back(row[1], row[5], found) if row[5] else row[1]
            return Entry(row[0], loads(message), loads(row[2]), row[3], row[4])
        except (TypeError, ValueError, KeyError):
            raise damaged() from None

    try:
        found = blobs.fetch(sql, [row[5] for row in rows])
    except TypeError:
        raise damaged() from None
    return map(parsed, rows)
