"""One writer a session. A claim is renewed while its process lives, and checked at each write."""

import json
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from turnkeep.core.errors import SessionBusy, StoreError
from turnkeep.core.history import new_id
from turnkeep.store.channel import Channel
from turnkeep.store.database import Database, Sql, batches
from turnkeep.store.poller import Poller
from turnkeep.util.forks import reset_after_fork

LEASE_SECONDS = 15.0
_POLL_SECONDS = 0.1

# Of all this process's stores. A claim whose release failed is not here, so it blocks nobody here.
_held_tokens: set[str] = set()
_abandoned_tokens: set[str] = set()


@dataclass(slots=True)
class Claim:
    session_key: str
    session_id: str
    request_id: str | None = None
    """None for a short edit."""
    on_cancel: Callable[[], object] | None = None
    channel: Channel = field(default_factory=Channel)
    token: str = field(default_factory=new_id)

    @property
    def is_held(self) -> bool:
        return self.token in _held_tokens

    def cancel(self) -> None:
        if self.on_cancel:
            self.on_cancel()


class Signals(NamedTuple):
    """What others have left for the holder of a claim."""

    cancelled: int
    followed: int
    mail: int
    queued: int


class Claims:
    def __init__(
        self, database: Database, poller: Poller, on_followed: Callable[[Claim], object]
    ) -> None:
        self._database, self._poller, self._on_followed = database, poller, on_followed
        self.reset()
        reset_after_fork(self)

    def reset(self) -> None:
        self._held: dict[str, Claim] = {}
        self._abandoned: list[Claim] = []
        self._renewed = 0.0

    def take(self, sql: Sql, claim: Claim) -> None:
        """Claim the session, or raise SessionBusy. If the transaction fails, `forget` the claim."""
        from turnkeep.store import holders  # Readers need not load psutil.

        if not self._held:
            self._renewed = time.monotonic()
        self._held[claim.token] = claim
        _held_tokens.add(claim.token)
        self._poller.watch(self)
        now, me = self._database.now, holders.this_process()
        insertion = (
            f"INSERT INTO turnkeep_claims VALUES (?, ?, ?, {now} + ?, ?, 0, 0)"
            " ON CONFLICT DO NOTHING",
            (claim.session_key, claim.token, me, LEASE_SECONDS, _stored(claim.request_id)),
        )
        if sql.execute(*insertion).rowcount:
            return
        token, holder, has_lapsed, request_id = sql.execute(
            f"SELECT token, holder, NOT {_is_leased(now)}, request_id FROM turnkeep_claims"
            " WHERE session = ?",
            (claim.session_key,),
        ).fetchone() or ("", me, True, None)
        if token == claim.token:
            return  # An earlier try was committed after all.
        if token not in _held_tokens if holder == me else has_lapsed or holders.is_gone(holder):
            drop(sql, claim.session_key, token, was_followed=True)
        if not sql.execute(*insertion).rowcount:
            raise SessionBusy(
                f"Session {claim.session_id!r} is in the middle of a turn elsewhere. "
                "Wait for it, cancel it, or fork the session.",
                request_id and json.loads(request_id),
            )

    def hold(self, sql: Sql, claim: Claim) -> Signals | None:
        """None if it is lost. It holds the rows, so nobody slips in before the commit."""
        row = sql.execute(
            "SELECT cancelled, followed, mail, queued FROM turnkeep_claims"
            " JOIN turnkeep_sessions ON key = session WHERE session = ? AND token = ?"
            + self._database.holding,
            (claim.session_key, claim.token),
        ).fetchall()
        return Signals(*row[0]) if row else None

    def verify(self, sql: Sql, claim: Claim) -> Signals:
        """The fence."""
        if signals := self.hold(sql, claim):
            return signals
        raise SessionBusy(
            f"Another writer took over session {claim.session_id!r} while this one was stalled."
        )

    def forget(self, claim: Claim) -> None:
        self._held.pop(claim.token, None)
        _held_tokens.discard(claim.token)

    def abandon(self, claim: Claim) -> None:
        """It could not be released. It is dropped once the store answers, or else it lapses."""
        self.forget(claim)
        _abandoned_tokens.add(claim.token)
        self._abandoned.append(replace(claim, on_cancel=None, channel=Channel()))
        self._abandoned_at = time.monotonic()
        self._poller.watch(self)

    def is_alive(self, sql: Sql) -> str:
        """SQL for whether the claim `c` is a turn's, and its writer is still there."""
        return is_alive(sql, self._database.now)

    def running(self, sql: Sql, session_key: str) -> str | None:
        """The request id of whoever is writing the session."""
        return next(
            (request_id for _, request_id in self._writers(sql, "session", session_key)), None
        )

    def request_cancel(self, sql: Sql, column: str, value: str) -> list[str]:
        """Ask the writer with this `session` or `request_id` to stop. Gives the request ids."""
        value = value if column == "session" else json.dumps(str(value))
        writers = self._writers(sql, column, value, self._database.holding)
        for token, _ in writers:
            statement = f"UPDATE turnkeep_claims SET cancelled = 1 WHERE {column} = ? AND token = ?"
            sql.execute(statement, (value, token))
            if token in self._held:
                self._poller.watch(self, at_once=True)
        return [request_id for _, request_id in writers]

    def _writers(
        self, sql: Sql, column: str, value: str, ending: str = ""
    ) -> list[tuple[str, str]]:
        """What `is_alive` would select, at a cost that does not grow with the other claims."""
        rows = sql.execute(
            f"SELECT token, holder, request_id FROM turnkeep_claims WHERE {column} = ?"
            f" AND request_id IS NOT NULL AND {_is_leased(self._database.now)}{ending}",
            (value,),
        )
        return [
            (token, json.loads(request_id))
            for token, holder, request_id in rows.fetchall()
            if token not in _abandoned_tokens and not _is_gone(holder)
        ]

    def is_mine(self, token: str) -> bool:
        return token in self._held

    def mark_followed(self, session_keys: Sequence[str]) -> None:
        """It waits for no writer. A claim that is in use now is marked at the next poll."""
        with self._database.transaction(write=True, durable=False) as sql:
            for marks, keys in batches(session_keys):
                sql.execute(
                    "UPDATE turnkeep_claims SET followed = 1 WHERE session IN (SELECT session"
                    f" FROM turnkeep_claims i WHERE session IN ({marks}){self._database.skipping})",
                    keys,
                )

    def pass_on(self, claim: Claim, cancelled: int, followed: int) -> None:
        if cancelled:
            claim.cancel()
        if followed:
            self._on_followed(claim)

    @property
    def interval(self) -> float | None:
        return _POLL_SECONDS if self._held or self._abandoned else None

    def poll(self) -> None:
        if self._abandoned:
            self._drop_abandoned()
        if not (held := self._held.copy()):
            return
        with self._database.transaction(write=False) as sql:
            flagged = sql.execute(
                "SELECT token, cancelled, followed FROM turnkeep_claims"
                " WHERE cancelled = 1 OR followed = 1"
            ).fetchall()
        for token, *flags in flagged:
            if token in held:
                self.pass_on(held[token], *flags)
        if time.monotonic() - self._renewed > LEASE_SECONDS / 4:
            with self._database.transaction(write=True) as sql:
                for marks, tokens in batches(list(held)):
                    sql.execute(
                        f"UPDATE turnkeep_claims SET expires = {self._database.now} + ?"
                        f" WHERE token IN ({marks})",
                        (LEASE_SECONDS, *tokens),
                    )
            self._renewed = time.monotonic()

    def _drop_abandoned(self) -> None:
        dropped = self._abandoned[:]
        try:
            with self._database.transaction(write=True, durable=False) as sql:
                for claim in dropped:
                    drop(sql, claim.session_key, claim.token, was_followed=True)
        except StoreError:
            if time.monotonic() - self._abandoned_at < LEASE_SECONDS:
                return
        del self._abandoned[: len(dropped)]
        _abandoned_tokens.difference_update(claim.token for claim in dropped)


def is_alive(sql: Sql, now: str) -> str:
    gone = []
    for holder, token in sql.execute(
        "SELECT holder, min(token) FROM turnkeep_claims GROUP BY holder"
    ).fetchall():
        if _is_gone(holder) and token.isalnum():
            gone.append(f"(SELECT holder FROM turnkeep_claims WHERE token = '{token}')")
    is_there = "".join(f" AND c.holder <> coalesce({each}, '')" for each in gone)
    is_there += "".join(f" AND c.token <> '{token}'" for token in [*_abandoned_tokens][:100])
    return f"c.request_id IS NOT NULL AND {_is_leased(now)}{is_there}"


def drop(sql: Sql, session_key: str, token: str, *, was_followed: bool) -> None:
    for table in ("turnkeep_claims", *(["turnkeep_live"] if was_followed else [])):
        sql.execute(f"DELETE FROM {table} WHERE session = ? AND token = ?", (session_key, token))


def _is_gone(holder: str) -> bool:
    from turnkeep.store import holders

    return holder != holders.this_process() and holders.is_gone(holder)


def _is_leased(now: str) -> str:
    """A lease that ends far ahead was given on another clock, as before a reboot."""
    return f"(expires - {now} BETWEEN 0 AND 3600)"


def _stored(request_id: str | None) -> str | None:
    """Callers choose request ids, and PostgreSQL's text cannot hold a NUL."""
    return request_id and json.dumps(str(request_id))
