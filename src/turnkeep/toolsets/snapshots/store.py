"""A private git store of one folder's files, and beside it each session's record of changes.

It has no commits. Its index is the folder as last seen, and records name the blobs that they need.
"""

import hashlib
import io
import json
import os
import re
import shutil
import stat
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, TypedDict

from turnkeep.core import paths
from turnkeep.core.errors import StoreError
from turnkeep.core.secret_files import SecretFiles, holds_secrets, own_paths
from turnkeep.toolsets import files
from turnkeep.toolsets.git import git, joined, repository_root, split
from turnkeep.util.limits import MIB

State = str | None
"""A file's git mode and blob id, or None where there is no file."""
UNKNOWN = "unknown"
"""The state of what cannot be stored, or was not seen."""
Changes = dict[str, list[State]]
"""By name, the state before and the state after."""

KEPT_DAYS, KEPT_TURNS = 30, 100
_DAY = 86_400
_MAX_NEW_FILES, _MAX_NEW_BYTES = 200_000, 2048 * MIB
_LARGE_INDEX_BYTES = MIB
_LINK, _PROGRAM, _PLAIN = "120000", "100755", "100644"
_EMPTY_BLOB = "e69de29bb2d1d6434b8b29ae775ad8c2e48c5391"
_CONFIG = "[core]\n\tlooseCompression = 1\n[gc]\n\tauto = 0\n"
# Whatever .gitattributes says, the bytes are stored as they are.
_ATTRIBUTES = "* -text -filter -ident -working-tree-encoding\n"
_STATUS = "status --porcelain -z -uall --ignored=matching --no-renames --ignore-submodules=all"
_UNSTAGED = re.compile(rb"\0.([^ ]) ([^\0]*)")


class Snapshot(NamedTuple):
    tree: str
    skipped: list[str]
    """What was there and is not in the tree. A folder's name ends in a slash."""


class Turn(TypedDict):
    id: str
    time: float
    files: Changes
    unsure: list[str]
    """Files that someone else may have changed as well."""


class Undo(TypedDict):
    turns: list[Turn]
    files: Changes


class Record(TypedDict):
    turns: list[Turn]
    undone: list[Undo]
    open: tuple[str, Snapshot, list[str]] | None
    """While a call may be changing anything: its turn, the folder before, and the files so far."""
    news: list[str]
    """What the model has yet to be told."""


def stores_folder() -> Path:
    return paths.data_folder() / "snapshots"


class Store:
    """Whoever changes a record, or needs a blob to stay, holds `locked`."""

    def __init__(self, place: Path, folder: Path) -> None:
        self.place, self.folder = place, folder
        self._has_read_ignores = False
        # A file lock is polled, which is slow when a reply's many calls all wait for it.
        self._locks = {"records": threading.Lock(), "index": threading.Lock()}

    @contextmanager
    def locked(self, part: str = "records") -> Iterator[None]:
        """The index has a lock of its own, so that an edit need not wait for the first snapshot."""
        from filelock import FileLock

        try:
            self.place.parent.parent.mkdir(0o700, parents=True, exist_ok=True)
            self.place.parent.mkdir(0o700, exist_ok=True)
            with self._locks[part], FileLock(f"{self.place}.{part}.lock"):
                yield
        except OSError as error:
            raise StoreError(f"Cannot use the snapshots in {self.place}: {error}.") from None

    @property
    def is_new(self) -> bool:
        return not (self.place / "index").exists()

    @property
    def is_large(self) -> bool:
        return not self.is_new and (self.place / "index").stat().st_size > _LARGE_INDEX_BYTES

    def record(self, session_id: str | None) -> Record:
        return _read(self._record_file(session_id))

    def save(self, session_id: str | None, record: Record) -> None:
        self._create()
        paths.write_private(self._record_file(session_id), json.dumps(record).encode())

    def snapshot(self) -> Snapshot:
        with self.locked("index"):
            self._create()
            (self.place / "index.lock").unlink(missing_ok=True)  # Git's own, left by a crash.
            return self._snapshot()

    def _snapshot(self) -> Snapshot:
        forced = [] if self._has_read_ignores else self._read_ignores()
        opened: set[str] = set()
        while True:
            listed = _UNSTAGED.findall(b"\0" + self._git(*_STATUS.split()))
            found = {os.fsdecode(name): code for code, name in listed}
            nested = {n for n, code in found.items() if code == b"?" and n[-1] == "/"} - opened
            if not nested:
                break
            # Git looks into a repository within the folder once the index has a name in there.
            entries = (f"{_PLAIN} {_EMPTY_BLOB}\t{name}.turnkeep" for name in nested)
            self._git("update-index", "-z", "--index-info", input=joined(entries))
            opened |= nested
        changed = [name for name, code in found.items() if code not in b"!D"] + forced
        stored = self._storable(changed)
        if gone := found.keys() - {*stored} - {n for n, code in found.items() if code in b"!?"}:
            self._git("update-index", "--force-remove", "-z", "--stdin", input=joined(gone))
        if stored:
            adding = "update-index", "--add", "--remove", "--replace", "-z", "--stdin"
            self._git(*adding, input=joined(sorted(stored)))
        skipped = {name for name, code in found.items() if code != b"D"} - {*stored}
        return Snapshot(self._git("write-tree").decode().strip(), sorted(skipped))

    def changes_since(self, earlier: Snapshot) -> Changes:
        (tree, skipped), now = earlier, self.snapshot()
        if tree == now.tree:
            return {}
        rows = split(self._git("diff-tree", "-r", "-z", "--no-renames", tree, now.tree))
        changes: Changes = {}
        were_there = {*skipped}
        for row, name in zip(rows[::2], rows[1::2], strict=True):
            old_mode, new_mode, old, new, kind = row[1:].split()
            # An ignored file is not new just because the ignore rules changed.
            if kind != "A" or were_there.isdisjoint([name, *(f"{p}/" for p in Path(name).parents)]):
                before = None if kind == "A" else f"{old_mode} {old}"
                changes[name] = [before, None if kind == "D" else f"{new_mode} {new}"]
        return changes

    def state(self, name: str, *, keep: bool = False) -> State:
        """Of the file as it is now. With `keep`, it can be restored later."""
        path = self.folder / name
        try:
            if Path(os.path.realpath(path.parent)) != path.parent:
                return None
            mode = path.lstat().st_mode
            if stat.S_ISDIR(mode):
                return None
            is_link = stat.S_ISLNK(mode)
            data = os.fsencode(os.readlink(path)) if is_link else files.read_bytes(path)  # noqa: PTH115
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValueError):
            return UNKNOWN
        if keep:
            self._create()
            self._git("hash-object", "-w", "--no-filters", "--stdin", input=data)
        blob = hashlib.sha1(b"blob %d\0%b" % (len(data), data), usedforsecurity=False).hexdigest()
        return f"{_LINK if is_link else _PROGRAM if mode & 0o100 else _PLAIN} {blob}"

    def contents(self, states: list[str]) -> Iterator[bytes]:
        for start in range(0, len(states), 32):
            ids = [state[7:] for state in states[start : start + 32]]
            printed = io.BytesIO(self._git("cat-file", "--batch", input="\n".join(ids).encode()))
            for _ in ids:
                if not (size := printed.readline().split()[-1]).isdigit():
                    raise StoreError(f"A file's content is missing from {self.place}.")
                yield printed.read(int(size) + 1)[:-1]

    def restore(self, wanted: dict[str, State]) -> dict[str, str]:
        """By name, why a file could not be restored."""
        failed, written = {}, {name: state for name, state in wanted.items() if state}
        for name in wanted.keys() - written.keys():  # First, since one may be in a folder's way.
            try:
                (self.folder / name).unlink(missing_ok=True)
            except OSError as error:
                failed[name] = str(error.strerror)
            with suppress(OSError):
                for parent in Path(name).parents[:-1]:
                    (self.folder / parent).rmdir()
        for name, data in zip(written, self.contents([*written.values()]), strict=True):
            try:
                _put(self.folder / name, written[name][:6], data)
            except (OSError, ValueError) as error:
                failed[name] = str(getattr(error, "strerror", error)).partition(". ")[0]
        return failed

    def prune(self) -> None:
        """Drop old turns, then the content that no record needs, or all of it if none is left."""
        oldest, needed = time.time() - KEPT_DAYS * _DAY, set[str]()
        for file in self.place.glob("sessions/*.json"):
            if file.stat().st_mtime < oldest:
                file.unlink()
                continue
            record = _read(file)
            if any(turn["time"] < oldest for turn in record["turns"]):
                record["turns"] = [turn for turn in record["turns"] if turn["time"] >= oldest]
                paths.write_private(file, json.dumps(record).encode())
            needed.update(re.findall(r"\b[0-9a-f]{40}\b", json.dumps(record)))
        if not any(self.place.glob("sessions/*.json")):
            shutil.rmtree(self.place)
            return
        asked = "\n".join(needed).encode()
        rows = [
            row.split() for row in self._git("cat-file", "--batch-check", input=asked).splitlines()
        ]
        modes = {b"blob": b"100644", b"tree": b"040000"}
        entries = (
            b"%b %b %b\t%b\n" % (modes[r[1]], r[1], r[0], r[0]) for r in rows if r[1] in modes
        )
        self._git(
            "prune", "--expire=now", self._git("mktree", input=b"".join(entries)).decode().strip()
        )
        (self.place / "pruned").touch()

    def _git(self, *arguments: str, input: bytes = b"") -> bytes:
        env = {"GIT_DIR": self.place, "GIT_WORK_TREE": self.folder}
        return git(self.folder, *arguments, input=input, **env)

    def _record_file(self, session_id: str | None) -> Path:
        return self.place / "sessions" / _record_name(session_id)

    def _create(self) -> None:
        if not (self.place / "pruned").exists():
            self._has_read_ignores = False
            git(self.folder, "init", "--quiet", "--bare", "--template=", str(self.place))
            with (self.place / "config").open("a") as config:
                config.write(_CONFIG)
            paths.write_private(self.place / "info/attributes", _ATTRIBUTES.encode())
            (self.place / "pruned").touch()

    def _read_ignores(self) -> list[str]:
        """Take over the repository's other ignore rules. Gives what it tracks in spite of them."""
        root, lines = repository_root(self.folder), list[bytes]()
        above = [each / ".gitignore" for each in self.folder.parents if each.is_relative_to(root)]
        # A repository of dotfiles ignores all else in the home folder.
        for file in [root / ".git/info/exclude", *reversed(above)] * (root != Path.home()):
            with suppress(OSError, ValueError):
                found = files.read_bytes(file.resolve()).splitlines()
                lines += (n for n in found if root == self.folder or b"/" not in n.rstrip(b"/"))
        paths.write_private(self.place / "info/exclude", b"\n".join(lines))
        self._has_read_ignores = True
        with suppress(StoreError):
            return split(git(self.folder, "ls-files", "-z", "-ci", "--exclude-standard"))
        return []

    def _storable(self, names: list[str]) -> list[str]:
        too_much = f"{self.folder} has too much that is not ignored. Add to its .gitignore."
        if len(names) > _MAX_NEW_FILES:
            raise StoreError(too_much)
        secrets, stored, total = SecretFiles(own_paths()), [], 0
        for folder, own in _by_folder(names).items():
            secret = secrets.named_in(f"{self.folder}/{folder}", own)
            for name in (folder + each for each in own if each not in secret):
                with suppress(OSError):
                    status = os.lstat(path := f"{self.folder}/{name}")
                    is_plain = stat.S_ISREG(status.st_mode) and os.access(path, os.R_OK)
                    is_fit = is_plain and status.st_size <= files.MAX_FILE_BYTES
                    is_fit = is_fit and not (status.st_nlink > 1 and Path(path) in secrets)
                    if is_fit or stat.S_ISLNK(status.st_mode):
                        stored.append(name)
                        total += status.st_size
        if total > _MAX_NEW_BYTES:
            raise StoreError(too_much)
        return stored


def forget(*session_ids: str) -> None:
    """Remove the snapshots of deleted sessions, in every folder that they worked in."""
    names = {*map(_record_name, session_ids)}
    records = [file for file in stores_folder().glob("*/sessions/*.json") if file.name in names]
    for place in {file.parents[1] for file in records}:
        with (store := Store(place, place)).locked(), store.locked("index"):
            for file in (each for each in records if each.parents[1] == place):
                file.unlink(missing_ok=True)
            store.prune()


def prune_all() -> None:
    """Each store once a day, those of folders that are gone too."""
    for mark in stores_folder().glob("*/pruned"):
        with suppress(OSError, StoreError):
            if time.time() - mark.stat().st_mtime > _DAY:
                with (store := Store(mark.parent, mark.parent)).locked(), store.locked("index"):
                    store.prune()


def _record_name(session_id: str | None) -> str:
    return f"{hashlib.sha256((session_id or '').encode()).hexdigest()[:32]}.json"


def _read(file: Path) -> Record:
    record = Record(turns=[], undone=[], open=None, news=[])
    with suppress(FileNotFoundError, ValueError):  # A power cut can leave it empty.
        record = json.loads(file.read_bytes())
    return record


def _by_folder(names: Iterable[str]) -> dict[str, list[str]]:
    grouped: dict[str, list[str]] = {}
    for name in names:
        cut = name.rfind("/") + 1
        grouped.setdefault(name[:cut], []).append(name[cut:])
    return grouped


def _put(path: Path, mode: str, data: bytes) -> None:
    if Path(os.path.realpath(path.parent)) != path.parent:
        raise ValueError("a link has taken its folder's place")
    if path.is_symlink() or (mode == _LINK and path.is_file()):
        path.unlink()
    elif path.is_dir():
        path.rmdir()
    if mode == _LINK:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(os.fsdecode(data))
        return
    files.write_bytes(path, data, 0o600 if holds_secrets(path) else 0o666)
    rights = stat.S_IMODE(path.stat().st_mode)
    if bool(rights & 0o100) != (mode == _PROGRAM):
        path.chmod(rights | (rights & 0o444) >> 2 if mode == _PROGRAM else rights & ~0o111)
