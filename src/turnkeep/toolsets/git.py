"""Running git for our own ends, where neither the user's settings nor a hook has a say."""

import os
import subprocess
from collections.abc import Iterable
from pathlib import Path

from turnkeep.core.errors import StoreError
from turnkeep.toolsets.environment import trusted_program

_SETTINGS = ("core.fsmonitor=false", f"core.hooksPath={os.devnull}", "core.splitIndex=false")


def git(folder: Path, *arguments: str, input: bytes = b"", **env: str | Path) -> bytes:
    """What it printed. Raises StoreError."""
    if not (program := trusted_program("git", folder)):
        raise StoreError("Undo needs git, which is not installed.")
    done = subprocess.run(
        [program, *(word for each in _SETTINGS for word in ("-c", each)), *arguments],
        cwd=folder,
        input=input,
        capture_output=True,
        start_new_session=True,  # Ctrl+C is for the turn, which still has to record its changes.
        env={
            **{name: value for name, value in os.environ.items() if not name.startswith("GIT_")},
            "GIT_CONFIG_GLOBAL": os.devnull,
            "GIT_CONFIG_NOSYSTEM": "1",
            **{name: str(value) for name, value in env.items()},
        },
    )
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip()[-300:]
        raise StoreError(f"git {arguments[0]} failed: {said}")
    return done.stdout


def joined(names: Iterable[str]) -> bytes:
    return b"".join(os.fsencode(name) + b"\0" for name in names)


def split(printed: bytes) -> list[str]:
    return os.fsdecode(printed).split("\0")[:-1]


def repository_root(folder: Path) -> Path:
    """The folder itself if it is in no repository."""
    for each in (folder, *folder.parents):
        if os.path.isfile(each / ".git") or os.path.isfile(each / ".git/HEAD"):  # noqa: PTH113
            return each
    return folder
