"""Submitting, taking and cancelling turns. Each is one transaction, and none needs a claim."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from turnkeep.core.errors import ConfigError, SessionBusy
from turnkeep.core.history import Entry, Status
from turnkeep.store import entries, inbox, sessions
from turnkeep.store.claims import Claim, Claims
from turnkeep.store.commits import Step, Steps
from turnkeep.store.database import Database, Sql
from turnkeep.store.inbox import Letter, Work
from turnkeep.store.sessions import SessionRow

# So many lost attempts, and a turn is suspected of killing its workers.
_SUSPICIOUS = 2
UNFINISHED = ("waiting", "interrupted", "running")


class Progress(NamedTuple):
    status: Status
    request_id: str | None
    """Of the latest turn that has begun."""
    running_as: str | None = None
    """The request id of its writer. A resume has one of its own."""
    queue: Sequence[str] = ()


class Taken(NamedTuple):
    work: Work
    claim: Claim
    row: SessionRow
    prompt: Entry | None
    """None if the turn has begun."""

    @property
    def is_suspect(self) -> bool:
        return self.work.attempts >= _SUSPICIOUS and self.row.status != "queued"


class Queue:
    def __init__(self, database: Database, claims: Claims) -> None:
        self._database, self._claims = database, claims
        self.listeners: list[Callable[[], object]] = []
        """The workers of this process, who need not wait for a poll."""

    def progress(self, sql: Sql, key: str) -> Progress:
        row = sessions.current(sql, key)
        running_as = self._claims.running(sql, key) if row.status == "running" else None
        status = "interrupted" if row.status == "running" and not running_as else row.status
        return Progress(
            status, row.request_id, running_as, inbox.queue(sql, key) if row.queued else ()
        )

    def post(self, key: str, letter: Letter) -> bool:
        return self._database.write(
            lambda sql: bool(self._claims.running(sql, key)) and inbox.post(sql, key, letter)
        )

    def advance(self, sql: Sql, key: str, delay: float = 0) -> bool:
        if has_work := inbox.advance(sql, key, self._database.now, delay):
            self._database.notify(sql)
        return has_work

    def wake_workers(self) -> None:
        for wake in self.listeners[:]:
            wake()

    def submit_steps(
        self, row: SessionRow, agent: str, prompt: Entry, max_queued: int, known: str | None
    ) -> Steps[tuple[Entry, Status]]:
        """Gives the prompt, or an earlier one with its key that is newer than the entry `known`."""
        key, request_id = prompt.meta.get("idempotency_key"), prompt.meta["request_id"]

        def work(sql: Sql) -> tuple[Entry, Status]:
            now = sessions.current(sql, row.key, self._database.holding)
            if key is not None:
                news = entries.branch(sql, now.head, known).entries
                news += entries.get(sql, [now.aside]) if now.aside else []
                earlier = (each for each in news if each.meta.get("idempotency_key") == key)
                if first := inbox.prompt(sql, row.key, "idempotency_key", key) or next(
                    earlier, None
                ):
                    return first, "queued"
            if now.request_id == request_id or (
                now.queued and request_id in inbox.queue(sql, row.key)
            ):
                if next(tries):
                    return prompt, now.status  # The first try was committed after all.
                raise ConfigError(f"Request id {request_id!r} is in use. Give each its own.")
            next(tries)
            inbox.submit(sql, now, agent, prompt, max_queued)
            self.advance(sql, row.key)
            return prompt, now.status

        tries = iter(range(2**31))
        found: tuple[Entry, Status] = yield Step(work)
        self.wake_workers()
        return found

    def has_work(self, agent: str, per_owner: int | None) -> bool:
        with self._database.transaction(write=False) as sql:
            return bool(self._ready(sql, agent, 1, per_owner))

    def take(self, agent: str, most: int, per_owner: int | None) -> list[Taken]:
        """Turns, each with its session's claim."""
        database, tried = self._database, []

        def work(sql: Sql) -> list[Taken]:
            if per_owner:  # Or two workers could each take an owner's last place.
                database.lock(sql, [f"work of {agent}"])
            taken = []
            for each in self._ready(sql, agent, most, per_owner, database.skipping):
                # Whoever holds the session's row will want its inbox next: waiting would deadlock.
                holding = f"SELECT 1 FROM turnkeep_sessions i WHERE key = ?{database.skipping}"
                if not sql.execute(holding, (each.session_key,)).fetchall():
                    continue
                tried.append(claim := Claim(each.session_key, "", each.request_id))
                try:
                    self._claims.take(sql, claim)
                except SessionBusy:
                    continue
                row = sessions.current(sql, each.session_key)
                claim.session_id, is_new = row.id, row.request_id != each.request_id
                prompt = (
                    inbox.prompt(sql, row.key, "request_id", each.request_id) if is_new else None
                )
                taken.append(Taken(each, claim, row, prompt))
                if not taken[-1].is_suspect:
                    inbox.count_attempt(sql, each)
            return taken

        found: list[Taken] = []
        try:
            with database.transaction(write=True, durable=False) as sql:
                taken = work(sql)
            return (found := taken)
        finally:
            kept = {each.claim.token for each in found}
            for claim in tried:
                if claim.token not in kept:
                    self._claims.forget(claim)

    def count_attempt(self, work: Work) -> None:
        self._database.write(lambda sql: inbox.count_attempt(sql, work))

    def cancel(self, key: str, only: str | None = None) -> tuple[bool, bool]:
        """Whether there was something, and whether the caller must now end the latest turn."""

        def work(sql: Sql) -> tuple[bool, bool]:
            is_meant = only is None or self._claims.running(sql, key) == only
            running = self._claims.request_cancel(sql, "session", key) if is_meant else []
            row = sessions.current(sql, key, self._database.holding)
            doomed = [each for each in inbox.queue(sql, key) if only in (None, each)]
            for request_id in doomed:
                if request_id not in (row.request_id, *running):
                    _set_aside(sql, row, request_id)
                inbox.remove(sql, key, request_id)
            if doomed:
                self.advance(sql, key)
            is_open = row.request_id in doomed or (only is None and row.status in UNFINISHED)
            return bool(running or doomed or is_open), is_open and not running

        return self._database.write(work)

    def sessions_with(self, request_id: str) -> list[SessionRow]:
        """Those that have a submitted turn with this id."""

        def work(sql: Sql) -> list[SessionRow]:
            keys = inbox.sessions_with(sql, request_id) if request_id.isprintable() else []
            return [sessions.current(sql, key) for key in keys]

        return self._database.read(work)

    def _ready(
        self, sql: Sql, agent: str, most: int, per_owner: int | None, ending: str = ""
    ) -> list[Work]:
        is_alive = self._claims.is_alive(sql)
        return inbox.ready_work(sql, agent, self._database.now, is_alive, most, per_owner, ending)


def _set_aside(sql: Sql, row: SessionRow, request_id: str) -> None:
    """A prompt that was cancelled in the queue is kept, off the branch."""
    if prompt := inbox.prompt(sql, row.key, "request_id", request_id):
        failure = Entry("failure", meta={"stop_reason": "cancelled"})
        prompt.meta["unbegun"] = failure.meta["unbegun"] = request_id
        entries.insert(sql, row, entries.chain(row.head, [prompt, failure]))
