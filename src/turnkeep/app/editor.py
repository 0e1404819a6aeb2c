"""Writing a prompt in the user's own editor."""

import asyncio
import os
import shlex
import tempfile
from pathlib import Path
from typing import Any

from textual.app import App, SuspendNotSupported

from turnkeep import ConfigError


async def edit(app: App[Any], text: str) -> str:
    is_posix = os.name == "posix"
    editor = (
        os.environ.get("VISUAL") or os.environ.get("EDITOR") or ("vi" if is_posix else "notepad")
    )
    with tempfile.TemporaryDirectory(prefix="turnkeep-") as folder:
        path = Path(folder, "prompt.md")
        path.write_text(text, "utf-8")
        try:
            # The batch holds back drawing, so a reply goes on arriving behind the editor.
            with app.batch_update(), app.suspend():
                problem = await _run(editor, path, is_posix)
        except SuspendNotSupported:
            problem = "This terminal cannot be handed to an editor."
        if problem:
            raise ConfigError(problem)
        return path.read_text("utf-8-sig", errors="replace").rstrip()


async def _run(editor: str, path: Path, is_posix: bool) -> str | None:
    """What went wrong, if anything. Were it raised, Textual would not take the terminal back."""
    try:
        process = await asyncio.create_subprocess_exec(*shlex.split(editor, posix=is_posix), path)
    except (OSError, ValueError):
        return f"Cannot start the editor {editor!r}. Set EDITOR to one that is installed."
    status = await process.wait()
    return f"The editor ended with status {status}, so the prompt is unchanged." if status else None
