"""One writer a session. A claim is renewed while its process lives, and checked at each write."""

import json
import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from turnkeep.core.errors import SessionBusy, StoreError
from turnkeep.core.history import new_id
from turnkeep.store.commits import Step, Steps
from turnkeep.store.database import Database, Sql, batches
from turnkeep.util.forks import reset_after_fork

LEASE_SECONDS = 15.0
_POLL_SECONDS = 0.2

log = logging.getLogger("turnkeep")

# Of all this process's stores. A claim whose release failed is not here, so it blocks nobody here.
_held_tokens: set[str] = set()


@dataclass(frozen=True, slots=True)
class Claim:
    session_key: str
    session_id: str
    request_id: str | None = None
    on_cancel: Callable[[], object] | None = None
    token: str = field(default_factory=new_id)


class Claims:
    def __init__(self, database: Database) -> None:
        self._database = database
        self.reset()
        reset_after_fork(self)

    def reset(self) -> None:
        self._held: dict[str, Claim] = {}
        self._lock = threading.Lock()
        self._watching = False

    def take(self, sql: Sql, claim: Claim) -> None:
        """Claim the session, or raise SessionBusy. If the transaction fails, `forget` the claim."""
        from turnkeep.store import holders  # Readers need not load psutil.

        self._watch(claim)
        now, me = self._database.now, holders.this_process()
        other = sql.execute(
            f"SELECT token, holder, NOT {is_live(now)} FROM turnkeep_claims WHERE session = ?",
            (claim.session_key,),
        ).fetchone()
        if other:
            token, holder, lapsed = other
            if token == claim.token:
                return  # An earlier try was committed after all.
            if token not in _held_tokens if holder == me else lapsed or holders.is_gone(holder):
                _drop(sql, claim.session_key, token)
        taken = sql.execute(
            f"INSERT INTO turnkeep_claims VALUES (?, ?, ?, {now} + ?, ?, 0) ON CONFLICT DO NOTHING",
            (claim.session_key, claim.token, me, LEASE_SECONDS, _stored(claim.request_id)),
        )
        if not taken.rowcount:
            raise SessionBusy(
                f"Session {claim.session_id!r} is in the middle of a turn elsewhere. "
                "Wait for it, cancel it, or fork the session."
            )

    def verify(self, sql: Sql, claim: Claim) -> None:
        """The fence. It holds the row, so no successor slips in before the commit."""
        statement = "SELECT 1 FROM turnkeep_claims WHERE session = ? AND token = ?"
        held = sql.execute(statement + self._database.holding, (claim.session_key, claim.token))
        if not held.fetchall():
            raise SessionBusy(
                f"Another writer took over session {claim.session_id!r} while this one was stalled."
            )

    def release_steps(
        self, claim: Claim, last: Callable[[Sql], object] | None = None
    ) -> Steps[None]:
        """`last` is done in the same transaction, if the claim still holds."""

        def work(sql: Sql) -> None:
            if _drop(sql, claim.session_key, claim.token) and last:
                last(sql)

        try:
            yield Step(work, durable=False)
        except StoreError as error:
            log.warning("The claim on %r is left to lapse. %s", claim.session_id, error)
        finally:
            self.forget(claim)

    def forget(self, claim: Claim) -> None:
        with self._lock:
            self._held.pop(claim.token, None)
            _held_tokens.discard(claim.token)

    def request_cancel(self, request_id: str) -> bool:
        """Ask whichever worker runs the request to cancel it."""
        database = self._database
        statement = (
            "UPDATE turnkeep_claims SET cancelled = 1"
            f" WHERE request_id = ? AND {is_live(database.now)}"
        )
        return database.exists() and database.write(
            lambda sql: sql.execute(statement, (_stored(request_id),)).rowcount > 0
        )

    def _watch(self, claim: Claim) -> None:
        with self._lock:
            self._held[claim.token] = claim
            _held_tokens.add(claim.token)
            if not self._watching:
                threading.Thread(target=self._keep, name="turnkeep-claims", daemon=True).start()
                self._watching = True

    def _keep(self) -> None:
        """A thread, so that claims outlive a blocked event loop."""
        renewed = time.monotonic()
        while True:
            time.sleep(_POLL_SECONDS)
            with self._lock:
                held = dict(self._held)
                if not held:
                    self._watching = False
                    return
            try:
                self._pass_on_cancels(held)
                if time.monotonic() - renewed > LEASE_SECONDS / 4:
                    self._renew(held)
                    renewed = time.monotonic()
            except StoreError as error:
                log.debug("Claims were not renewed. %s", error)

    def _pass_on_cancels(self, held: dict[str, Claim]) -> None:
        with self._database.transaction(write=False) as sql:
            asked = sql.execute("SELECT token FROM turnkeep_claims WHERE cancelled = 1").fetchall()
        for (token,) in asked:
            if token in held and (cancel := held[token].on_cancel):
                cancel()

    def _renew(self, held: dict[str, Claim]) -> None:
        with self._database.transaction(write=True) as sql:
            for marks, tokens in batches(list(held)):
                sql.execute(
                    f"UPDATE turnkeep_claims SET expires = {self._database.now} + ?"
                    f" WHERE token IN ({marks})",
                    (LEASE_SECONDS, *tokens),
                )


def is_live(now: str) -> str:
    """SQL. A lease that ends far ahead was given on another clock, as before a reboot."""
    return f"(expires - {now} BETWEEN 0 AND 3600)"


def _drop(sql: Sql, session_key: str, token: str) -> bool:
    statement = "DELETE FROM turnkeep_claims WHERE session = ? AND token = ?"
    return sql.execute(statement, (session_key, token)).rowcount > 0


def _stored(request_id: str | None) -> str | None:
    """Callers choose request ids, and PostgreSQL's text cannot hold a NUL."""
    return request_id and json.dumps(str(request_id))
