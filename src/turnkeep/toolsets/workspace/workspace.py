"""A folder, and the six tools that work in it."""

import hashlib
import os
import tempfile
import threading
from collections import deque
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from turnkeep.core import paths
from turnkeep.core.attachments import Attachment
from turnkeep.core.errors import ConfigError
from turnkeep.core.inputs import decode_named
from turnkeep.core.messages import ToolCall
from turnkeep.core.secret_files import holds_secrets, own_paths
from turnkeep.core.secrets import REDACTED
from turnkeep.tools.tool import Tool, ToolContext, ToolError
from turnkeep.toolsets.output import Redact
from turnkeep.toolsets.shell import DEFAULT_SECONDS, run_shell
from turnkeep.toolsets.workspace import files, findings, texts
from turnkeep.util.decoding import decode
from turnkeep.util.jsonio import Json
from turnkeep.util.threads import in_thread

SOURCE = "workspace"
"""The `source` of each system fragment that a workspace gives."""
READ_ONLY = "Read-only mode is on, so the call did not run. Say what you would change instead."

_MEDIA_SUFFIXES = (".png", ".jpg", ".jpeg", ".gif", ".webp", ".pdf")
_SEARCH_SECONDS = 30.0
_MAX_NOTES_CHARACTERS = 200_000
_MAX_SAVED_OUTPUTS = 20
_Offset = Annotated[int, Field(ge=0)]


class _Change(NamedTuple):
    path: Path
    before: str | None
    after: str
    data: bytes


class Workspace:
    """Give its `tools` and `system` to an Agent. While `read_only`, nothing is changed or run."""

    def __init__(self, folder: str | os.PathLike[str], read_only: bool = False) -> None:
        self.folder = Path(os.path.realpath(paths.expanded(folder)))
        if not os.fspath(folder) or not self.folder.is_dir():
            raise ConfigError(f"The workspace {os.fspath(folder)!r} is not a folder.")
        self.read_only = read_only
        self._saved_outputs: deque[Path] = deque()
        self._lock = threading.RLock()
        guarded = partial(Tool, sequential=True, approval=lambda _: not self.read_only)
        # The same six in read-only mode, so that switching it keeps the prompt cache.
        self.tools = [
            Tool(self._read, name="read", approval=self._names_secret),
            Tool(self._list, name="list"),
            Tool(self._grep, name="grep", approval=self._names_secret),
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
        """What there is to approve in a call, not yet made printable. None if nothing."""
        tool = next((tool for tool in self.tools if tool.name == call.name), None)
        if tool is None or tool.approval is False:
            return None
        try:
            # The arguments as the tool itself would get them.
            bound = tool.bind(call, ToolContext(None, None, call.call_id))
            assert isinstance(bound, partial)
            given = {key: value for key, value in bound.keywords.items() if key != "context"}
            if call.name == "shell":
                return str(given["command"])
            if not tool.sequential:
                warning = f"{given['path']} may hold secrets, which would be sent to the model."
                return warning if self._is_secret(given["path"]) else None
            change = self._plan(**given)
        except ToolError:
            return None
        return texts.diff(self._name(change.path), change.before, change.after)

    # The tools. Their docstrings are what the model is told.

    def _read(
        self,
        context: ToolContext[Any],
        path: str,
        offset: _Offset = 1,
        limit: Annotated[int, Field(ge=1)] = 2000,
        column: _Offset = 1,
    ) -> str | Attachment:
        """Read a text file, an image or a PDF. Each line of text comes after its number and a tab.

        Args:
            offset: The first line to show.
            limit: How many lines to show.
            column: Where to begin in that line, if it is long.
        """
        _, found = self._readable(path)
        with files.explained(self.folder, path):
            data = files.read_bytes(found)
            if found.suffix.lower() in _MEDIA_SUFFIXES:
                return Attachment(found.name, data)
            decoded = decode(data)
        shown = texts.page(context.redact(decoded.text), max(offset, 1), limit, max(column, 1))
        context.state[_read_key(found)] = _digest(data)
        return f"{shown}\n[{path} {decoded.caveat}.]" if decoded.caveat else shown

    async def _list(self, path: str = ".", glob: str = "", offset: _Offset = 0) -> str:
        """List a folder, without what .gitignore leaves out.

        Args:
            glob: Find the files that match at any depth instead, such as *.py or src/**/test_*.
        """
        return await self._search(path, str, glob=glob, offset=offset)

    async def _grep(
        self,
        context: ToolContext[Any],
        pattern: str,
        path: str = ".",
        glob: str = "",
        ignore_case: bool = False,
        offset: _Offset = 0,
    ) -> str:
        """Find the lines that match, in the text files that .gitignore does not leave out.

        Args:
            pattern: A Python regular expression.
            path: A folder or a file.
            glob: Search only files that match, such as *.py.
        """
        return await self._search(
            path, context.redact, glob=glob, offset=offset, pattern=pattern, ignore_case=ignore_case
        )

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
        self,
        context: ToolContext[Any],
        command: str,
        timeout: Annotated[float, Field(gt=0, le=3600)] = DEFAULT_SECONDS,
    ) -> str:
        """Run a command in a new shell in the folder, with no input. Background jobs end with it.

        Args:
            timeout: Seconds after which it is stopped.
        """
        self._check_writable()
        try:
            result = await run_shell(
                command, self.folder, timeout, redact=context.redact, save=self._save_output
            )
        except (OSError, ValueError) as error:
            raise ToolError(
                f"The command did not start: {error}. If it is very long or holds odd characters, "
                "write it to a file and run that."
            ) from None
        if result.status is None:
            raise ToolError(f"{result} Give a timeout above {timeout:g}, or run less at once.")
        if result.status != 0:
            raise ToolError(str(result))
        return str(result)

    # What they share

    def _name(self, path: Path) -> str:
        return path.relative_to(self.folder).as_posix()

    def _check_writable(self) -> None:
        if self.read_only:
            raise ToolError(READ_ONLY)

    def _readable(self, path: str) -> tuple[Path, Path]:
        """The folder that it is in, and the real path."""
        with files.explained(self.folder, path):
            if (saved := files.meant(self.folder, path)) in self._saved_outputs.copy():
                return saved.parent, saved
            found = files.inside(self.folder, path)
            found.stat()
        return self.folder, found

    def _names_secret(self, call: ToolCall) -> bool:
        return self._is_secret(call.input["path"])

    def _is_secret(self, path: str) -> bool:
        """Not a folder, since each file in one is judged alone, nor what is refused anyway."""
        named = files.meant(self.folder, path)
        try:
            real = Path(os.path.realpath(named))
        except ValueError:
            return False
        return real.is_relative_to(self.folder) and holds_secrets(named) and not real.is_dir()

    async def _search(self, path: str, redact: Redact, **query: Any) -> str:
        root, found = await in_thread(self._readable, path)
        start = found.relative_to(root).as_posix()
        nearby = [p for p in own_paths() if Path(p).is_relative_to(root) or root.is_relative_to(p)]
        own = None if await in_thread(self._is_secret, path) else nearby
        return await findings.find(
            _SEARCH_SECONDS, redact, root=str(root), start=start, own=own, **query
        )

    @cached_property
    def _output_folder(self) -> "tempfile.TemporaryDirectory[str]":
        return tempfile.TemporaryDirectory(prefix="turnkeep-", ignore_cleanup_errors=True)

    def _save_output(self, output: bytes) -> str:
        """So that the model need not run a command twice to see what it printed."""
        try:
            with self._lock:
                path = Path(self._output_folder.name, f"{os.urandom(8).hex()}.txt")
                paths.write_private(path, output.replace(b"\0", b" "))
                self._saved_outputs.append(path)
                if len(self._saved_outputs) > _MAX_SAVED_OUTPUTS:
                    self._saved_outputs.popleft().unlink(missing_ok=True)
        except OSError:
            return "To see them, send the command's output to a file"
        return f"To see them, read or grep {path}"

    def _plan(
        self,
        path: str,
        context: ToolContext[Any] | None = None,
        content: str | None = None,
        old_text: str = "",
        new_text: str = "",
        replace_all: bool = False,
    ) -> _Change:
        """Without a context it is for a person's eyes, and the file need not have been read."""
        with files.explained(self.folder, path):
            found = files.inside(self.folder, path)
            if ".git" in self._name(found).lower().split("/"):
                raise ValueError("git runs what is written in .git, so it is left alone. Use git")
            if path.endswith("/"):
                raise ValueError("that names a folder. Write a file in it, and it is made too")
            if content is None and not old_text and not found.exists():
                content = new_text  # Other editors' tools make a file so.
            if content is not None and not found.exists():
                return _Change(found, None, content, content.encode())
            old = decode(data := files.read_bytes(found))
            # First, since the errors of an edit tell what is in the file.
            if context and (seen := context.state.get(_read_key(found))) != _digest(data):
                cause = "has not been read yet" if seen is None else "changed since it was read"
                raise ToolError(f"{path} {cause}, so it was left alone. Read it, then try again.")
            redact = context.redact if context else str
            if content is None:
                after = texts.edited(
                    old.text, old_text, new_text, everywhere=replace_all, redact=redact
                )
            else:
                after = texts.rewritten(old.text, content)
            if after.count(REDACTED) > old.text.count(REDACTED) and redact(old.text) != old.text:
                raise ValueError(
                    f"{REDACTED} stands for a secret in it, which would be lost. "
                    "Use edit on the text around it"
                )
            return _Change(found, old.text, after, files.encoded(after, old.encoding, data))

    def _apply(self, context: ToolContext[Any], path: str, **how: Any) -> str:
        self._check_writable()
        with self._lock, files.explained(self.folder, path):
            change = self._plan(path, context, **how)
            files.write_bytes(change.path, change.data)
        context.state[_read_key(change.path)] = _digest(change.data)
        return f"{'Created' if change.before is None else 'Changed'} {self._name(change.path)}."

    def _notes(self) -> str:
        try:
            with files.explained(self.folder, "AGENTS.md"):
                found = [each for each in self.folder.iterdir() if each.name.lower() == "agents.md"]
                if not found:
                    return ""
                path = files.inside(self.folder, min(found).name)
                if holds_secrets(min(found)):
                    raise ValueError("it leads to a file that may hold secrets")
                notes = texts.plain(decode_named(files.read_bytes(path), min(found)).text)
                if len(notes) > _MAX_NOTES_CHARACTERS:
                    raise ValueError(f"it is over {_MAX_NOTES_CHARACTERS:,} characters")
        except ToolError as error:
            advice = f"Make it an ordinary text file in {self.folder}, or remove it."
            raise ConfigError(f"{error} {advice}") from None
        return notes


def _read_key(path: Path) -> str:
    """Where a session's state has the digest of the file as it last saw it."""
    return f"read:{path.as_uri()}"


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
