"""Asking on the terminal whether a tool call may run."""

import json
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TextIO

import click

from turnkeep.core.messages import ToolCall
from turnkeep.util.text import printable

_DIFF_COLOURS = {"+": "green", "-": "red", "@": "cyan"}
_SETTLE_SECONDS = 0.1
_KEYBOARD = "CONIN$" if sys.platform == "win32" else "/dev/tty"


class Approver:
    """An `approve` callback. Where nobody can be asked, the answer is no."""

    def __init__(
        self, allows: Callable[[str], bool], preview: Callable[[ToolCall], str | None]
    ) -> None:
        self._allows = allows
        self._preview = preview
        self._always: set[str] = set()

    def __call__(self, call: ToolCall) -> bool | str:
        if call.name in self._always or self._allows(call.name):
            return True
        if sys.stderr.isatty():
            # Not standard input: that may be a pipe, whose text must never count as an answer.
            with suppress(OSError), open(_KEYBOARD, errors="replace") as keyboard:  # noqa: PTH123
                return self._ask(call, keyboard)
        return f"Nobody could be asked. The user can permit it with --allow {call.name}."

    def _ask(self, call: ToolCall, keyboard: TextIO) -> bool | str:
        shown = self._shown(call)
        time.sleep(_SETTLE_SECONDS)  # Another thread is printing the events that led here.
        _drop_typeahead(keyboard)
        question = click.style(f"Allow {call.name}?", bold=True)
        choices = "[y] once  [a] for this session  [n] no, or type why not: "
        click.echo(f"\n{shown}\n\n{question} {choices}", nl=False, err=True)
        answer = keyboard.readline().strip()
        if answer.lower() in ("a", "always"):
            self._always.add(call.name)
        if answer.lower() in ("y", "yes", "a", "always"):
            return True
        return False if answer.lower() in ("", "n", "no") else answer

    def _shown(self, call: ToolCall) -> str:
        """All of it, behind a margin that the call's own text cannot leave."""
        preview = self._preview(call) or json.dumps(call.input, ensure_ascii=False, indent=2)
        colours = _DIFF_COLOURS if call.name in ("edit", "write") else {}
        lines = printable(preview).split("\n")
        return "\n".join(f"│ {click.style(line, fg=colours.get(line[:1]))}" for line in lines)


def _drop_typeahead(keyboard: TextIO) -> None:
    """What was typed before the question showed is no answer to it."""
    if sys.platform != "win32":
        import termios

        termios.tcflush(keyboard, termios.TCIFLUSH)
