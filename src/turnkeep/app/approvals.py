"""Asking whether a tool call may run."""

import asyncio
import json
from collections.abc import Callable
from time import monotonic
from typing import TYPE_CHECKING, ClassVar, Literal

from textual import events
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.content import Content
from textual.geometry import Size
from textual.widgets import OptionList

from turnkeep import ToolCall
from turnkeep.app.dialogs import Dialog, Question
from turnkeep.app.transcript.blocks import Code
from turnkeep.app.transcript.look import one_line
from turnkeep.app.transcript.view import Transcript
from turnkeep.app.window import Window

if TYPE_CHECKING:
    from turnkeep.toolsets import McpTools

Answer = Literal["once", "session", "deny"]

# A key that was meant for the composer must never answer: the dialog waits for a pause in the
# typing, and is deaf for a moment after it opens.
PAUSE_SECONDS = 0.8
DEAF_SECONDS = 0.4
_LINES_IN_A_BLOCK = 40
_READ_ONLY = "The user has switched to read-only mode."


class ApprovalDialog(Dialog[Answer]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("1", "answer('once')", show=False),
        Binding("2", "answer('session')", show=False),
        Binding("3", "answer('deny')", show=False),
        Binding("pageup", "page(-1)", show=False, priority=True),
        Binding("pagedown", "page(1)", show=False, priority=True),
    ]
    _ANSWERS: tuple[Answer, ...] = ("once", "session", "deny")

    def __init__(self, name: str, preview: str, language: str) -> None:
        super().__init__(f"Allow {name}?", "Enter or 1-3 choose · Esc stop the turn")
        self._tool = one_line(name, 40)
        self._lines = preview.rstrip("\n").split("\n")
        starts = range(0, len(self._lines), _LINES_IN_A_BLOCK)
        pieces = ("\n".join(self._lines[at : at + _LINES_IN_A_BLOCK]) + "\n" for at in starts)
        self._preview = Transcript([Code(piece, language) for piece in pieces], follow=False)
        self._opened = monotonic()

    def compose(self) -> ComposeResult:
        self._fit(self.app.size)
        with self.frame():
            yield self._preview
            yield OptionList(
                " 1  Allow once",
                Content(f" 2  Allow {self._tool} for the rest of this session"),
                " 3  Deny, and say why",
                compact=True,
            )

    def on_resize(self, event: events.Resize) -> None:
        self._fit(event.size)

    def _fit(self, screen: Size) -> None:
        width, height = screen
        wanted = sum(1 + len(line) // max(width * 2 // 3, 1) for line in self._lines[:height])
        self._preview.styles.height = max(min(wanted, height - 8), 2)

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        self.action_answer(self._ANSWERS[event.option_index])

    def on_click(self, event: events.Click) -> None:
        event.prevent_default()  # A click beside the dialog should not stop the turn.

    def action_answer(self, answer: Answer | None) -> None:
        if answer is None or monotonic() - self._opened >= DEAF_SECONDS:
            super().action_answer(answer)

    def action_page(self, direction: int) -> None:
        self._preview.page(direction)


class Approvals:
    def __init__(self, app: Window, allows: Callable[[str], bool], mcp: "McpTools | None") -> None:
        self._app, self._allows, self._mcp = app, allows, mcp
        self.allowed: set[str] = set()
        """Tools that need no more asking, until another session is opened or the app ends."""

    def is_allowed(self, tool_name: str) -> bool:
        return tool_name in self.allowed or self._allows(tool_name)

    def is_refused(self, tool_name: str) -> bool:
        """An MCP tool refuses by itself, and a file that may hold secrets can still be read."""
        asked = [*(self._mcp.tools if self._mcp else ())]
        if workspace := self._app.workspace:
            asked += [tool for tool in workspace.tools if not tool.sequential]
        return self._app.read_only and all(tool.name != tool_name for tool in asked)

    async def decide(self, call: ToolCall) -> bool:
        """Store the user's decision. False if they stopped the turn instead."""
        allow = not self.is_refused(call.name)
        reason = None if allow else _READ_ONLY
        while allow and not self.is_allowed(call.name):
            answer = await self._ask(call)
            if answer is None:
                return False
            if answer == "session":
                self.allowed.add(call.name)
            elif answer == "once":
                break
            else:
                question = Question(
                    f"Deny {call.name}", "Tell the model why, or what to do instead."
                )
                reason = await self._app.push_screen_wait(question)
                allow = reason is None  # Escape goes back to the question.
        await self._app.session.adecide(call.call_id, allow, reason or None)
        return True

    async def _ask(self, call: ToolCall) -> Answer | None:
        app = self._app
        while monotonic() - app.composer.last_typed < PAUSE_SECONDS or len(app.screen_stack) > 1:
            await asyncio.sleep(0.1)
        preview = await asyncio.to_thread(app.workspace.preview, call) if app.workspace else None
        if preview:
            language = "diff" if preview.startswith("--- ") else ""
        else:
            preview, language = json.dumps(call.input, indent=2, ensure_ascii=False), "json"
        return await app.push_screen_wait(ApprovalDialog(call.name, preview, language))
