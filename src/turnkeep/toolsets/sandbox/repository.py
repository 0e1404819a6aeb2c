"""The workspace's repository as the sandbox shows it: whole, but for its credentials."""

import hashlib
import os
import re
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from turnkeep.core import paths
from turnkeep.core.errors import StoreError
from turnkeep.toolsets.git import git, joined, split

_PLAIN_SECTION = re.compile(rb"\s*\[(core|extensions|branch|remote|submodule|user)\b", re.I)
_CREDENTIALS = re.compile(rb"(?<=://)[^/\s]*@|^\s*(sshcommand|askpass|\w*proxy)\b.*", re.I | re.M)


def git_folders(workspace: Path) -> list[Path]:
    """The shared one comes last. Those of a linked worktree count only if they point back to it."""
    own = workspace / ".git"
    with suppress(OSError, ValueError):
        if own.is_file():
            linked = (workspace / own.read_text().removeprefix("gitdir:").strip()).resolve()
            points_back = (linked / (linked / "gitdir").read_text().strip()).resolve() == own
            if points_back and not linked.is_relative_to(workspace):
                return [linked, linked.parent.parent] if linked.parent.name == "worktrees" else []
    return [own] if (own / "HEAD").is_file() and not own.is_symlink() else []


def plain_configs(folders: Iterable[Path], scratch: Path) -> dict[Path, Path]:
    """Git cannot do without its config, so each is replaced by a copy that has no token."""
    copies = {}
    for config in (path for folder in folders for path in _configs(folder)):
        sections = re.split(rb"(?m)^(?=[ \t]*\[)", config.read_bytes())
        text = _CREDENTIALS.sub(b"", b"".join(filter(_PLAIN_SECTION.match, sections)))
        copies[config] = copy = scratch / hashlib.sha256(text).hexdigest()
        if not copy.exists():
            paths.write_private(copy, text)
    return copies


def _configs(folder: Path) -> Iterable[Path]:
    for inner, folders, names in os.walk(folder):
        if "HEAD" in names:
            folders[:] = {"modules"} & {*folders}
        found = (Path(inner, name) for name in {"config", "config.worktree"} & {*names})
        yield from (path for path in found if path.is_file() and not path.is_symlink())


def blind_index(workspace: Path, index: Path, hidden: set[Path], scratch: Path) -> dict[Path, Path]:
    """A copy in which hidden files count as unchanged, or `git diff` would print what they held."""
    names = sorted(str(p.relative_to(workspace)) for p in hidden if p.is_relative_to(workspace))
    if not names or not index.is_file():
        return {}
    status = index.stat()
    state = repr((status.st_ino, status.st_mtime_ns, names)).encode()
    copy = scratch / f"index-{hashlib.sha256(state).hexdigest()}"
    if not copy.exists():
        draft = shutil.copy2(index, scratch / os.urandom(8).hex())
        env = {"GIT_DIR": index.parent, "GIT_INDEX_FILE": draft, "GIT_LITERAL_PATHSPECS": "1"}
        with suppress(StoreError):
            tracked = split(git(workspace, "ls-files", "-z", "--", *names, input=b"", **env))
            marking = "update-index", "--assume-unchanged", "-z", "--stdin"
            git(workspace, *marking, input=joined(tracked), **env)
        os.utime(draft, ns=(status.st_atime_ns, status.st_mtime_ns))  # Git compares files to it.
        Path(draft).replace(copy)
    return {index: copy}
