"""Tool calls as rows in an editor: a title, a diff or some output, and a status."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from acp import schema

from turnkeep import Event, ToolCall
from turnkeep.acp.editor import Editor
from turnkeep.core.messages import as_text
from turnkeep.toolsets import FileChange, Review
from turnkeep.util.jsonio import Json
from turnkeep.util.text import one_line, without_escapes

# The kind of each of a workspace's tools, and the argument that says most about a call.
_TOOLS: dict[str, tuple[Any, str]] = {
    "read": ("read", "path"),
    "list": ("search", "path"),
    "grep": ("search", "pattern"),
    "edit": ("edit", "path"),
    "write": ("edit", "path"),
    "shell": ("execute", "command"),
    "job": ("execute", "id"),
    "skill": ("read", "name"),
    "task": ("think", "task"),
}
_STEPS_SHOWN = 10


@dataclass
class _Row:
    diff: list[Any] = field(default_factory=list)
    steps: list[str] = field(default_factory=list)
    """A sub-agent's calls."""
    is_question: bool = False
    """No result will come under its id."""


class Calls:
    def __init__(self, editor: Editor, folder: Path) -> None:
        self._editor, self._folder = editor, folder
        self._open: dict[str, _Row] = {}

    async def start(self, call_id: str, name: str, given: Json) -> None:
        if call_id not in self._open:
            self._open[call_id] = row = _Row(self._intended(name, given))
            described = self._described(call_id, name, given)
            await self._editor.send(schema.ToolCallStart(**described, content=row.diff))

    async def question(self, call: ToolCall, review: Review) -> schema.ToolCallUpdate:
        if call.call_id not in self._open:  # It is a sub-agent's.
            await self.start(call.call_id, call.name, call.input)
            self._open[call.call_id].is_question = True
        content: list[Any] = [_text(review.reason)] if review.reason else []
        if change := review.change:
            self._open[call.call_id].diff = [self._diff(change)]
        content.append(self._diff(change) if change else _fenced(review.text, review.language))
        described = self._described(call.call_id, call.name, call.input)
        return schema.ToolCallUpdate(**described, content=content)

    async def decided(self, call_id: str, is_allowed: bool) -> None:
        if not (row := self._open.get(call_id)):
            return
        if row.is_question:
            await self.end(call_id, "Allowed." if is_allowed else "Denied.", not is_allowed)
        elif is_allowed:
            await self._update(call_id, "in_progress")

    async def progress(self, call_id: str, data: Any) -> None:
        match data:
            case {"diff": _, "path": str(path)} if call_id in self._open:
                if change := self._editor.changes.pop(self._folder / path, None):
                    self._open[call_id].diff = [self._diff(change)]
            case {"output": str(words)} | {"message": str(words)}:
                await self._update(call_id, "in_progress", [_fenced(words)])

    async def child_event(self, call_id: str, event: Event) -> None:
        if event.type == "tool_call" and (row := self._open.get(call_id)):
            row.steps = [*row.steps, _title(event.name, event.input)][-_STEPS_SHOWN:]
            await self._update(call_id, "in_progress", [_fenced("\n".join(row.steps))])

    async def end(self, call_id: str, content: Any, is_error: bool) -> None:
        diff = self._open.pop(call_id, _Row()).diff
        shown = diff if diff and not is_error else [_fenced(as_text(content))]
        await self._update(call_id, "failed" if is_error else "completed", shown)

    async def abandon(self) -> None:
        """So that no row spins for ever."""
        for call_id in list(self._open):
            await self.end(call_id, "It was stopped.", is_error=True)

    async def _update(self, call_id: str, status: Any, content: list[Any] | None = None) -> None:
        update = schema.ToolCallProgress(tool_call_id=call_id, status=status, content=content)
        await self._editor.send(update)

    def _described(self, call_id: str, name: str, given: Json) -> Json:
        path = given.get("path") if name in _TOOLS else None
        places = [str(self._folder / path)] if isinstance(path, str) else []
        return {
            "tool_call_id": call_id,
            "title": _title(name, given),
            "kind": _TOOLS.get(name, ["other"])[0],
            "status": "pending",
            "locations": [schema.ToolCallLocation(path=each) for each in places],
            "raw_input": given,
        }

    def _intended(self, name: str, given: Json) -> list[Any]:
        """From the arguments alone, which is all that history has."""
        match name, given:
            case "edit", {"path": str(path), "old_text": str(old), "new_text": str(new)}:
                return [self._diff(FileChange(path, old, new))]
            case "write", {"path": str(path), "content": str(new)}:
                return [self._diff(FileChange(path, None, new))]
        return []

    def _diff(self, change: FileChange) -> schema.FileEditToolCallContent:
        path = str(self._folder / change.path)
        return schema.FileEditToolCallContent(
            path=path, old_text=change.before, new_text=change.after or ""
        )


def _title(name: str, given: Json) -> str:
    if name not in _TOOLS:
        return one_line(name, 200)
    verb = "" if name == "shell" else name.capitalize()
    return one_line(f"{verb} {given.get(_TOOLS[name][1], '')}".strip() or name, 200)


def _text(words: str) -> schema.ContentToolCallContent:
    return schema.ContentToolCallContent(content=schema.TextContentBlock(text=words))


def _fenced(words: str, language: str = "") -> schema.ContentToolCallContent:
    """Editors draw Markdown, and a tool's output must stay text."""
    words = without_escapes(words)
    fence = "`" + max(["``", *re.findall("`+", words)], key=len)
    return _text(f"{fence}{language}\n{words}\n{fence}")
