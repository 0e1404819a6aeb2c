"""What someone who holds no claim leaves for whoever holds it, or takes it next.

A submitted prompt stays until its turn is over. Only a session's first is ever `ready`. Mail is
for the running turn. Whoever changes either holds the session's row, which counts both.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from turnkeep.core.errors import QueueFull
from turnkeep.core.history import Entry
from turnkeep.store.database import Sql, batches
from turnkeep.store.sessions import SessionRow
from turnkeep.util.jsonio import dumps, loads

_OVER = ("idle", "stopped", "failed")
_NEXT = "(SELECT coalesce(max(number), 0) + 1 FROM turnkeep_inbox WHERE session = ?)"
_PROMPTS = "FROM turnkeep_inbox WHERE session = ? AND kind = 'prompt'"


class Letter(NamedTuple):
    kind: Literal["steering", "decision"]
    entry: Entry
    """To be stored when it is taken in."""


class Work(NamedTuple):
    id: str
    session_key: str
    request_id: str
    owner: str
    attempts: int


# Mail


def post(sql: Sql, key: str, letter: Letter) -> bool:
    """False unless a turn is running."""
    if _has(sql, letter.entry.id):
        return True
    counting = "UPDATE turnkeep_sessions SET mail = mail + 1 WHERE key = ? AND status = 'running'"
    if not sql.execute(counting, (key,)).rowcount:
        return False
    sql.execute(
        "INSERT INTO turnkeep_inbox (id, session, number, kind, data)"
        f" VALUES (?, ?, {_NEXT}, ?, ?)",
        (letter.entry.id, key, key, letter.kind, _packed(letter.entry)),
    )
    return True


def mail(sql: Sql, key: str, kinds: Sequence[str] = ("steering", "decision")) -> list[Letter]:
    rows = sql.execute(
        "SELECT kind, id, data FROM turnkeep_inbox WHERE session = ? AND kind IN (?, ?)"
        " ORDER BY number",
        (key, *kinds),
    )
    return [Letter(kind, replace(Entry(*loads(data)), id=id)) for kind, id, data in rows.fetchall()]


def remove_mail(sql: Sql, key: str, letters: Sequence[Letter]) -> None:
    for marks, ids in batches([letter.entry.id for letter in letters]):
        sql.execute(f"DELETE FROM turnkeep_inbox WHERE id IN ({marks})", ids)
    _recount(sql, key)


def begin_turn(sql: Sql, row: SessionRow) -> None:
    """What was meant for the last turn does not reach the new one."""
    sql.execute(
        "DELETE FROM turnkeep_inbox WHERE session = ? AND (kind = 'decision' OR request_id = ?)",
        (row.key, row.request_id),
    )
    statement = "UPDATE turnkeep_inbox SET kind = 'undelivered' WHERE session = ? AND kind = ?"
    sql.execute(statement, (row.key, "steering"))
    _recount(sql, row.key)


# Submitted prompts


def submit(sql: Sql, row: SessionRow, agent: str, prompt: Entry, max_queued: int) -> None:
    """Each owner's turns line up from the head of the queue, so owners take turns."""
    owner, meta = row.owner or "", prompt.meta
    count, last = sql.execute(
        "SELECT count(*), max(place) FROM turnkeep_inbox WHERE agent = ? AND owner = ?",
        (agent, owner),
    ).fetchone()
    if count >= max_queued:
        raise QueueFull(
            f"This owner has {count} unfinished turns (max_queued). Wait until some have ended."
        )
    first = sql.execute(
        "SELECT place FROM turnkeep_inbox WHERE agent = ? AND ready IS NOT NULL AND attempts = 0"
        " ORDER BY place LIMIT 1",
        (agent,),
    ).fetchall()
    place = max(first[0][0] if first else 0, last or 0) + 1
    sql.execute(
        "INSERT INTO turnkeep_inbox (id, session, number, kind, data, request_id, idempotency_key,"
        f" agent, owner, place) VALUES (?, ?, {_NEXT}, 'prompt', ?, ?, ?, ?, ?, ?)",
        (
            prompt.id,
            row.key,
            row.key,
            _packed(prompt),
            meta["request_id"],
            meta.get("idempotency_key"),
            agent,
            owner,
            place,
        ),
    )
    _recount(sql, row.key)


def queue(sql: Sql, key: str) -> list[str]:
    """The request ids, in order. The first may be of a turn that has begun."""
    rows = sql.execute(f"SELECT request_id {_PROMPTS} ORDER BY number", (key,))
    return [request_id for (request_id,) in rows.fetchall()]


def prompt(
    sql: Sql, key: str, column: Literal["request_id", "idempotency_key"], value: str
) -> Entry | None:
    found = sql.execute(f"SELECT data {_PROMPTS} AND {column} = ?", (key, value)).fetchall()
    return Entry(*loads(found[0][0])) if found else None


def sessions_with(sql: Sql, request_id: str) -> list[str]:
    rows = sql.execute("SELECT session FROM turnkeep_inbox WHERE request_id = ?", (request_id,))
    return [key for (key,) in rows.fetchall()]


def remove(sql: Sql, key: str, request_id: str | None) -> None:
    if sql.execute(f"DELETE {_PROMPTS} AND request_id = ?", (key, request_id)).rowcount:
        _recount(sql, key)


def advance(sql: Sql, key: str, now: str, delay: float = 0) -> bool:
    """Bring the queue in line with the session's status. Returns whether a worker has work."""
    status, request_id = sql.execute(
        "SELECT status, request_id FROM turnkeep_sessions WHERE key = ?", (key,)
    ).fetchone()
    if status in _OVER:
        remove(sql, key, request_id)
    ready = (
        "NULL" if status == "waiting" else f"{now} + {delay:f}" if delay else "coalesce(ready, 0)"
    )
    # A pause or an orderly hand-over is no failed attempt.
    attempts = "0" if status in ("waiting", "interrupted") else "attempts"
    has_next = sql.execute(
        f"UPDATE turnkeep_inbox SET ready = {ready}, attempts = {attempts}"
        f" WHERE session = ? AND number = (SELECT min(number) {_PROMPTS})",
        (key, key),
    ).rowcount
    if status in _OVER if has_next else status == "queued":
        statement = "UPDATE turnkeep_sessions SET status = ? WHERE key = ?"
        sql.execute(statement, ("queued" if has_next else "stopped", key))
    return bool(has_next) and status not in ("waiting", "running") and not delay


def ready_work(
    sql: Sql,
    agent: str,
    now: str,
    is_alive: str,
    most: int,
    per_owner: int | None,
    ending: str = "",
) -> list[Work]:
    """Turns whose time has come, and that nobody is running."""
    is_taken = (
        f"EXISTS (SELECT 1 FROM turnkeep_claims c WHERE c.session = i.session AND {is_alive})"
    )
    mine = "FROM turnkeep_inbox i WHERE agent = ? AND ready IS NOT NULL"
    running: dict[str, int] = {}
    if per_owner:
        statement = f"SELECT owner, count(*) {mine} AND {is_taken} GROUP BY owner"
        running = dict(sql.execute(statement, (agent,)).fetchall())
    full = [owner for owner, count in running.items() if count >= (per_owner or 0)]
    rows = sql.execute(
        f"SELECT id, session, request_id, owner, attempts {mine}"
        f" AND ready - {now} NOT BETWEEN 0.001 AND 3600 AND NOT {is_taken}"
        f"{' AND owner <> ?' * len(full)} ORDER BY place, id LIMIT ?{ending}",
        (agent, *full, most),
    )
    found = []
    for work in map(Work._make, rows.fetchall()):
        running[work.owner] = running.get(work.owner, 0) + 1
        found += [work] if not per_owner or running[work.owner] <= per_owner else []
    return found


def count_attempt(sql: Sql, work: Work) -> None:
    statement = "UPDATE turnkeep_inbox SET attempts = ? WHERE id = ?"
    sql.execute(statement, (work.attempts + 1, work.id))


def _has(sql: Sql, id: str) -> bool:
    return bool(sql.execute("SELECT 1 FROM turnkeep_inbox WHERE id = ?", (id,)).fetchall())


def _recount(sql: Sql, key: str) -> None:
    counted = "(SELECT count(*) FROM turnkeep_inbox WHERE session = key AND kind IN ({}))"
    mail, prompts = counted.format("'steering', 'decision'"), counted.format("'prompt'")
    sql.execute(
        f"UPDATE turnkeep_sessions SET mail = {mail}, queued = {prompts} WHERE key = ?", (key,)
    )


def _packed(entry: Entry) -> str:
    return dumps([entry.kind, entry.message, entry.meta]).decode()
