"""The tools that read, search and change files. Their docstrings are what the model is told."""

import hashlib
import os
import threading
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Protocol

from pydantic import Field

from turnkeep.core.attachments import Attachment
from turnkeep.core.secret_files import holds_secrets, own_paths
from turnkeep.core.secrets import REDACTED
from turnkeep.tools.tool import ToolContext, ToolError
from turnkeep.toolsets import files, texts
from turnkeep.toolsets.environment import trusted_program
from turnkeep.toolsets.knowledge import Loaded
from turnkeep.toolsets.output import Redact
from turnkeep.toolsets.texts import FileChange
from turnkeep.toolsets.workspace import findings
from turnkeep.toolsets.workspace.policy import Policy, Question, require_approval
from turnkeep.util.decoding import decode
from turnkeep.util.threads import in_thread

_MEDIA_SUFFIXES = (".png", ".jpg", ".jpeg", ".gif", ".webp", ".pdf")
SEARCH_SECONDS = 30.0
_Offset = Annotated[int, Field(ge=0)]


class Buffers(Protocol):
    """An editor's open files. Both methods are called in worker threads."""

    def read(self, path: Path) -> str | None:
        """Its text with any unsaved changes, or None to use the disk."""

    def write(self, path: Path, text: str) -> None:
        """The file has just been saved with this text."""


class Change(NamedTuple):
    path: Path
    shown: FileChange
    data: bytes


class FileTools:
    def __init__(
        self,
        policy: Policy,
        loaded: Loaded,
        saved_outputs: deque[Path],
        buffers: Callable[[], Buffers | None],
    ) -> None:
        self.folder = policy.folder
        self._policy, self._loaded = policy, loaded
        self._saved_outputs, self._buffers = saved_outputs, buffers
        self._lock = threading.Lock()

    def read(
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
        require_approval(self.question_for_read("read", path), context.approved)
        _, found = self._readable(path, may_leave=True)
        with files.explained(self.folder, path):
            data = self._bytes(found)
            self._loaded.touch(context, found)
            if found.suffix.lower() in _MEDIA_SUFFIXES:
                return Attachment(found.name, data)
            decoded = decode(data)
        shown = texts.page(context.redact(decoded.text), max(offset, 1), limit, max(column, 1))
        context.state[_read_key(found)] = _digest(data)
        return f"{shown}\n[{path} {decoded.caveat}.]" if decoded.caveat else shown

    async def list(self, path: str = ".", glob: str = "", offset: _Offset = 0) -> str:
        """List a folder, without what .gitignore leaves out.

        Args:
            glob: Find the files that match at any depth instead, such as *.py or src/**/test_*.
        """
        return await self._search(path, str, glob=glob, offset=offset)

    async def grep(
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
        require_approval(await in_thread(self.question_for_read, "grep", path), context.approved)
        return await self._search(
            path, context.redact, glob=glob, offset=offset, pattern=pattern, ignore_case=ignore_case
        )

    def edit(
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
            "edit", context, path, old_text=old_text, new_text=new_text, replace_all=replace_all
        )

    def write(self, context: ToolContext[Any], path: str, content: str) -> str:
        """Make a file, with any folders that it needs, or replace one that you have read."""
        return self._apply("write", context, path, content=content)

    def question_for_read(self, tool: str, path: str) -> Question | None:
        try:
            root, _ = self._readable(path, may_leave=tool == "read")
        except ToolError:  # Nobody is asked about what the tool will refuse.
            return None
        return self._policy.reading(tool, files.meant(self.folder, path), is_outside=root is None)

    def plan(
        self,
        path: str,
        context: ToolContext[Any] | None = None,
        content: str | None = None,
        old_text: str = "",
        new_text: str = "",
        replace_all: bool = False,
    ) -> Change:
        """Without a context it is for a person's eyes, and the file need not have been read."""
        with files.explained(self.folder, path):
            found = files.inside(self.folder, path)
            name = found.relative_to(self.folder).as_posix()
            if ".git" in name.lower().split("/"):
                raise ValueError("git runs what is written in .git, so it is left alone. Use git")
            if path.endswith("/"):
                raise ValueError("that names a folder. Write a file in it, and it is made too")
            if content is None and not old_text and not found.exists():
                content = new_text  # Other editors' tools make a file so.
            if content is not None and not found.exists():
                return Change(found, FileChange(name, None, content), content.encode())
            old = decode(data := self._bytes(found))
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
            files.check_writable(found)
            saved = files.encoded(after, old.encoding, data)
            return Change(found, FileChange(name, old.text, after), saved)

    def _apply(self, tool: str, context: ToolContext[Any], path: str, **how: Any) -> str:
        with self._lock, files.explained(self.folder, path):
            question = self._policy.editing(tool, path)
            found, shown, data = self.plan(path, context, **how)
            require_approval(question, context.approved)
            files.write_bytes(found, data)
            if buffers := self._buffers():
                buffers.write(found, shown.after or "")
        context.state[_read_key(found)] = _digest(data)
        counts = {"added": shown.added, "removed": shown.removed}
        context.emit({"path": shown.path, "diff": context.redact(shown.diff), **counts})
        self._loaded.touch(context, found)
        return f"{'Created' if shown.before is None else 'Changed'} {shown.path}."

    def _bytes(self, path: Path) -> bytes:
        """What the file would hold if the editor saved it."""
        data, buffers = files.read_bytes(path), self._buffers()
        if not buffers or path.suffix.lower() in _MEDIA_SUFFIXES:
            return data
        saved, text = decode(data), buffers.read(path)
        if text is None or texts.plain(text) == texts.plain(saved.text):
            return data
        return files.encoded(texts.rewritten(saved.text, text), saved.encoding, data)

    def _readable(self, path: str, *, may_leave: bool = False) -> tuple[Path | None, Path]:
        """The open folder that it is in, if any, and the real path."""
        with files.explained(self.folder, path):
            if (named := files.meant(self.folder, path)) in self._saved_outputs.copy():
                return named.parent, named
            real = Path(os.path.realpath(named))
            if not real.is_relative_to(self.folder) and Path(os.path.realpath(real)) == real:
                if (skill := self._loaded.knowledge.skill_folder_of(real)) and real.exists():
                    return skill, real
                if may_leave and real.is_file():
                    return None, real
            found = files.inside(self.folder, path)
            found.stat()
        return self.folder, found

    async def _search(self, path: str, redact: Redact, **query: Any) -> str:
        def place() -> dict[str, Any]:
            root, found = self._readable(path)
            assert root
            is_asked_for = holds_secrets(files.meant(self.folder, path)) and not found.is_dir()
            own = [p for p in own_paths() if Path(p).is_relative_to(root) or root.is_relative_to(p)]
            rules = self._policy.permissions.denying("read")
            return {
                "root": str(root),
                "start": found.relative_to(root).as_posix(),
                "own": None if is_asked_for else own,
                "denied": [each for rule in rules for each in rule.path_regexes(self.folder)],
                "ripgrep": trusted_program("rg", self.folder),
            }

        return await findings.find(SEARCH_SECONDS, redact, **await in_thread(place), **query)


def _read_key(path: Path) -> str:
    """Where a session's state has the digest of the file as it last saw it."""
    return f"read:{path.as_uri()}"


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
