"""Asking on the terminal whether a tool call may run."""

import sys
import threading
import time
from contextlib import suppress
from typing import TYPE_CHECKING, TextIO

import click

from turnkeep.core.messages import ToolCall
from turnkeep.util.text import one_line, printable

if TYPE_CHECKING:
    from turnkeep.cli.flags import Flags
    from turnkeep.toolsets import Review

_DIFF_COLOURS = {"+": "green", "-": "red", "@": "cyan"}
_SETTLE_SECONDS = 0.1
_KEYBOARD = "CONIN$" if sys.platform == "win32" else "/dev/tty"


class Approver:
    """An `approve` callback. Where nobody can be asked, the answer is no."""

    def __init__(self, flags: "Flags") -> None:
        self._flags = flags
        self._lock = threading.Lock()  # Sub-agents run side by side, and there is one keyboard.
        self.unasked: list[tuple[ToolCall, str]] = []
        """The calls that were denied for want of a terminal, and what would let each run."""

    def __call__(self, call: ToolCall) -> bool | str:
        from turnkeep.toolsets import Review

        workspace, permissions = self._flags.workspace, self._flags.permissions
        with self._lock:
            review = workspace.review(call) if workspace else Review.of(call, permissions)
            if review.is_allowed:
                return True
            if sys.stderr.isatty():
                # Not standard input: that may be a pipe, whose text must never count as an answer.
                with suppress(OSError), open(_KEYBOARD, errors="replace") as keyboard:  # noqa: PTH123
                    return self._ask(review, keyboard)
        if call.name != "shell" or (
            permissions.mode == "ask" and not permissions.allows_tool("shell")
        ):
            advice = f"The user can permit it with --allow {call.name}."
        else:  # No rule lifts the sandbox.
            advice = review.reason
        self.unasked.append((call, advice))
        return f"Nobody could be asked. {advice}"

    def _ask(self, review: "Review", keyboard: TextIO) -> bool | str:
        time.sleep(_SETTLE_SECONDS)  # Another thread is printing the events that led here.
        _drop_typeahead(keyboard)
        permissions, choices = self._flags.permissions, {"y": "once"}
        if review.rules:
            choices["a"] = f"allow {review.offer} for now"
        if review.rules and permissions.saved_in:
            choices["p"] = "always in this project"
        choices["n"] = "no, or type why not: "
        question = click.style(one_line(f"{review.title}?", 300), bold=True)
        offered = "  ".join(f"[{key}] {printable(words)}" for key, words in choices.items())
        said = f"\n{_shown(review)}\n\n{question} {printable(review.reason)}\n{offered}"
        click.echo(said, nl=False, err=True)
        answer = keyboard.readline().strip()
        key = {"yes": "y", "always": "a", "no": "n", "": "n"}.get(answer.lower(), answer.lower())
        if key in ("a", "p"):
            permissions.allow(*review.rules, save=key == "p" and key in choices)
        return key != "n" and (key in ("y", "a", "p") or answer)


def _shown(review: "Review") -> str:
    """All of it, behind a margin that the call's own text cannot leave."""
    colours = _DIFF_COLOURS if review.language == "diff" else {}
    lines = printable(review.text).split("\n")
    return "\n".join(f"│ {click.style(line, fg=colours.get(line[:1]))}" for line in lines)


def _drop_typeahead(keyboard: TextIO) -> None:
    """What was typed before the question showed is no answer to it."""
    if sys.platform != "win32":
        import termios

        termios.tcflush(keyboard, termios.TCIFLUSH)
