"""The app: it runs in the worker, on a pseudo-terminal, and is typed at from here."""

import os
import pty
import signal
import sys
import termios
from contextlib import contextmanager

from app.run import Terminal
from wide import command_line
from wide.meter import metered

_QUIET_SECONDS = 0.12  # While a turn runs, its spinner is drawn more often than this.


def _enter(terminal, text):
    terminal.output = b""
    terminal.type(f"\x1b[200~{text}\x1b[201~\r")  # As a paste.


def _choose(terminal, command, first_choice):
    _enter(terminal, command)
    terminal.wait_for(first_choice)
    terminal.type("\r")


def _open(terminal, order):
    _choose(terminal, "/sessions", order.session)
    terminal.wait_for(order.last_stored)


def _fork(terminal, order):
    _choose(terminal, "/fork", "The whole conversation")
    terminal.wait_for("This is a fork")


def _export(terminal, order):
    _enter(terminal, f"/export {order.file}")
    terminal.wait_for("Saved")


ACTIONS = {
    "turn": lambda terminal, order: _enter(terminal, order.text),
    "read": lambda terminal, order: None,
    "fork": _fork,
    "export": _export,
    "list_": lambda terminal, order: _enter(terminal, f"/sessions {order.text}"),
}


def perform(worker, order):
    """A session with messages is opened from within, so that reading it is not start-up."""
    first = [] if order.last_stored or not order.session else ["--session", order.session]
    flags = [*first, "--store", order.store, *command_line.agent_flags(order)]
    with _launched(worker, flags) as terminal, metered(worker.pid) as cost:
        if order.last_stored:
            _open(terminal, order)
        ACTIONS[order.action](terminal, order)
        for sign in order.signs:
            terminal.wait_for(sign)
        _wait_for_quiet(terminal)
        shown = terminal.output.decode(errors="replace")
    return shown, cost


@contextmanager
def _launched(worker, flags):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (40, 120))
    terminal, running = Terminal(ours), worker.start(_chat, os.ttyname(theirs), flags)
    terminal.wait_for("▾")  # A dropdown, which appears once all is loaded.
    _wait_for_quiet(terminal)
    yield terminal
    os.kill(worker.pid, signal.SIGTERM)
    while not running.done():
        terminal.read(0.01)
    if running.result():
        raise AssertionError(f"The app failed: {terminal.output[-2000:]}")
    os.close(ours)
    os.close(theirs)


def _wait_for_quiet(terminal):
    drawn = None
    while drawn != (drawn := len(terminal.output)):
        terminal.read(_QUIET_SECONDS)


def _chat(device, flags):
    """In the worker."""
    descriptor = os.open(device, os.O_RDWR | os.O_NOCTTY)
    for standard in (0, 1, 2):
        os.dup2(descriptor, standard)
    # The old objects remember what they wrote to before, such as a file in which they can seek.
    sys.stdout = sys.__stdout__ = os.fdopen(1, "w", encoding="utf-8", closefd=False)
    sys.stderr = sys.__stderr__ = os.fdopen(2, "w", encoding="utf-8", closefd=False)
    with os.fdopen(descriptor, encoding="utf-8") as sys.stdin:
        sys.__stdin__ = sys.stdin  # Textual reads this one, which multiprocessing has closed.
        return command_line.turnkeep("chat", *flags)
