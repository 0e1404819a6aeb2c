"""A session's branch in memory, kept in step with its store if it has one.

The plain methods block: on an event loop, call them through `run`. Those named `..._steps` do
nothing until they are given to `perform` or `aperform`.
"""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from msgspec.structs import replace

from turnkeep.core.errors import ConfigError, SessionBusy
from turnkeep.core.history import Entry, History, Status, new_id
from turnkeep.core.records import PromptMeta
from turnkeep.core.secrets import Secret, environment_secrets
from turnkeep.core.settings import Config
from turnkeep.core.totals import Charge, Totals
from turnkeep.store import inbox
from turnkeep.store.channel import Channel
from turnkeep.store.claims import Claim
from turnkeep.store.commits import Step, Steps, without_a_store
from turnkeep.store.database import Interrupted
from turnkeep.store.inbox import Letter
from turnkeep.store.queue import Progress
from turnkeep.store.sessions import SessionRow
from turnkeep.store.store import Snapshot, Store, Write
from turnkeep.util.forks import reset_after_fork
from turnkeep.util.interrupts import Uninterrupted
from turnkeep.util.jsonio import Json

T = TypeVar("T")

_USE_RESOLUTION = 1.0  # Seconds, within one claim.


class Journal:
    def __init__(self, store: Store | None, row: SessionRow, entries: Sequence[Entry] = ()) -> None:
        self.store = store
        self.row = row
        self.channel = Channel()
        self.mail: list[Letter] = []
        """For the running turn, as of its last commit."""
        self.parent: Journal | None = None
        """A sub-agent writes under its root's claim, and its charges count for each ancestor."""
        self._lock = threading.RLock()
        self._claim: Claim | None = None
        self._used, self._size = 0.0, 0
        self._start_over(entries)
        self.totals = row.totals or Totals.of(self.history)
        """Ahead of the store by `_charges`, which go with the next write."""
        self._charges: list[Charge] = []
        self._doubt: Interrupted | None = None
        # With no store, these are kept nowhere else.
        self._set_aside: list[Entry] = []
        self._undelivered: list[Letter] = []
        self._children: dict[str, Journal] = {}
        reset_after_fork(self)

    @classmethod
    def of(cls, store: Store, row: SessionRow, entries: Sequence[Entry] = ()) -> "Journal":
        """The one that this process has for the session, so that it is not read again."""
        journal: Journal = store.journals.get(row.key, lambda: cls(store, row, entries))
        if journal._lock.acquire(blocking=False):
            if not journal._claim:
                journal.row = replace(journal.row, title=row.title, overrides=row.overrides)
            journal._lock.release()
        return journal

    def reset(self) -> None:
        """The parent keeps its claim, and one of its threads may have been half way through."""
        self._lock, self._claim, self._charges = threading.RLock(), None, []
        self.channel = Channel()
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

    # Reading

    def refresh(self) -> History:
        """The whole history, with whatever other writers have added."""
        with Uninterrupted(), self._lock:
            if self.store and not self._claim:
                self._catch_up(self.store.read(self.row, self._known(may_skip=False)))
            elif self.store and self.history.skipped is not None:
                return History(self.store.read(self.row, None).branch.entries)
            return self.history

    def progress(self) -> Progress:
        store, claim, row = self.store, self._claim, self.row
        if store and not row.root:
            return store.database.read(lambda sql: store.queue.progress(sql, row.key))
        return Progress(row.status, row.request_id, claim.request_id if claim else None)

    def queue_steps(self) -> Steps[list[str]]:
        key = self.row.key
        return (
            (yield Step(lambda sql: inbox.queue(sql, key), write=False)) if self.row.queued else []
        )

    def failed_prompt(self) -> Entry[PromptMeta] | None:
        """The prompt of the last turn, if that turn failed before any reply."""
        if self.row.aside is None:
            return None
        return self.store.entry(self.row.aside) if self.store else self._set_aside[0]

    def written(self) -> list[Entry]:
        """What the session has added, with what is off its branch."""
        return self.store.written_by(self.row) if self.store else self._set_aside

    def secrets(self, config: Config) -> list[Secret]:
        """All that a tool could come upon. The longest first, as one may hold another."""
        of_the_store = self.store.database.secrets if self.store else ()
        found = [*config.secrets, *of_the_store, *environment_secrets()]
        return sorted(found, key=lambda each: -len(each.reveal()))

    # The claim

    def claim_steps(
        self,
        request_id: str | None = None,
        cancel: Callable[[], object] | None = None,
        taken: Claim | None = None,
        *,
        may_skip: bool = False,
    ) -> Steps[None]:
        """A worker gives the claim that it has `taken` along with the turn.

        With `may_skip`, of what a summary stands for only its outline is read.
        """
        with self._lock:
            if self.parent:
                self._claim = self.parent._claim
                return
            if self.row.root:
                raise ConfigError("A sub-agent's session is changed only by its parent's turn.")
            if self._claim:
                words = "This session is in the middle of a turn. Wait, or cancel it."
                raise SessionBusy(words, self._claim.request_id)
            claim = taken or Claim(self.row.key, self.row.id, request_id)
            claim.on_cancel, claim.channel = cancel, self.channel
            if self.store:
                snapshot, self.mail = yield from self.store.claim_steps(
                    claim, self.row, self._known(may_skip), is_taken=bool(taken), may_skip=may_skip
                )
                self._catch_up(snapshot)
            self._claim, self._used, self._doubt = claim, 0.0, None

    def release_steps(
        self, status: Status | None = None, *, if_quiet: bool = False, delay: float = 0
    ) -> Steps[bool]:
        """With `if_quiet` it keeps the claim, and gives False, if mail or a cancel has come."""
        with self._lock:
            store, claim = self.store, self._claim
            write = self._write((), {"status": status} if status else {})
            if store and claim and self.parent:
                yield from store.write_steps(claim, self.row, write, durable=False)
            elif store and claim and self._doubt:
                store.claims.abandon(claim)
            elif store and claim:
                mail = yield from store.release_steps(claim, self.row, write, if_quiet, delay)
                if mail is not None:
                    self.mail = mail
                    return False
            elif if_quiet and self.mail:
                return False
            self._claim = None
            self._wrote(write)
            if store and not self.parent:
                store.journals.keep(self.row.key, self, self._size)
            return True

    @contextmanager
    def claimed(self) -> Iterator[History]:
        with Uninterrupted():
            self.perform(self.claim_steps())
            try:
                yield self.history
            finally:
                self.perform(self.release_steps())
                self.channel.changed()

    def child_steps(self, reply_id: str, position: int) -> Steps["Journal"]:
        """The session of the sub-agent that a call runs."""
        row = self.row
        fresh = SessionRow(
            id=f"{row.key}/{reply_id}/{position}",
            tree=row.tree,
            root=row.root or row.key,
            owner=row.owner,
        )
        child = Journal(self.store, fresh)
        if self.store and self._claim:
            child._catch_up((yield from self.store.child_steps(self._claim, fresh)))
        else:
            child = self._children.setdefault(fresh.id, child)
        child.parent = self
        return child

    def copy_children(self, original: "Journal") -> None:
        """For a fork in memory."""
        for id, child in original._children.items():
            own = self.row.key + id.removeprefix(original.row.key)
            row = replace(child.row, id=own, key=new_id(), root=self.row.root or self.row.key)
            self._children[own] = Journal(None, row, child.history.entries[:])
            self._children[own].copy_children(child)

    # Mail

    @property
    def steering(self) -> list[Letter]:
        return [letter for letter in self.mail if letter.kind == "steering"]

    @property
    def decisions(self) -> list[Letter]:
        return [letter for letter in self.mail if letter.kind == "decision"]

    def posted(self) -> list[Letter]:
        """The decisions that wait for the turn now, wherever it runs."""
        if not self.store:
            return self.decisions
        key, kinds = self.row.key, ("decision", "decision")
        return self.store.database.read(lambda sql: inbox.mail(sql, key, kinds))

    def post(self, letter: Letter) -> bool:
        """From anywhere. False unless a turn is running, which will then take it in."""
        if self.store:
            return self.store.queue.post(self.row.key, letter)
        with self._lock:
            if is_running := bool(self._claim and self.row.status == "running"):
                self.mail = [*self.mail, letter]
            return is_running

    def undelivered(self, *, forget: bool = False) -> list[Entry]:
        """Steering that no request has carried, and that no running turn is about to."""
        is_running = self.progress().status == "running"
        if self.store:
            return self.store.undelivered(self.row, is_running, forget)
        with self._lock:
            letters = [*self._undelivered, *([] if is_running else self.mail)]
            if forget:
                self._undelivered, self.mail = [], self.mail if is_running else []
            return [letter.entry for letter in letters if letter.kind == "steering"]

    # Writing

    def charge(self, charge: Charge, *, in_turn: bool) -> None:
        for journal in self.lineage():
            journal.totals = journal.totals.charged(charge.usage, in_turn=in_turn)
        self._charges.append(charge)

    def lineage(self) -> list["Journal"]:
        return [self, *self.parent.lineage()] if self.parent else [self]

    def append(self, entries: Sequence[Entry], **changes: Any) -> None:
        self.perform(self.append_steps(entries, **changes))

    async def commit(self, entries: Sequence[Entry], taking: Sequence[Letter] = ()) -> None:
        await self.aperform(self.append_steps(entries, taking))

    def append_steps(
        self, entries: Sequence[Entry], taking: Sequence[Letter] = (), **changes: Any
    ) -> Steps[None]:
        """Commit the entries together with the charges so far, and any changes to the row."""
        with self._lock:
            # A summary or a removal is no new turn: a resume still takes up the failed one.
            if self.row.aside and any(each.kind != "amendment" for each in entries):
                changes["aside"] = None
            if entries:
                changes["head"] = entries[-1].id
            for each in entries:
                if each.kind == "amendment" and "outline" in each.meta:
                    changes["summary"] = each.id
            yield from self._write_steps(entries, changes, taking)
            self.history.extend(entries)

    def rewind_steps(self, position: int, failure: Entry | None = None) -> Steps[None]:
        """Move the head to just before an entry. After a failure, a resume takes that entry up."""
        with self._lock:
            kept, dropped = self.history.entries[:position], self.history.entries[position]
            head, aside = kept[-1].id if kept else None, dropped.id if failure else None
            changes: Json = {"head": head, "aside": aside}
            if not failure:
                earlier = History(kept)
                totals = replace(Totals.of(earlier), session=self.totals.session)
                changes |= {"status": earlier.status, "totals": totals, "request_id": None}
            yield from self._write_steps([failure] if failure else [], changes, ())
            self._set_aside = [dropped, failure] if failure else []
            self._start_over(kept, self.history.skipped)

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

    def _write_steps(
        self, entries: Sequence[Entry], changes: Json, taking: Sequence[Letter]
    ) -> Steps[None]:
        assert self._claim, "a writer claims the session first"
        # The time of last use is in two indexes, which would double the cost of each commit.
        if abs((now := time.time()) - self._used) > _USE_RESOLUTION:
            changes["updated"] = self._used = now
        write = self._write(entries, changes, taking)
        if self.store:
            if self._doubt:
                raise self._doubt
            try:
                self.mail, size = yield from self.store.write_steps(self._claim, self.row, write)
            except Interrupted as error:
                # It may have been committed. A write below the old head would then lose it.
                self._doubt, self._charges = error, []
                raise
            self._size += size
        elif "request_id" in changes:
            self._undelivered, self.mail = [*self._undelivered, *self.mail], []
        elif taking:
            self.mail = [letter for letter in self.mail if letter not in taking]
        self.totals = changes.get("totals", self.totals)
        self._wrote(write)

    def _write(
        self, entries: Sequence[Entry], changes: Json, taking: Sequence[Letter] = ()
    ) -> Write:
        changed = [] if self.totals is self.row.totals else self.lineage()
        # They are read inside the transaction, since sub-agents add to them side by side.
        return Write(
            entries, self._charges, changes, taking, lambda: {j.row.key: j.totals for j in changed}
        )

    def _wrote(self, write: Write) -> None:
        self.row, self._charges = replace(self.row, **{"totals": self.totals, **write.changes}), []

    def _known(self, may_skip: bool) -> str | None:
        """The entry up to which the store need not be read."""
        if self.history.skipped is not None and not may_skip:
            self._start_over(())
        return self.history.head

    def _catch_up(self, snapshot: Snapshot) -> None:
        self.row, branch = snapshot
        if branch.continues:
            self.history.extend(branch.entries)
        else:
            self._start_over(branch.entries, branch.skipped)
        self._size = branch.size + (self._size if branch.continues else 0)
        self.totals = self.row.totals or Totals.of(self.history)
        if self.store and not self.row.root:
            self.store.journals.keep(self.row.key, self, self._size)

    def _start_over(self, entries: Sequence[Entry], skipped: int | None = None) -> None:
        self.history = History(entries, skipped)
        self.cache: Json = {}
