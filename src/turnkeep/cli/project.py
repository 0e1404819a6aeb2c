"""Whether plain `turnkeep` takes the current folder as its workspace."""

import os
from pathlib import Path

import click

from turnkeep.core import paths
from turnkeep.util.text import printable

_MARKS = ".git .hg .jj AGENTS.md CLAUDE.md pyproject.toml package.json Cargo.toml go.mod Makefile"


def wants_this_folder() -> bool:
    """In a project it asks, and only the first time."""
    folder, home = Path.cwd(), Path.home().resolve()
    within = (each for each in (folder, *folder.parents) if not home.is_relative_to(each))
    if not any(os.path.lexists(each / mark) for each in within for mark in _MARKS.split()):
        return False
    answer = paths.project_folder(folder) / "workspace"
    if not answer.exists():
        question = f"Let the model read {folder}, and ask you to change it or run commands in it?"
        is_wanted = click.confirm(printable(question), default=True, err=True)
        paths.write_private(answer, b"yes\n" if is_wanted else b"no\n")
    return answer.read_bytes().strip() == b"yes"
