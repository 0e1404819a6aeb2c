"""A folder, and the six tools that work in it."""

import json
import os
import sys
import threading
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from turnkeep.agent.tools import Tool, ToolContext, ToolError
from turnkeep.core import paths
from turnkeep.core.attachments import Attachment
from turnkeep.core.errors import ConfigError
from turnkeep.core.jsonio import Json
from turnkeep.core.messages import ToolCall
from turnkeep.toolsets.shell import DEFAULT_SECONDS, run_program, run_shell
from turnkeep.toolsets.workspace import files, texts

SOURCE = "workspace"
"""The `source` of each system fragment that a workspace gives."""
READ_ONLY = "Read-only mode is on, so the call did not run. Say what you would change instead."

_SEARCH_PROGRAM = Path(__file__).with_name("search.py")
_MEDIA_SUFFIXES = (".png", ".jpg", ".jpeg", ".gif", ".webp", ".pdf")
_SEARCH_SECONDS = 30.0
_MAX_NOTES_CHARACTERS = 200_000
_REMEMBERED_READS = 100_000


class _Change(NamedTuple):
    path: Path
    before: str | None
    after: str


class Workspace:
    """Give its `tools` and `system` to an Agent. While `read_only`, nothing is changed or run."""

    def __init__(self, folder: str | os.PathLike[str], read_only: bool = False) -> None:
        self.folder = Path(os.path.realpath(paths.expanded(folder)))
        if not os.fspath(folder) or not self.folder.is_dir():
            raise ConfigError(f"The workspace {os.fspath(folder)!r} is not a folder.")
        self.read_only = read_only
        self._seen: dict[tuple[str | None, Path], int] = {}
        self._lock = threading.RLock()
        guarded = partial(Tool, sequential=True, approval=lambda _: not self.read_only)
        # The same six in read-only mode, so that switching it keeps the prompt cache.
        self.tools = [
            Tool(self._read, name="read"),
            Tool(self._list, name="list"),
            Tool(self._grep, name="grep"),
            guarded(self._edit, name="edit"),
            guarded(self._write, name="write"),
            guarded(self._shell, name="shell"),
        ]

    def __repr__(self) -> str:
        return f"Workspace({str(self.folder)!r}, read_only={self.read_only})"

    @property
    def system(self) -> list[Json]:
        """Fragments for the system prompt: where the model works, and the folder's AGENTS.md."""
        place = (
            f"You work in the folder {self.folder}, and paths are relative to it. Explore with "
            "list, grep and read. Read a file before you edit or replace it. The user may deny an "
            "edit or a command: do not then try to get the same effect in another way."
        )
        notes = self._notes()
        fragments = [{"text": place, "source": SOURCE}]
        if notes.strip():
            text = f"The folder's AGENTS.md says:\n\n{notes.strip()}"
            fragments.append({"text": text, "source": SOURCE, "path": "AGENTS.md"})
        return fragments

    def preview(self, call: ToolCall) -> str | None:
        """The diff or the command of a call, not yet made printable. None if it has neither."""
        tool = next((tool for tool in self.tools if tool.name == call.name), None)
        if tool is None or not tool.sequential:
            return None
        try:
            # The arguments as the tool itself would get them.
            bound = tool.bind(call, ToolContext(None, None, call.call_id))
            assert isinstance(bound, partial)
            given = {key: value for key, value in bound.keywords.items() if key != "context"}
            if call.name == "shell":
                return str(given["command"])
            change = self._plan(**given)
        except ToolError:
            return None
        return texts.diff(self._name(change.path), change.before, change.after)

    # The tools. Their docstrings are what the model is told.

    def _read(
        self,
        context: ToolContext[Any],
        path: str,
        offset: Annotated[int, Field(ge=0)] = 1,
        limit: Annotated[int, Field(ge=1)] = 2000,
    ) -> str | Attachment:
        """Read a text file, an image or a PDF. Each line of text comes after its number and a tab.

        Args:
            offset: The first line to show.
            limit: How many lines to show.
        """
        with files.explained(path):
            found = files.inside(self.folder, path)
            if found.suffix.lower() in _MEDIA_SUFFIXES:
                return Attachment(found.name, files.read_bytes(found))
            text = files.read_text(found)
        shown = texts.page(text, max(offset, 1), limit)
        self._remember(context, found, text)
        return shown

    async def _list(self, path: str = ".", glob: str = "") -> str:
        """List a folder, without what .gitignore leaves out.

        Args:
            glob: Find the files that match at any depth instead, such as *.py or src/**/test_*.
        """
        return await self._search(path, glob=glob) or "[nothing found]"

    async def _grep(
        self, pattern: str, path: str = ".", glob: str = "", ignore_case: bool = False
    ) -> str:
        """Find the lines that match, in the text files that .gitignore does not leave out.

        Args:
            pattern: A Python regular expression.
            path: A folder or a file.
            glob: Search only files that match, such as *.py.
        """
        pattern = f"(?i){pattern}" if ignore_case else pattern
        return await self._search(path, glob=glob, pattern=pattern) or "[no match]"

    def _edit(
        self,
        context: ToolContext[Any],
        path: str,
        old_text: str,
        new_text: str,
        replace_all: bool = False,
    ) -> str:
        """Replace a piece of text in a file that you have read.

        Args:
            old_text: Exactly as in the file, without line numbers. It must occur only once.
            replace_all: Replace every occurrence instead.
        """
        return self._apply(
            context, path, old_text=old_text, new_text=new_text, replace_all=replace_all
        )

    def _write(self, context: ToolContext[Any], path: str, content: str) -> str:
        """Make a file, with any folders that it needs, or replace one that you have read."""
        return self._apply(context, path, content=content)

    async def _shell(
        self, command: str, timeout: Annotated[float, Field(gt=0, le=3600)] = DEFAULT_SECONDS
    ) -> str:
        """Run a command in a new shell in the folder, with no input. Background jobs end with it.

        Args:
            timeout: Seconds after which it is stopped.
        """
        self._check_writable()
        result = await run_shell(command, self.folder, timeout)
        if result.status != 0:
            raise ToolError(str(result))
        return str(result)

    # What they share

    def _name(self, path: Path) -> str:
        return path.relative_to(self.folder).as_posix()

    def _check_writable(self) -> None:
        if self.read_only:
            raise ToolError(READ_ONLY)

    async def _search(self, path: str, **query: str) -> str:
        with files.explained(path):
            (start := files.inside(self.folder, path)).stat()
        where = {"root": str(self.folder), "start": self._name(start)}
        argument = json.dumps({**where, **query, "max_bytes": files.MAX_FILE_BYTES})
        # It starts outside the folder, so that no module in there is ever imported.
        program = [sys.executable, "-P", "-W", "ignore", str(_SEARCH_PROGRAM), argument]
        result = await run_program(program, _SEARCH_PROGRAM.parent, _SEARCH_SECONDS)
        if result.status is None:
            raise ToolError("The search took too long. Narrow it, or simplify the pattern.")
        if result.status:
            raise ToolError(result.output)
        return result.output.removesuffix("\n")

    def _plan(
        self,
        path: str,
        content: str | None = None,
        old_text: str = "",
        new_text: str = "",
        replace_all: bool = False,
    ) -> _Change:
        with files.explained(path):
            found = files.inside(self.folder, path)
            if ".git" in self._name(found).lower().split("/"):
                raise ValueError("git runs what is written in .git, so it is left alone")
            if path.endswith("/"):
                raise ValueError("that names a folder. Write a file in it, and it is made too")
            if content is None:
                text = files.read_text(found)
                after = texts.edited(text, old_text, new_text, everywhere=replace_all)
                return _Change(found, text, after)
            before = files.read_text(found) if found.exists() else None
            return _Change(found, before, texts.rewritten(before, content))

    def _apply(self, context: ToolContext[Any], path: str, **how: Any) -> str:
        self._check_writable()
        with self._lock, files.explained(path):
            change = self._plan(path, **how)
            seen = self._seen.get((context.session_id, change.path))
            if change.before is not None and seen != hash(change.before):
                cause = "has not been read yet" if seen is None else "changed since it was read"
                raise ToolError(f"{path} {cause}, so it was left alone. Read it, then try again.")
            files.write_text(change.path, change.after)
            self._remember(context, change.path, change.after)
        return f"{'Created' if change.before is None else 'Changed'} {self._name(change.path)}."

    def _remember(self, context: ToolContext[Any], path: Path, text: str) -> None:
        """By session, since what one conversation has read says nothing of another."""
        with self._lock:
            self._seen[context.session_id, path] = hash(text)
            if len(self._seen) > _REMEMBERED_READS:
                del self._seen[next(iter(self._seen))]

    def _notes(self) -> str:
        try:
            with files.explained("AGENTS.md"):
                found = [each for each in self.folder.iterdir() if each.name.lower() == "agents.md"]
                if not found:
                    return ""
                notes = texts.plain(files.read_text(files.inside(self.folder, min(found).name)))
                if len(notes) > _MAX_NOTES_CHARACTERS:
                    raise ValueError(f"it is over {_MAX_NOTES_CHARACTERS:,} characters")
                return notes
        except ToolError as error:
            advice = f"Make it a UTF-8 text file in {self.folder}, or remove it."
            raise ConfigError(f"{error} {advice}") from None
