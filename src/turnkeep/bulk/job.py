"""Where a job keeps its state: a session for each input, and one more for the job itself.

All have the owner `job:NAME`. A job with no name keeps the same in memory.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from turnkeep.core.errors import ConfigError, SessionBusy
from turnkeep.core.history import Entry
from turnkeep.store.journal import Journal
from turnkeep.store.sessions import SessionRow
from turnkeep.store.store import Store
from turnkeep.util.jsonio import Json

_MAX_NAME_LENGTH = 100
_NOTE = "job"


class Job:
    def __init__(self, store: Store | None, name: str | None) -> None:
        is_name = isinstance(name, str) and 0 < len(name) <= _MAX_NAME_LENGTH and name.isprintable()
        if name is not None and not is_name:
            raise ConfigError(f"A job's name is a string of 1 to {_MAX_NAME_LENGTH} characters.")
        if name and not store:
            raise ConfigError('A job with a name needs a store. Give the Agent store="jobs.db".')
        self.name = name
        self._store = store if name else None

    @asynccontextmanager
    async def held(self) -> AsyncIterator[None]:
        """Two runs of one job would each pay for what neither had finished."""
        self._ledger = ledger = await self.journal("ledger", f"Job {self.name}")
        try:
            await ledger.aperform(ledger.claim_steps())
        except SessionBusy:
            raise SessionBusy(f"Job {self.name!r} is running already. Wait, or stop it.") from None
        try:
            yield
        finally:
            await ledger.aperform(ledger.release_steps())

    async def journal(self, part: str, title: str | None = None) -> Journal:
        """A session of this job, with all that earlier runs left in it."""
        if not (store := self._store):
            return Journal(None, SessionRow(id=""))
        owner = f"job:{self.name}"
        fresh = SessionRow(id=f"{owner}:{part}", owner=owner, title=title)
        row = await store.commits.aperform(store.open_steps(fresh), fresh.id)
        if row is None or row.owner != owner:
            raise ConfigError(f"Session {fresh.id!r} is not this job's. Rename the job.")
        journal = Journal(store, row)
        if row is not fresh:
            await journal.run(journal.refresh)
        return journal

    @property
    def notes(self) -> list[Json]:
        return [dict(each) for each in self._ledger.history.amendments if each["type"] == _NOTE]

    async def note(self, **facts: object) -> None:
        entry = Entry("amendment", meta={"type": _NOTE, "notice": "A note of the job.", **facts})
        await self._ledger.commit([entry])
