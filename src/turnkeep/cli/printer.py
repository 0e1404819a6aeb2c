"""Showing a turn as it runs: the answer on standard output, and all else beside it."""

import json
import os
import sys
import time
from typing import TYPE_CHECKING, Any, TextIO

import click

from turnkeep.app.wording import DISCARDED, plain
from turnkeep.core.events import Event
from turnkeep.core.messages import Reply, ToolCall
from turnkeep.util.jsonio import Json
from turnkeep.util.text import one_line, printable, without_escapes

if TYPE_CHECKING:
    from turnkeep.toolsets import Workspace

_LINE_WIDTH = 160
_PROGRESS_SECONDS = 3.0
_SHORT_OF_AN_ANSWER = {
    "max_tokens": "The reply was cut off at max_tokens. Raise it with --set max_tokens=N.",
    "context_window": "The reply was cut off: the model's window is full.",
    "refusal": "The model declined to answer.",
    "tool_use": "The turn stopped before its answer. Go on with `turnkeep ask --continue`.",
    "approval": "The turn is paused: a tool call waits for approval.",
    "other": "The model stopped early, for a reason of its own.",
}


class Printer:
    """On a terminal the answer streams. In a pipe, standard output gets the final answer alone."""

    def __init__(self, answer: TextIO, *, is_json: bool, is_structured: bool) -> None:
        self._answer = answer
        self._is_json = is_json
        self._streams = answer.isatty() and not is_json and not is_structured
        self._is_structured = is_structured
        self._is_live = sys.stderr.isatty()
        self._open: tuple[str, TextIO] | None = None  # The kind and stream of an unended line.
        self._progress_at = 0.0

    def introduce(self, workspace: "Workspace") -> None:
        loaded = [os.path.relpath(path, workspace.folder) for path in workspace.instructions]
        if count := len(workspace.skills):
            loaded.append(f"{count} skill{'s' * (count > 1)}")
        if loaded:
            self._line(f"Loaded {', '.join(loaded)}.", width=1000)
        if workspace.mode != "ask" and (problem := workspace.sandbox_problem):
            self._line(f"{problem} Until then, each command asks.", width=1000, fg="yellow")

    def tell_unasked(self, calls: list[tuple[ToolCall, str]]) -> None:
        for call, advice in calls:
            what = one_line(f"{call.name}({plain(call.input)})", 80)
            advice = advice.replace("The user can", "You can")
            self._line(
                f"Denied {what}, as there is no terminal to ask on. {advice}", 1000, fg="yellow"
            )

    def show(self, event: Event) -> None:
        if event.type == "text":
            if self._streams:
                self._write("text", self._answer, printable(event.text))
        elif event.type == "reasoning":
            self._write("reasoning", sys.stderr, self._styled(printable(event.text), italic=True))
        elif event.type == "tool_call":
            self._line(f"→ {event.name}({plain(event.input)})", fg="cyan")
        elif event.type == "tool_result":
            mark, colour = ("✗", "red") if event.is_error else ("←", "green")
            self._line(f"{mark} {plain(event.content)}", fg=colour)
        elif event.type == "progress" and isinstance(event.data, dict):
            self._show_progress(event.data)
        elif event.type == "subagent" and event.event.type == "tool_call":
            self._line(f"  → {event.event.name}({plain(event.event.input)})")
        elif event.type == "discard":
            # A pipe has been given nothing yet, and a terminal cannot take back what scrolled away.
            self._line(DISCARDED, fg="yellow")
        elif event.type == "notice" and event.kind == "progress":
            self._progress(event.text, is_step="done" not in event.details)
        elif event.type == "notice":
            self._line(event.text, width=1000, fg="yellow")

    def finish(self, reply: Reply[Any], session_id: str | None) -> None:
        self.end_line()
        # ASCII, since a character that `printable` or the locale replaced would alter the data.
        text = json.dumps(reply.output) if self._is_structured else reply.text
        if not self._streams and not self._is_json and text:
            # A file gets every byte. A pipe may still end on a terminal, through `tee` or `head`.
            shown = text if self._answer.seekable() else without_escapes(text)
            self._answer.write(shown.removesuffix("\n") + "\n")
            self._answer.flush()
        for number, footnote in enumerate(dict.fromkeys(map(_footnote, reply.citations)), 1):
            self._line(f"[{number}] {footnote}", width=300)
        if words := _SHORT_OF_AN_ANSWER.get(reply.stop_reason):
            self._line(words, fg="yellow")
        self._line(f"{reply.usage} · session {session_id}" if session_id else str(reply.usage))

    def end_line(self) -> None:
        if self._open:
            kind, stream = self._open
            stream.write("\r\x1b[K" if kind == "progress" else "\n")
            stream.flush()
            self._open = None

    def _write(self, kind: str, stream: TextIO, text: str) -> None:
        if self._open is None or self._open[0] != kind:
            self.end_line()
            self._open = kind, stream
        stream.write(text)
        stream.flush()

    def _line(self, text: str, width: int = _LINE_WIDTH, **style: Any) -> None:
        self._write("line", sys.stderr, self._styled(one_line(text, width), **style))
        self.end_line()

    def _show_progress(self, data: Json) -> None:
        if "instructions" in data:
            self._line(f"Loaded {data['instructions']}.")
        elif "output" in data and self._is_live:
            self._progress(str(data["output"]).rpartition("\n")[2], is_step=False)
        elif data.get("message") and self._is_live:
            self._progress(str(data["message"]), is_step=False)

    def _progress(self, text: str, *, is_step: bool) -> None:
        if self._is_live:
            self._write("progress", sys.stderr, f"\r\x1b[K{self._styled(one_line(text, 78))}")
        elif is_step or time.monotonic() - self._progress_at > _PROGRESS_SECONDS:
            self._progress_at = time.monotonic() * (not is_step)
            self._line(text)

    def _styled(self, text: str, **style: Any) -> str:
        return click.style(text, dim="fg" not in style, **style) if self._is_live else text


def _footnote(citation: Json) -> str:
    page = citation.get("start_page_number")
    source = ", ".join(
        str(part) for part in (citation["title"], citation["url"], page and f"page {page}") if part
    )
    return f"{source or 'Document'}: “{one_line(str(citation['cited_text'] or ''), 100)}”"
