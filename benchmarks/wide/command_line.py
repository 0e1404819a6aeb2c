"""The `turnkeep` program, run inside the worker so that its imports are paid for only once."""

import os
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

from wide.meter import metered

from turnkeep.__main__ import run


def settings(order):
    return [f"--set={key}={value}" for key, value in order.settings.items()]


def agent_flags(order):
    files = {"tools": order.tools, "mcp": order.mcp, "schema": order.schema}
    files["workspace"] = order.workspace
    return [
        *(f"--{flag}={file}" for flag, file in files.items() if file),
        *(f"--attach={file}" for file in order.attachments),
        *settings(order),
        "--allow=*",
    ]


def _listing(order):
    return ["sessions", *(["search", order.text] if order.text else ["list"]), "--limit=100"]


ACTIONS = {
    "turn": lambda order: ["ask", "--session", order.session, *agent_flags(order)],
    "map_": lambda order: ["map", order.file, "--job", order.session, *settings(order)],
    "read": lambda order: ["sessions", "show", order.session],
    "fork": lambda order: ["sessions", "fork", order.session],
    "export": lambda order: ["sessions", "export", order.session, "-o", order.file],
    "import_": lambda order: ["sessions", "import", order.file],
    "delete": lambda order: ["sessions", "delete", order.session],
    "list_": _listing,
}


def perform(order):
    """In the worker."""
    given, printed, errors = Path("stdin"), Path("stdout"), Path("stderr")
    given.write_text(order.text, "utf-8")
    with (
        given.open(encoding="utf-8") as sys.stdin,
        printed.open("w", encoding="utf-8") as out,
        errors.open("w", encoding="utf-8") as err,
        redirect_stdout(out),
        redirect_stderr(err),
        metered(os.getpid()) as cost,
    ):
        status = turnkeep(*ACTIONS[order.action](order), "--store", order.store)
    if status:
        raise AssertionError(f"The command failed: {errors.read_text('utf-8')[-2000:]}")
    return printed.read_text("utf-8"), cost


def turnkeep(*arguments):
    """Its exit status."""
    sys.argv = ["turnkeep", *arguments]
    try:
        run()
    except SystemExit as end:
        return end.code
