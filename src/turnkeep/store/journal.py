"""A session's branch in memory, kept in step with its store if it has one.

The plain methods block: on an event loop, call them through `run`. Those named `..._steps` do
nothing until they are given to `perform` or `aperform`.
"""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

from msgspec import structs

from turnkeep.core.errors import SessionBusy
from turnkeep.core.history import Entry, History, Status
from turnkeep.core.records import PromptMeta
from turnkeep.core.secrets import Secret, environment_secrets
from turnkeep.core.settings import Config
from turnkeep.core.totals import Charge, Totals
from turnkeep.store.claims import Claim
from turnkeep.store.commits import Steps, without_a_store
from turnkeep.store.database import Interrupted
from turnkeep.store.sessions import SessionRow
from turnkeep.store.store import Snapshot, Store
from turnkeep.util.forks import reset_after_fork
from turnkeep.util.interrupts import Uninterrupted
from turnkeep.util.jsonio import Json

T = TypeVar("T")

_USE_RESOLUTION = 1.0  # Seconds, within one claim.


class Journal:
    def __init__(self, store: Store | None, row: SessionRow, entries: Sequence[Entry] = ()) -> None:
        self.store = store
        self.row = row
        self._lock = threading.RLock()
        self._claim: Claim | None = None
        self._failed_prompt: Entry | None = None
        self._used = 0.0
        self._start_over(entries)
        self.totals = row.totals or Totals.of(self.history)
        """Ahead of the store by `_charges`, which go with the next write."""
        self._charges: list[Charge] = []
        self._doubt: Interrupted | None = None
        reset_after_fork(self)

    def reset(self) -> None:
        """The parent keeps its claim, and one of its threads may have been half way through."""
        self._lock, self._claim, self._charges = threading.RLock(), None, []
        if self.store:
            self._start_over(())

    async def run(self, function: Callable[..., T], *arguments: Any) -> T:
        """Do blocking work on this journal. A cancel waits, so memory and store never disagree."""
        if self.store is None:
            return function(*arguments)
        return await self.store.workers.run_to_the_end(function, *arguments)

    def perform(self, steps: Steps[T]) -> T:
        return self.store.commits.perform(steps) if self.store else without_a_store(steps)

    async def aperform(self, steps: Steps[T]) -> T:
        if self.store is None:
            return without_a_store(steps)
        return await self.store.commits.aperform(steps, self)

    def refresh(self) -> History:
        """The history, with whatever other writers have added."""
        with Uninterrupted(), self._lock:
            if self.store and not self._claim:
                self._catch_up(self.store.read(self.row, self.history.head))
            return self.history

    def claim_steps(
        self, request_id: str | None = None, cancel: Callable[[], object] | None = None
    ) -> Steps[None]:
        with self._lock:
            if self._claim:
                raise SessionBusy("This session is in the middle of a turn. Wait, or cancel it.")
            claim = Claim(self.row.key, self.row.id, request_id, cancel)
            if self.store:
                self._catch_up(
                    (yield from self.store.claim_steps(claim, self.row, self.history.head))
                )
            self._claim, self._used, self._doubt = claim, 0.0, None

    def release_steps(self, status: Status | None = None) -> Steps[None]:
        with self._lock:
            claim, self._claim = self._claim, None
            changes = self._with_totals({"status": status} if status else {})
            if self.store and claim and self._doubt:
                self.store.claims.forget(claim)
            elif self.store and claim:
                yield from self.store.release_steps(claim, self.row, self._charges, changes)
            self.row, self._charges = replace(self.row, **changes), []

    def charge(self, charge: Charge, *, in_turn: bool) -> None:
        self.totals = self.totals.charged(charge.usage, in_turn=in_turn)
        self._charges.append(charge)

    @contextmanager
    def claimed(self) -> Iterator[History]:
        with Uninterrupted():
            self.perform(self.claim_steps())
            try:
                yield self.history
            finally:
                self.perform(self.release_steps())

    def append(self, entries: Sequence[Entry]) -> None:
        self.perform(self.append_steps(entries))

    async def commit(self, entries: Sequence[Entry]) -> None:
        await self.aperform(self.append_steps(entries))

    async def commit_any(self, entries: Sequence[Entry]) -> None:
        if entries:
            await self.commit(entries)

    def append_steps(self, entries: Sequence[Entry], **changes: Any) -> Steps[None]:
        """Commit the entries together with the charges so far, and any changes to the row."""
        with self._lock:
            # A summary or a removal is no new turn: a resume still takes up the failed one.
            if self.row.aside and any(each.kind != "amendment" for each in entries):
                changes["aside"] = None
            yield from self._write_steps(
                entries, changes | {"head": entries[-1].id} if entries else changes
            )
            self.history.extend(entries)

    def rewind_steps(self, position: int, failure: Entry | None = None) -> Steps[None]:
        """Move the head to just before an entry. After a failure, a resume takes that entry up."""
        with self._lock:
            kept, dropped = self.history.entries[:position], self.history.entries[position]
            head, aside = kept[-1].id if kept else None, dropped.id if failure else None
            changes: Json = {"head": head, "aside": aside}
            if not failure:
                earlier = History(kept)
                totals = structs.replace(Totals.of(earlier), session=self.totals.session)
                changes |= {"status": earlier.status, "totals": totals}
            yield from self._write_steps([failure] if failure else [], changes)
            self._failed_prompt = dropped
            self._start_over(kept)

    def failed_prompt(self) -> Entry[PromptMeta] | None:
        """The prompt of the last turn, if that turn failed before any reply."""
        if self.row.aside is None:
            return None
        return self.store.entry(self.row.aside) if self.store else self._failed_prompt

    def secrets(self, config: Config) -> list[Secret]:
        """All that a tool could come upon. The longest first, as one may hold another."""
        of_the_store = self.store.database.secrets if self.store else ()
        found = [*config.secrets, *of_the_store, *environment_secrets()]
        return sorted(found, key=lambda each: -len(each.reveal()))

    def update(self, **changes: Any) -> None:
        with self._lock:
            if self.store:
                self.store.update(self.row, changes)
            self.row = replace(self.row, **changes)

    def revise_overrides(self, revise: Callable[[Json], Json]) -> None:
        """Read, revise and write in one step, so that two workers' changes both last."""
        with self._lock:
            store, row = self.store, self.row
            revised = store.revise_overrides(row, revise) if store else revise(row.overrides)
            self.row = replace(row, overrides=revised)

    def _write_steps(self, entries: Sequence[Entry], changes: Json) -> Steps[None]:
        assert self._claim, "a writer claims the session first"
        # The time of last use is in two indexes, which would double the cost of each commit.
        if abs((now := time.time()) - self._used) > _USE_RESOLUTION:
            changes["updated"] = self._used = now
        changes = self._with_totals(changes)
        if self.store:
            if self._doubt:
                raise self._doubt
            try:
                yield from self.store.write_steps(
                    self._claim, self.row, entries, self._charges, changes
                )
            except Interrupted as error:
                # It may have been committed. A write below the old head would then lose it.
                self._doubt, self._charges = error, []
                raise
        self.row, self._charges = replace(self.row, **changes), []
        self.totals = changes.get("totals", self.totals)

    def _with_totals(self, changes: Json) -> Json:
        return changes if self.totals is self.row.totals else {"totals": self.totals} | changes

    def _catch_up(self, snapshot: Snapshot) -> None:
        self.row = snapshot.row
        if snapshot.continues:
            self.history.extend(snapshot.entries)
        else:
            self._start_over(snapshot.entries)
        self.totals = self.row.totals or Totals.of(self.history)

    def _start_over(self, entries: Sequence[Entry]) -> None:
        self.history = History(entries)
        self.cache: Json = {}
