"""What can be done to stored sessions. Each method blocks for a transaction, or yields steps."""

import logging
import os
from collections.abc import Callable, Container, Iterator, Sequence
from itertools import count
from typing import Any, NamedTuple

from msgspec.structs import replace

from turnkeep.core.errors import SessionBusy, StoreError
from turnkeep.core.history import Entry, new_id
from turnkeep.core.totals import Charge, Totals
from turnkeep.core.usage import Usage
from turnkeep.store import claims, entries, inbox, ledger, listing, search, sessions
from turnkeep.store.claims import Claim, Claims, Signals
from turnkeep.store.commits import Commits, Step, Steps
from turnkeep.store.database import Database, Sql
from turnkeep.store.entries import Branch, Node
from turnkeep.store.inbox import Letter
from turnkeep.store.live import Mirror, Publisher
from turnkeep.store.location import database_at
from turnkeep.store.poller import Poller
from turnkeep.store.queue import Queue
from turnkeep.store.sessions import Owner, SessionRow
from turnkeep.util.jsonio import Json
from turnkeep.util.limits import MIB
from turnkeep.util.recent import Recent
from turnkeep.util.threads import Workers

log = logging.getLogger("turnkeep")


_MIN_KEPT_BYTES, _MAX_KEPT_BYTES = 16 * 1024, 64 * MIB


class Snapshot(NamedTuple):
    row: SessionRow
    branch: Branch


class Write(NamedTuple):
    """One commit: entries below the session's head, and all that goes with them."""

    entries: Sequence[Entry]
    charges: Sequence[Charge]
    changes: Json
    taking: Sequence[Letter]
    totals: Callable[[], dict[str, Totals]]
    """By session key: its own and its ancestors', where they have changed."""


def open_store(location: str | os.PathLike[str]) -> "Store":
    return Store(database_at(location))


class Store:
    def __init__(self, database: Database) -> None:
        self.database = database
        self.poller = poller = Poller()
        self.claims = Claims(database, poller, Publisher(database, poller).add)
        self.mirror = Mirror(database, self.claims, poller)
        self.queue = Queue(database, self.claims)
        self.journals: Recent[Any] = Recent(_MIN_KEPT_BYTES, _MAX_KEPT_BYTES)
        self.workers = Workers("turnkeep-store", database.connections)
        self.commits = Commits(database, self.workers)

    def find(self, session_id: str) -> SessionRow | None:
        return listing.find(self.database, session_id)

    def open_steps(self, fresh: SessionRow, *, create: bool = True) -> Steps[SessionRow | None]:
        """The session with the id of `fresh`, which is added if there is none."""
        finding = Step(lambda sql: sessions.by_id(sql, fresh.id), write=False)
        row: SessionRow | None = (yield finding) if self.database.exists() else None
        if row or not create:
            return row
        self.database.check_writable()
        # It holds nothing yet, and its first entry makes it durable.
        is_added = yield Step(lambda sql: _add(sql, fresh, ()), durable=False)
        return fresh if is_added else (yield finding)

    def create(
        self, row: SessionRow, nodes: Sequence[Node], children: Sequence[SessionRow]
    ) -> bool:
        """Add a session with its whole tree of entries. False if the id is taken."""
        return self.database.write(lambda sql: _add(sql, row, nodes, children))

    def fork(self, origin: SessionRow, row: SessionRow, replies: Container[str] | None) -> bool:
        """The sub-agents of these `replies`, or of all, are forked with it."""

        def work(sql: Sql) -> bool:
            self.database.lock(sql, [row.tree])  # Or a delete could take the fork's entries.
            sessions.current(sql, origin.key)
            if row.head and not entries.any_stored(sql, [row.head]):
                raise SessionBusy(f"Session {origin.id!r} changed meanwhile. Fork it again.")
            keys, children = {origin.key: row.key}, []
            for child in sessions.descendants(sql, origin):
                parent, reply, position = child.id.split("/")
                if parent in keys and (replies is None or parent != origin.key or reply in replies):
                    keys[child.key] = key = new_id()
                    id = f"{keys[parent]}/{reply}/{position}"
                    children.append(replace(child, id=id, key=key, root=row.key))
            return _add(sql, row, (), children)

        return self.database.write(work)

    def read(self, row: SessionRow, known: str | None) -> Snapshot:
        return self.database.read(lambda sql: _snapshot(sql, row, known, may_skip=False))

    def whole(self, row: SessionRow) -> tuple[SessionRow, list[SessionRow], Iterator[Node]]:
        """The session, those of its sub-agents, and all their entries, on a branch or off it."""

        def work(sql: Sql) -> tuple[SessionRow, list[SessionRow], Iterator[Node]]:
            now, children = sessions.current(sql, row.key), sessions.descendants(sql, row)
            return now, children, entries.held_by(sql, now, children)

        return self.database.read(work)

    def children(self, row: SessionRow) -> list[SessionRow]:
        return self.database.read(lambda sql: sessions.descendants(sql, row))

    def claim_steps(
        self, claim: Claim, row: SessionRow, known: str | None, *, is_taken: bool, may_skip: bool
    ) -> Steps[tuple[Snapshot, list[Letter]]]:
        def work(sql: Sql) -> tuple[Snapshot, list[Letter]]:
            if not is_taken:
                self.claims.take(sql, claim)
            snapshot = _snapshot(sql, row, known, may_skip)
            return snapshot, inbox.mail(sql, row.key) if snapshot.row.mail else []

        try:
            found: tuple[Snapshot, list[Letter]] = yield Step(work, not is_taken, durable=False)
        except BaseException:
            self.claims.forget(claim)
            raise
        return found

    def child_steps(self, claim: Claim, fresh: SessionRow) -> Steps[Snapshot]:
        def work(sql: Sql) -> Snapshot:
            self.claims.verify(sql, claim)
            if sessions.insert(sql, fresh) or not (row := sessions.by_id(sql, fresh.id)):
                return Snapshot(fresh, Branch(True, []))
            return Snapshot(row, entries.branch(sql, row.head, None))

        snapshot: Snapshot = yield Step(work, durable=False)
        return snapshot

    def write_steps(
        self, claim: Claim, row: SessionRow, write: Write, *, durable: bool = True
    ) -> Steps[tuple[list[Letter], int]]:
        """All or nothing. Gives the mail that waits, and the size of what was added."""
        tries, added = count(), write.entries

        def work(sql: Sql) -> tuple[Signals, list[Letter], int]:
            signals, size = self.claims.verify(sql, claim), 0
            has_inbox = not row.root and (signals.mail or signals.queued)
            if not (next(tries) and added and entries.any_stored(sql, [added[0].id])):
                size = entries.insert(sql, row, entries.chain(row.head, added))
                _note(sql, row, write, {"stale": 1})
                if write.taking:
                    inbox.remove_mail(sql, row.key, write.taking)
                if has_inbox and "request_id" in write.changes:
                    inbox.begin_turn(sql, row)
                status = write.changes.get("status")
                if has_inbox and status and (row.status, status) != ("queued", "running"):
                    self.queue.advance(sql, row.key)
            return signals, inbox.mail(sql, row.key) if has_inbox and signals.mail else [], size

        signals, mail, size = yield Step(work, durable=durable)
        if signals.cancelled:
            claim.cancel()
        return mail, size

    def release_steps(
        self, claim: Claim, row: SessionRow, write: Write, if_quiet: bool, delay: float
    ) -> Steps[list[Letter] | None]:
        """With `if_quiet`, the mail if the claim had to be kept."""

        def work(sql: Sql) -> tuple[Signals | None, list[Letter] | None]:
            if not (signals := self.claims.hold(sql, claim)):
                return None, None
            is_too_late = signals.cancelled and write.changes.get("status") == "waiting"
            if if_quiet and (signals.mail or is_too_late):
                return signals, inbox.mail(sql, row.key)
            claims.drop(sql, row.key, claim.token, was_followed=bool(signals.followed))
            _note(sql, row, write, {})
            has_work = signals.queued and self.queue.advance(sql, row.key, delay)
            return signals._replace(queued=has_work), None

        signals = mail = None
        try:
            signals, mail = yield Step(work, durable=False)
        except StoreError as error:
            log.warning("The claim on %r is left to lapse. %s", claim.session_id, error)
            self.claims.abandon(claim)
        finally:
            if mail is None:
                self.claims.forget(claim)
        if signals and signals.cancelled and mail is not None:
            claim.cancel()
        if signals and signals.queued:
            self.queue.wake_workers()
        return mail

    def undelivered(self, row: SessionRow, is_running: bool, forget: bool) -> list[Entry]:
        def work(sql: Sql) -> list[Entry]:
            kinds = "undelivered", "undelivered" if is_running else "steering"
            letters = inbox.mail(sql, row.key, kinds)
            if forget and letters:
                inbox.remove_mail(sql, row.key, letters)
            return [letter.entry for letter in letters]

        return self.database.run(work, write=forget)

    def update(self, row: SessionRow, changes: Json) -> None:
        """Change what needs no claim, such as the title."""

        def work(sql: Sql) -> None:
            sessions.update(sql, row.key, changes)
            sessions.current(sql, row.key)
            if "title" in changes:
                search.index_title(sql, row, changes["title"])

        self.database.write(work)

    def revise_overrides(self, row: SessionRow, revise: Callable[[Json], Json]) -> Json:
        def work(sql: Sql) -> Json:
            sessions.update(sql, row.key, {"id": row.id})  # Holds the row until the commit.
            revised = revise(sessions.current(sql, row.key).overrides)
            sessions.update(sql, row.key, {"overrides": revised})
            return revised

        return self.database.write(work)

    def entry(self, entry_id: str) -> Entry:
        return self.database.read(lambda sql: entries.get(sql, [entry_id])[0])

    def has_any(self, entry_ids: Sequence[str]) -> bool:
        database = self.database
        return database.exists() and database.read(lambda sql: entries.any_stored(sql, entry_ids))

    def written_by(self, row: SessionRow) -> list[Entry]:
        return self.database.read(lambda sql: entries.written_by(sql, row))

    def usage(
        self, by: ledger.Grouping, since: float | None, until: float | None, owner: Owner
    ) -> list[tuple[Any, int, int, Usage]]:
        period = {"created >= ?": since, "created < ?": until}
        filters = sessions.owned_by(owner) | {k: v for k, v in period.items() if v is not None}
        if not self.database.exists():
            return []
        return self.database.read(lambda sql: ledger.sums(sql, by, filters))

    def delete(self, rows: Sequence[SessionRow]) -> None:
        """All of them, or none if one is busy."""
        held = [Claim(key, id) for key, id in sorted({(row.key, row.id) for row in rows})]

        def work(sql: Sql) -> None:
            for claim in held:
                self.claims.take(sql, claim)
            trees = sorted({row.tree for row in rows})
            self.database.lock(sql, trees)
            for row in rows:
                for table in ("turnkeep_claims", "turnkeep_inbox", "turnkeep_live"):
                    sql.execute(f"DELETE FROM {table} WHERE session = ?", (row.key,))
                statement = "DELETE FROM turnkeep_sessions WHERE tree = ? AND ? IN (key, root)"
                sql.execute(statement, (row.tree, row.key))
                search.forget(sql, row.tree, [row.key])
            for tree in trees:
                remaining = sessions.select(sql, "WHERE tree = ?", [tree])
                search.forget(sql, tree, entries.prune(sql, tree, remaining))

        try:
            self.database.write(work)
        finally:
            for claim in held:
                self.claims.forget(claim)
                self.journals.drop(claim.session_key)
        try:
            self.database.scrub()
        except StoreError as error:
            log.warning("Deleted, but traces stay in the file until the next delete. %s", error)


def _add(
    sql: Sql, row: SessionRow, nodes: Sequence[Node], children: Sequence[SessionRow] = ()
) -> bool:
    if not sessions.insert(sql, row):
        return sessions.by_key(sql, row.key) is not None  # An earlier try may have been committed.
    for child in children:
        sessions.insert(sql, child)
    entries.insert(sql, row, nodes)
    ledger.record(sql, row.key, row.owner, filter(None, (Charge.of(e) for _, e in nodes)))
    if row.title:
        search.index_title(sql, row, row.title)
    return True


def _note(sql: Sql, row: SessionRow, write: Write, more: Json) -> None:
    ledger.record(sql, row.root or row.key, row.owner, write.charges)
    totals = write.totals()
    if (
        changes := ({"totals": totals.pop(row.key)} if row.key in totals else {})
        | write.changes
        | more
    ):
        sessions.update(sql, row.key, changes)
    for key, of_an_ancestor in totals.items():
        sessions.update(sql, key, {"totals": of_an_ancestor})


def _snapshot(sql: Sql, row: SessionRow, known: str | None, may_skip: bool) -> Snapshot:
    current, found = sessions.current(sql, row.key), None
    if may_skip and current.summary and known is None:
        found = entries.since_summary(sql, current.head, current.summary)
    return Snapshot(current, found or entries.branch(sql, current.head, known))
