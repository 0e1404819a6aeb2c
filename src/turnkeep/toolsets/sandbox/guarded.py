"""Which files a sandboxed command must not read, and which it must not change."""

import os
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from turnkeep.core.secret_files import SecretFiles, own_paths
from turnkeep.toolsets.permissions import Permissions, Rule

PROTECTED = frozenset(
    [
        ".git",
        ".hg",
        ".gitconfig",
        ".gitmodules",
        ".githooks",
        ".husky",
        ".pre-commit-config.yaml",
        ".mcp.json",
        ".envrc",
        ".claude",
        ".codex",
        ".cursor",
        ".gemini",
        ".opencode",
        "opencode.json",
        ".vscode",
        ".idea",
        ".zed",
        ".devcontainer",
        ".bashrc",
        ".bash_profile",
        ".profile",
        ".zshrc",
        ".zshenv",
        ".zprofile",
    ]
)
"""Files and folders that decide what runs later, outside any sandbox."""

# These act as soon as they appear.
_RESERVED = (".git", ".mcp.json", ".claude", ".vscode")
# A package's cacert.pem or credentials.json is not the user's secret, and the package needs it.
_NOT_SEARCHED = {".git", "node_modules", "site-packages", "__pycache__"}
_CLOCK_TICK_NS = 50_000_000


class _Listing(NamedTuple):
    changed: tuple[int, int] | None
    folders: list[str]
    hidden: list[str]
    frozen: list[str]
    inodes: dict[str, int]


class GuardedFiles:
    """It is asked before each command, so it lists again only the folders that have changed."""

    def __init__(self, workspace: Path, permissions: Permissions) -> None:
        self._root = f"{workspace}/"
        self._unread, self._unedited = permissions.denying("read"), permissions.denying("edit")
        self._listings: dict[str, _Listing] = {}

    def under(self, trees: list[Path], tops: list[Path]) -> tuple[set[Path], set[Path]]:
        """The real paths to hide, and those to make read-only. In `tops` it does not go deeper."""
        secrets, hidden, frozen = SecretFiles(own_paths()), set[str](), set[str]()
        listings, waiting = dict[str, _Listing](), [*map(str, trees)]
        shallow = {*map(str, tops)} - {*waiting}
        waiting += shallow
        while waiting:
            folder = waiting.pop()
            try:
                listings[folder] = listing = self._listing(folder, secrets)
            except PermissionError:  # A command could open it up again.
                hidden.add(folder)
            except OSError:
                pass
            else:
                waiting += () if folder in shallow else listing.folders
                hidden.update(listing.hidden)
                frozen.update(listing.frozen)
        self._listings = listings
        hidden.update(_other_links(hidden, listings))
        return _real(hidden), _real(frozen)

    def _listing(self, folder: str, secrets: SecretFiles) -> _Listing:
        status = os.stat(folder)  # noqa: PTH116
        changed = status.st_ino, status.st_ctime_ns
        if (known := self._listings.get(folder)) and known.changed == changed:
            return known
        # A second change within one tick of the file system's clock would go unseen.
        tick = _CLOCK_TICK_NS if status.st_ctime_ns % 10**9 else 2 * 10**9
        is_settled = time.time_ns() - status.st_ctime_ns > tick
        entries = [*os.scandir(folder)]
        inodes = {e.name: e.inode() for e in entries if not e.is_dir(follow_symlinks=False)}
        hidden = [f"{folder}/{name}" for name in secrets.named_in(folder, inodes)]
        hidden += self._denied(self._unread, entries)
        frozen = [e.path for e in entries if e.name.casefold() in PROTECTED]
        frozen += self._denied(self._unedited, entries)
        inner = (e for e in entries if e.name not in inodes and e.name not in _NOT_SEARCHED)
        folders = [e.path for e in inner if e.path not in hidden]
        return _Listing(changed if is_settled else None, folders, hidden, frozen, inodes)

    def _denied(self, rules: list[Rule], entries: list[os.DirEntry[str]]) -> list[str]:
        return [
            entry.path
            for rule in rules
            for entry in entries
            if rule.covers_path(entry.path + "/" * entry.is_dir(), self._root, any_case=True)
        ]


def _other_links(hidden: set[str], listings: dict[str, _Listing]) -> list[str]:
    shared = set()
    for path in hidden:
        with suppress(OSError):
            status = Path(path).stat()
            if status.st_nlink > 1 and stat.S_ISREG(status.st_mode):
                shared.add(status.st_ino)
    return [
        f"{folder}/{name}"
        for folder, listing in (listings.items() if shared else ())
        for name, inode in listing.inodes.items()
        if inode in shared
    ]


def _real(paths: set[str]) -> set[Path]:
    return {Path(each) for each in map(os.path.realpath, paths) if os.path.exists(each)}  # noqa: PTH110


@contextmanager
def reserved(workspace: Path) -> Iterator[None]:
    """Only what exists can be made read-only, so an empty folder holds each missing name.

    It is known by its date, 1970, and whichever command unlocks it last removes it.
    """
    import fcntl

    held: dict[Path, int] = {}
    links = {path: path.readlink() for name in PROTECTED if (path := workspace / name).is_symlink()}
    try:
        for path in (workspace / name for name in _RESERVED):
            with suppress(OSError):  # Where we cannot write, neither can the command.
                while path not in held:
                    if not os.path.lexists(path):
                        path.mkdir(exist_ok=True)
                        os.utime(path, (0, 0))
                    if path.lstat().st_mtime:
                        break
                    held[path] = os.open(path, os.O_DIRECTORY | os.O_NOFOLLOW)
                    fcntl.flock(held[path], fcntl.LOCK_SH)
                    if not os.fstat(held[path]).st_nlink:  # It was removed meanwhile.
                        os.close(held.pop(path))
        yield
    finally:
        for path, descriptor in held.items():
            with suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                path.rmdir()
            os.close(descriptor)
        for path, target in links.items():  # Nothing can be mounted on a link, so it is put back.
            with suppress(OSError):
                if not (path.is_symlink() and path.readlink() == target):
                    if os.path.lexists(path):
                        path.rename(f"{path}.blocked-{os.urandom(4).hex()}")
                    path.symlink_to(target)


def clear_reserved(workspace: Path) -> None:
    """Those that a killed turnkeep left behind."""
    with suppress(OSError):
        if any(e.name in _RESERVED and not e.stat().st_mtime for e in [*os.scandir(workspace)]):
            with reserved(workspace):
                pass
