"""Usage, summed over a store's entries. A reply counts once, whatever forks or copies hold it."""

from collections.abc import Iterator
from dataclasses import astuple
from typing import Any, Literal

from turnkeep.core.jsonio import Json, dumps, loads
from turnkeep.core.usage import Usage
from turnkeep.store.database import Sql
from turnkeep.store.entries import damaged

Grouping = Literal["time", "model", "session"]

_QUARTER_HOUR = 900  # Every time zone's day begins on one.
_PAGE = 5000


def usage(sql: Sql, by: Grouping, filters: Json) -> list[tuple[Any, ...]]:
    """For each group: its key, its replies, how many have a cost, then the fields of Usage."""
    sums: dict[Any, tuple[int, int, Usage]] = {}
    for created, session_id, meta in _spending(sql, filters):
        model = meta.get("response", {}).get("model") or meta.get("origin", {}).get("model")
        time = int(created // _QUARTER_HOUR) * _QUARTER_HOUR
        key = {"time": time, "model": model and str(model), "session": session_id}[by]
        replies, priced, total = sums.get(key) or (0, 0, Usage())
        used = Usage.from_dict(meta["usage"])
        sums[key] = replies + 1, priced + (used.cost is not None), total + used
    return [(key, *counts, *astuple(total)) for key, (*counts, total) in sums.items()]


def _spending(sql: Sql, filters: Json) -> Iterator[tuple[float, str | None, Json]]:
    """A page at a time. PostgreSQL's own JSON functions refuse a document with a NUL in it."""
    given = {condition: value for condition, value in filters.items() if value is not None}
    statement = (
        "SELECT e.id, e.created, s.id, e.meta FROM turnkeep_entries e"
        " LEFT JOIN turnkeep_sessions s ON s.key = e.writer WHERE e.kind IN ('reply', 'amendment')"
        f" AND {' AND '.join([*given, 'e.id > ?'])} ORDER BY e.id LIMIT {_PAGE}"
    )
    last, counted = "", set()
    while rows := sql.execute(statement, (*given.values(), last)).fetchall():
        last = rows[-1][0]
        for _, created, session_id, text in rows:
            try:
                meta = loads(text)
            except ValueError:
                raise damaged() from None
            if meta.get("usage") is None:
                continue
            # An import gives new ids to entries that the store has already, and keeps all this.
            mark = hash((created, dumps([meta["usage"], meta.get("response")])))
            if mark not in counted:
                counted.add(mark)
                yield created, session_id, meta
