"""A hook that records what each turn does to a folder's files, and the way back."""

import logging
import tempfile
import threading
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from turnkeep.core.errors import StoreError, TurnkeepError
from turnkeep.core.messages import ToolCall
from turnkeep.core.paths import project_folder
from turnkeep.tools.tool import ToolContext
from turnkeep.toolsets.jobs import Jobs
from turnkeep.toolsets.snapshots import store as stores
from turnkeep.toolsets.snapshots.store import UNKNOWN, Changes, Record, State, Store, Turn
from turnkeep.toolsets.texts import FileChange
from turnkeep.util.decoding import NotText, decode
from turnkeep.util.threads import checkpoint, in_thread, to_the_end

if TYPE_CHECKING:
    from turnkeep import Session

T = TypeVar("T")

ALL = "all"
"""As `since`, every turn of the session."""
NOT_COVERED = (
    "Undo does not cover what commands did outside the folder, in .git, or to files that are "
    "ignored, secret or over 16 MiB."
)

_log = logging.getLogger("turnkeep")
_MAX_NAMES = 20


class Conflict(TurnkeepError):
    """Someone else has changed some of the files since. Nothing was restored."""

    category = "conflict"

    def __init__(self, paths: list[str]) -> None:
        super().__init__(f"Changed since, and not by that turn: {_listed(paths)}.")
        self.paths = paths


@dataclass(frozen=True)
class Restored:
    paths: list[str] = field(default_factory=list)
    kept: list[str] = field(default_factory=list)
    """Left as they are, since someone else had changed them."""
    failed: dict[str, str] = field(default_factory=dict)
    """By path, why it could not be restored."""

    def __str__(self) -> str:
        said = [f"Put back {_listed(self.paths)}."] if self.paths else []
        said += [f"Kept {_listed(self.kept)}."] if self.kept else []
        said += [f"Could not put back {name}: {why}." for name, why in self.failed.items()]
        return " ".join(said) or "There are no changes to put back."


class Snapshots:
    """`reach(call)` gives the files that a call can change, or None if it could be any."""

    def __init__(
        self, folder: Path, jobs: Jobs, reach: Callable[[ToolCall | None], list[str] | None]
    ) -> None:
        self._folder, self._jobs, self._reach = folder, jobs, reach
        self._calls: dict[tuple[str | None, str], int] = {}
        """For each running turn, how many calls that could change anything are under way."""
        self._warned: set[str] = set()
        self._warmed: set[Store] = set()

    async def wrap_turn(self, context: ToolContext[Any], proceed: Callable[[], Awaitable[T]]) -> T:
        key = context.session_id, context.turn_id
        for news in await self._safely(self._begin, context) or ():
            context.tell(news)
        self._calls[key] = 0
        try:
            return await proceed()
        finally:
            self._calls.pop(key, None)
            await self._safely(self._close, context)

    async def wrap_tool(
        self, call: ToolCall, context: ToolContext[Any], proceed: Callable[[ToolCall], Awaitable[T]]
    ) -> T:
        key = context.session_id, context.turn_id
        # A sub-agent's calls are within the call that started it.
        names = self._reach(call) if key in self._calls else []
        if names == []:
            return await proceed(call)
        self._calls[key] += names is None
        try:
            await self._safely(self._before, context, names, can_stop=True)
            return await proceed(call)
        finally:
            if names:
                await self._safely(self._after, context, names)
            elif key in self._calls:
                self._calls[key] -= 1
                # The sooner it looks again, the less of the user's own work it takes for the
                # turn's. But in a large folder it looks only once, at the end.
                is_busy = self._calls[key] or self._jobs.running(context.session_id)
                if not (is_busy or self._store(context.session_id).is_large):
                    await self._safely(self._close, context)

    def on_delete(self, session_ids: list[str]) -> None:
        stores.forget(*session_ids)

    def changes(self, session: "Session", since: str | None = None) -> list[FileChange]:
        """What `undo` would take back."""
        with self._opened(session) as (store, record):
            changes, _ = _merged(_chosen(record, session, since))
            for name, states in changes.items():
                states[1] = store.state(name, keep=True) if states[1] == UNKNOWN else states[1]
            known = [*{s for each in changes.values() for s in each if s and s != UNKNOWN}]
            texts = dict(zip(known, map(_shown, store.contents(known)), strict=True))
        return [
            FileChange(name, *(state and texts.get(state, "[not stored]\n") for state in states))
            for name, states in sorted(changes.items())
        ]

    def undo(
        self, session: "Session", since: str | None = None, overwrite: bool | None = None
    ) -> Restored:
        """Put back the files of the last turn that changed any, or of all turns from `since` on.

        `since` is a prompt's `metadata["entry"]`. If someone else has changed one of the files, it
        raises Conflict, unless `overwrite` says what to do.
        """
        self._jobs.stop(session.id)
        with self._opened(session) as (store, record):
            if not (turns := _chosen(record, session, since)):
                return Restored()
            done, kept = _plan(store, *_merged(turns), overwrite)
            record["turns"] = [turn for turn in record["turns"] if turn not in turns]
            record["undone"] = [
                *record["undone"][-stores.KEPT_TURNS :],
                {"turns": turns, "files": done},
            ]
            news = "The user undid your changes. These files are as they were before them"
            return _carry_out(store, session, record, done, kept, news)

    def redo(self, session: "Session", overwrite: bool | None = None) -> Restored:
        """Take back the last undo. That includes what it overwrote."""
        self._jobs.stop(session.id)
        with self._opened(session) as (store, record):
            own = _turn_ids(session)
            if not (undos := [each for each in record["undone"] if each["turns"][0]["id"] in own]):
                return Restored()
            done, kept = _plan(store, undos[-1]["files"], set(), overwrite)
            record["undone"].remove(undos[-1])
            record["turns"] = sorted(record["turns"] + undos[-1]["turns"], key=lambda t: t["time"])
            news = "The user took back an undo. These files are as they were before it"
            return _carry_out(store, session, record, done, kept, news)

    # Recording

    async def _safely(
        self, work: Callable[..., T], *arguments: Any, can_stop: bool = False
    ) -> T | None:
        """A folder that cannot be snapshotted can still be worked in."""
        try:
            running = in_thread(work, *arguments)
            done = await (running if can_stop else to_the_end(running))
        except StoreError as error:
            self._warn(error)
            return None
        if can_stop:
            await checkpoint()
        return done

    def _warn(self, error: StoreError) -> None:
        if str(error) not in self._warned:
            self._warned.add(str(error))
            _log.warning("Some changes cannot be undone. %s", error)

    def _begin(self, context: ToolContext[Any]) -> list[str]:
        store = self._store(context.session_id)
        if self._reach(None) is None:
            self._warm_up(store, context.session_id)
        record = store.record(context.session_id)
        if not (record["news"] or record["open"]):
            return []
        with store.locked():
            record = store.record(context.session_id)
            news, record["news"] = record["news"], []
            _close(store, record, is_late=True)
            store.save(context.session_id, record)
        return news

    def _warm_up(self, store: Store, session_id: str | None) -> None:
        """The first snapshot is slow, so it is taken while the model thinks."""

        def work() -> None:
            with suppress(StoreError):  # The first call that needs one will say why.
                if store.is_new:
                    with store.locked():
                        store.save(session_id, store.record(session_id))
                    store.snapshot()
            stores.prune_all()

        if store not in self._warmed:
            self._warmed.add(store)
            threading.Thread(target=work, daemon=True).start()

    def _before(self, context: ToolContext[Any], names: list[str] | None) -> None:
        with (store := self._store(context.session_id)).locked():
            if (context.session_id, context.turn_id) not in self._calls:
                return  # It was cancelled while it waited for the lock.
            record = store.record(context.session_id)
            turn = _turn(record, context.turn_id)
            if names is None and record["open"]:
                return
            if names is None:
                record["open"] = context.turn_id, store.snapshot(), [*turn["files"]]
            for name in names or ():
                state = store.state(name, keep=True)
                _note(turn, name, state, UNKNOWN, is_sure=bool(record["open"]))
            store.save(context.session_id, record)

    def _after(self, context: ToolContext[Any], names: list[str]) -> None:
        with (store := self._store(context.session_id)).locked():
            record = store.record(context.session_id)
            changed = _turn(record, context.turn_id)["files"]
            for name in changed.keys() & names:
                changed[name][1] = store.state(name, keep=True)
            store.save(context.session_id, record)

    def _close(self, context: ToolContext[Any]) -> None:
        store = self._store(context.session_id)
        if store.record(context.session_id)["open"]:
            with store.locked():
                _close(store, record := store.record(context.session_id), is_late=False)
                store.save(context.session_id, record)

    @contextmanager
    def _opened(self, session: "Session") -> Iterator[tuple[Store, Record]]:
        with (store := self._store(session.id)).locked():
            record = store.record(session.id)
            if record["open"] and (session.id, record["open"][0]) not in self._calls:
                _close(store, record, is_late=True)
                store.save(session.id, record)
            yield store, record

    def _store(self, session_id: str | None) -> Store:
        return self._lasting if session_id else self._passing

    @cached_property
    def _lasting(self) -> Store:
        name = project_folder(self._folder).name
        return Store(stores.stores_folder() / name, self._folder)

    @cached_property
    def _passing(self) -> Store:
        """For sessions that are not stored themselves."""
        self._kept = tempfile.TemporaryDirectory(prefix="turnkeep-", ignore_cleanup_errors=True)
        return Store(Path(self._kept.name, "snapshots"), self._folder)


def _turn(record: Record, turn_id: str) -> Turn:
    if not (found := [turn for turn in record["turns"] if turn["id"] == turn_id]):
        found = [Turn(id=turn_id, time=time.time(), files={}, unsure=[])]
        earlier = [turn for turn in record["turns"] if turn["files"]]
        record["turns"] = [*earlier[1 - stores.KEPT_TURNS :], *found]
    return found[0]


def _note(turn: Turn, name: str, before: State, after: State, *, is_sure: bool = False) -> None:
    first, last = turn["files"].get(name, [before, before])
    if last != before and not is_sure:  # Someone changed it between two of the turn's changes.
        turn["unsure"].append(name)
    turn["files"][name] = [first, after]


def _close(store: Store, record: Record, *, is_late: bool) -> None:
    """After a crash it is late, and what the call did cannot be told from what came after."""
    if record["open"]:
        turn_id, snapshot, earlier = record["open"]
        turn, known, record["open"] = _turn(record, turn_id), {*earlier}, None
        for name, (before, after) in store.changes_since(snapshot).items():
            if name not in known:
                turn["files"].pop(name, None)  # The snapshot is older than an edit's own note.
            is_edit = turn["files"].get(name, [])[1:] == [after]
            _note(turn, name, before, after, is_sure=is_edit or store.is_large)
            turn["unsure"] += [name] * is_late


def _turn_ids(session: "Session") -> list[str]:
    return [message["metadata"]["entry"] for message in session.all_messages()]


def _chosen(record: Record, session: "Session", since: str | None) -> list[Turn]:
    """Another store may have a session with the same id, so a turn has to be this one's."""
    ids = _turn_ids(session)
    if since not in (None, ALL):
        ids = ids[ids.index(since) :] if since in ids else []
    wanted = {*ids}
    turns = [turn for turn in record["turns"] if turn["id"] in wanted and _merged([turn])[0]]
    return turns if since else turns[-1:]


def _merged(turns: Iterable[Turn]) -> tuple[Changes, set[str]]:
    whole = Turn(id="", time=0, files={}, unsure=[])
    for turn in turns:
        whole["unsure"] += turn["unsure"]
        for name, (before, after) in turn["files"].items():
            if before != after:
                _note(whole, name, before, after)
    return {name: s for name, s in whole["files"].items() if s[0] != s[1]}, {*whole["unsure"]}


def _plan(
    store: Store, changes: Changes, unsure: set[str], overwrite: bool | None
) -> tuple[Changes, list[str]]:
    """The way back from each file's present state, and the files to leave alone."""
    way_back: Changes = {}
    conflicts = []
    for name, (before, after) in sorted(changes.items()):
        if before != UNKNOWN and (now := store.state(name)) != before:
            if now != after or name in unsure:
                conflicts.append(name)
                now = store.state(name, keep=bool(overwrite))
            way_back[name] = [now, before]
    if conflicts and overwrite is None:
        raise Conflict(conflicts)
    kept = [] if overwrite else conflicts
    return {name: states for name, states in way_back.items() if name not in kept}, kept


def _carry_out(
    store: Store, session: "Session", record: Record, changes: Changes, kept: list[str], news: str
) -> Restored:
    if changes:
        record["news"].append(f"{news}: {_listed([*changes])}. Read them again before you edit.")
    store.save(session.id, record)  # First, so that what is overwritten can always be had back.
    failed = store.restore({name: states[1] for name, states in changes.items()})
    return Restored([name for name in changes if name not in failed], kept, failed)


def _shown(data: bytes) -> str:
    try:
        return decode(data).text
    except NotText:
        return f"[binary, {len(data):,} bytes]\n"


def _listed(names: list[str]) -> str:
    more = len(names) - _MAX_NAMES
    return ", ".join(names[:_MAX_NAMES]) + (f" and {more:,} more" if more > 0 else "")
