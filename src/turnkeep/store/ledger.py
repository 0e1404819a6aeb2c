"""The ledger: a row of numbers for each request. Nothing changes or deletes a row."""

from collections.abc import Iterable, Iterator
from typing import Any, Literal

from turnkeep.core.history import Entry
from turnkeep.core.totals import Charge
from turnkeep.core.usage import Usage
from turnkeep.store.database import Sql, insert_rows
from turnkeep.util.jsonio import Json, loads

Grouping = Literal["time", "model", "session", "owner"]

_COUNTS = (
    "input_tokens",
    "output_tokens",
    "cache_read_tokens",
    "cache_write_tokens",
    "cache_write_5m_tokens",
    "cache_write_1h_tokens",
)
_KEYS = {
    "time": "quarter_hour * 900",  # Every time zone's day begins on a quarter of an hour.
    "model": "model",
    "session": "(SELECT id FROM turnkeep_sessions WHERE key = session)",
    "owner": "owner",
}
_PAGE = 5000
_MAX_COUNT = 2**32  # So that no endpoint or import can make a sum overflow.


def record(sql: Sql, session_key: str, owner: str | None, charges: Iterable[Charge]) -> None:
    _insert(sql, [_row(session_key, owner, each) for each in charges])


def sums(sql: Sql, by: Grouping, filters: Json) -> list[tuple[Any, int, int, Usage]]:
    """For each group: its key, its requests, how many of them have a cost, and their usage."""
    counts = ", ".join(f"sum({name})" for name in _COUNTS)
    rows = sql.execute(
        f"SELECT {_KEYS[by]}, count(*), count(cost), sum(seconds), sum(cost), max(estimated),"
        f" {counts} FROM turnkeep_ledger WHERE {' AND '.join(filters) or 'TRUE'} GROUP BY 1",
        [value for value in filters.values() if value is not None],
    )
    return [(key, count, priced, _usage(*rest)) for key, count, priced, *rest in rows.fetchall()]


def fill(sql: Sql) -> None:
    """From the entries of a store that had no ledger."""
    for page in _pages(sql):
        rows = []
        for _, writer, owner, created, meta in page:
            try:
                charge = Charge.of(Entry("reply", meta=loads(meta), created=created))
            except (TypeError, ValueError, AttributeError):
                continue  # Opening its session reports the damage.
            rows += [_row(writer, owner, charge)] if charge else []
        _insert(sql, rows)


def _pages(sql: Sql) -> Iterator[list[Any]]:
    statement = (
        "SELECT e.id, e.writer, s.owner, e.created, e.meta FROM turnkeep_entries e"
        " LEFT JOIN turnkeep_sessions s ON s.key = e.writer"
        f" WHERE e.kind IN ('reply', 'amendment') AND e.id > ? ORDER BY e.id LIMIT {_PAGE}"
    )
    last = ""
    while page := sql.execute(statement, (last,)).fetchall():
        yield page
        last = page[-1][0]


def _row(session_key: str, owner: str | None, charge: Charge) -> tuple[Any, ...]:
    created, model, usage = charge
    # The endpoint names the model, and PostgreSQL's text cannot hold a NUL.
    model = model and model.replace("\0", "")[:200]
    about = charge.id, created, int(created // 900), session_key, owner, model
    counts = ((n := getattr(usage, name)) and min(n, _MAX_COUNT) for name in _COUNTS)
    return *about, usage.seconds, usage.cost, int(usage.estimated), *counts


def _insert(sql: Sql, rows: list[tuple[Any, ...]]) -> None:
    insert_rows(sql, "turnkeep_ledger", rows, "ON CONFLICT DO NOTHING")


def _usage(seconds: float | None, cost: float | None, estimated: int, *counts: Any) -> Usage:
    whole = {name: n if n is None else int(n) for name, n in zip(_COUNTS, counts, strict=True)}
    return Usage(**whole, seconds=seconds, cost=cost, estimated=bool(estimated))
