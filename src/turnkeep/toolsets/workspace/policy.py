"""Whether a call of the workspace's tools runs, asks or is denied, and how to put the question."""

import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple, Self

from turnkeep.core.messages import ToolCall
from turnkeep.core.secret_files import holds_secrets
from turnkeep.tools.tool import ToolError
from turnkeep.toolsets import bash, files
from turnkeep.toolsets.permissions import READ_ONLY, Mode, Permissions
from turnkeep.toolsets.sandbox.guarded import PROTECTED
from turnkeep.toolsets.sandbox.sandbox import Sandbox
from turnkeep.toolsets.texts import FileChange

Access = Literal["read", "write", "full"]


class Question(NamedTuple):
    reason: str = ""
    rules: tuple[str, ...] = ()


@dataclass(frozen=True)
class Review:
    """A pending call, as a person needs to see it. Its texts are not yet made printable."""

    title: str
    text: str
    language: Literal["diff", "bash", "json", ""]
    reason: str = ""
    rules: tuple[str, ...] = ()
    """Allowing these would let calls like it run unasked."""
    change: FileChange | None = None
    is_allowed: bool = False
    """By now it would run unasked, since a rule was added or the mode changed."""
    is_futile: bool = False
    """By now it cannot succeed, so nobody need be asked."""

    @classmethod
    def of(cls, call: ToolCall, permissions: Permissions) -> Self:
        """For a tool that is not a workspace's."""
        text = json.dumps(call.input, ensure_ascii=False, indent=2)
        is_allowed = permissions.allows_tool(call.name)
        return cls(f"Use {call.name}", text, "json", rules=(call.name,), is_allowed=is_allowed)

    @property
    def offer(self) -> str:
        """The rules in words, to follow "always allow"."""
        commands = (re.sub(r"^shell\((.*)\)$", r"\1", rule) for rule in self.rules)
        return " and ".join("edits" if each == "edit(**)" else f"`{each}`" for each in commands)


@dataclass(frozen=True)
class Policy:
    """Each method gives the question to ask, or None if the call may run, or raises ToolError."""

    folder: Path
    permissions: Permissions
    sandbox: Sandbox
    is_locked: Callable[[], bool]
    """Whether even the sandboxed shell is refused."""

    def reading(self, tool: str, named: Path, *, is_outside: bool) -> Question | None:
        permissions, real = self.permissions, Path(os.path.realpath(named))
        permissions.check_path("read", named, self.folder)
        is_secret = holds_secrets(named) and not real.is_dir()
        if not (is_secret or is_outside) or permissions.allows_tool(tool):
            return None
        if permissions.allows_path("read", real, self.folder, by_name=is_secret):
            return None
        if is_secret:
            return Question("It may hold secrets, which would be sent to the model.")
        is_wide = Path.home().is_relative_to(real.parent) or len(real.parts) < 4
        place = re.sub(r"[*?\[\\]", r"\\\g<0>", (real if is_wide else real.parent).as_posix())
        rules = (f"read({place}{'' if is_wide else '/**'})",) if place.isprintable() else ()
        return Question("It is outside the workspace.", rules)

    def editing(self, tool: str, path: str) -> Question | None:
        permissions = self.permissions
        if self.is_locked() or permissions.mode == "read-only":
            raise ToolError(READ_ONLY)
        with files.explained(self.folder, path):
            named, real = files.meant(self.folder, path), files.inside(self.folder, path)
            permissions.check_path("edit", named, self.folder)
            risk = self._risk(named, real)
        if permissions.allows_tool(tool) or (permissions.mode == "auto" and not risk):
            return None
        if permissions.allows_path("edit", real, self.folder, by_name=bool(risk)):
            return None
        return Question(risk, () if risk else ("edit(**)",))

    def running(self, command: str, access: Access, mode: Mode) -> Question | None:
        if self.is_locked() or (mode == "read-only" and access == "full"):
            raise ToolError(READ_ONLY)
        is_plain = self.permissions.check_command(command)
        is_sandboxed = self.is_sandboxed(access, mode)
        where = "It runs in the sandbox." if is_sandboxed else "It runs outside the sandbox."
        if not is_plain:
            return Question(f"It could hide a command that your rules deny. {where}")
        if is_sandboxed:
            return None
        if access == "read" or (mode != "ask" and access != "full"):
            where = f"It runs with no sandbox. {self.sandbox.problem}"
        if mode != "ask":
            return Question(where)
        if not (missing := self.permissions.parts_not_allowed(command)):
            return None
        patterns = dict.fromkeys(words and bash.pattern_for(words) for words in missing)
        return Question(where, tuple(f"shell({p})" for p in patterns) if all(patterns) else ())

    def is_sandboxed(self, access: Access, mode: Mode) -> bool:
        is_meant = access == "read" or (access == "write" and mode != "ask")
        return is_meant and not self.sandbox.problem

    def _risk(self, named: Path, real: Path) -> str:
        links = [path for name in PROTECTED if (path := self.folder / name).is_symlink()]
        is_linked = any(real.is_relative_to(os.path.realpath(link)) for link in links)
        parts = (Path(os.path.relpath(p, self.folder).casefold()).parts for p in (named, real))
        if is_linked or any(map(PROTECTED.intersection, parts)):
            return "This file decides what runs later, outside the sandbox."
        return "It may hold secrets." if holds_secrets(named) else ""


def require_approval(question: Question | None, is_approved: bool) -> None:
    """The mode or a file can change between the check of a call and its start."""
    if question and not is_approved:
        raise ToolError("The call did not run, as it now needs the user's approval. Make it again.")
