"""`turnkeep chat`: the terminal app."""

import re
import shlex
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from turnkeep.cli.chosen_session import open_chosen, whole_id
from turnkeep.cli.flags import Flags
from turnkeep.cli.options import attach_option, endpoint_options, session_options
from turnkeep.cli.output import IS_PLAIN
from turnkeep.cli.project import wants_this_folder
from turnkeep.core.errors import ConfigError
from turnkeep.util.text import printable


@click.command("chat")
@click.argument("words", nargs=-1, metavar="[PROMPT]")
@endpoint_options
@session_options
@attach_option
def command(words: tuple[str, ...], attachments: list[Path | str], **options: Any) -> None:
    """Talk in the terminal app. Plain `turnkeep` does the same."""
    if not (sys.stdin and sys.stdin.isatty() and sys.stdout.isatty()):
        raise ConfigError("The app needs a terminal. In a pipe or a script, use `turnkeep ask`.")
    if find_spec("textual") is None:
        raise ConfigError('The app needs Textual. In turnkeep\'s folder: pip install ".[app]"')
    is_open = click.get_current_context().meta.get(IS_PLAIN) and not options["workspace_folder"]
    if is_open and wants_this_folder():
        options["workspace_folder"] = "."
    from turnkeep import Agent
    from turnkeep.app.chat_app import ChatApp
    from turnkeep.app.launch import run
    from turnkeep.app.memory import Preferences

    if re.fullmatch("[0-9a-f]{4,11}", options["session_id"] or "") and not options["no_store"]:
        options["session_id"] = whole_id(Agent(store=options["store"]), options["session_id"])
    flags = Flags(**options)

    def make_app() -> ChatApp:
        agent, session = open_chosen(
            flags, flags.agent(), must_be_ready=False, preferred=Preferences.load().sessions
        )
        return ChatApp(
            agent,
            session,
            workspace=flags.workspace,
            mcp=flags.mcp,
            permissions=flags.permissions,
            attachments=attachments,
            prompt=" ".join(words),
            is_fresh=not (flags.session_id or flags.latest),
        )

    app = run(make_app)
    if app.session.id and app.session.title:
        click.echo(f"To go on: {_reopening(app.session.id, flags)}", err=True)
    raise click.exceptions.Exit(app.return_code or 0)


def _reopening(session_id: str, flags: Flags) -> str:
    """With the tools and the denials, which no session stores."""
    words = ["turnkeep", "chat", "--session", session_id]
    if (store := flags.store) != "default":
        words += ["--store", "URL" if "://" in store else store]  # A URL may hold a password.
    folders = [flags.workspace.folder] if flags.workspace else []
    for flag, given in [
        ("--workspace", folders),
        ("--mcp", flags.mcp_files),
        ("--tools", flags.tool_files),
    ]:
        words += [word for path in given for word in (flag, str(path.absolute()))]
    words += [word for rule in flags.denied for word in ("--deny", rule)]
    words += ["--read-only"] * bool(flags.read_only and (flags.workspace or flags.mcp_files))
    return printable(shlex.join(words))
