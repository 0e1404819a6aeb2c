"""Writing a prompt in the user's own editor."""

import asyncio
import os
import shlex
import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from textual.app import App, SuspendNotSupported

from turnkeep import ConfigError
from turnkeep.core.inputs import decode_named, read_named_file
from turnkeep.util.limits import MAX_PROMPT_BYTES


async def edit(app: App[Any], text: str) -> str:
    is_posix = os.name == "posix"
    editor = (
        os.environ.get("VISUAL") or os.environ.get("EDITOR") or ("vi" if is_posix else "notepad")
    )
    path = Path(tempfile.mkdtemp(prefix="turnkeep-"), "prompt.md")
    with ExitStack() as cleanup:
        cleanup.callback(shutil.rmtree, path.parent, ignore_errors=True)
        path.write_text(text, "utf-8")
        try:
            # The batch holds back drawing, so a reply goes on arriving behind the editor.
            with app.batch_update(), app.suspend():
                problem = await _run(editor, path, is_posix)
        except SuspendNotSupported:
            problem = "This terminal cannot be handed to an editor."
        if problem:
            raise ConfigError(problem)
        try:
            saved = decode_named(read_named_file(path, MAX_PROMPT_BYTES), path)
        except ConfigError:
            cleanup.pop_all()  # The error names the file, which is the only copy of their work.
            raise
    return saved.text.replace("\r\n", "\n").rstrip()


async def _run(editor: str, path: Path, is_posix: bool) -> str | None:
    """What went wrong, if anything. Were it raised, Textual would not take the terminal back."""
    try:
        process = await asyncio.create_subprocess_exec(*shlex.split(editor, posix=is_posix), path)
    except (OSError, ValueError):
        return f"Cannot start the editor {editor!r}. Set EDITOR to one that is installed."
    status = await process.wait()
    return f"The editor ended with status {status}, so the prompt is unchanged." if status else None
