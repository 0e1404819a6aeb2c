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
            read_only=flags.read_only,
            allows=flags.allows,
            attachments=attachments,
            prompt=" ".join(words),
            is_fresh=not (flags.session_id or flags.latest),
        )

    app = run(make_app)
    if app.session.id and app.session.title:
        click.echo(f"To go on: {_reopening(app.session.id, flags.store)}", err=True)
    raise click.exceptions.Exit(app.return_code or 0)


def _reopening(session_id: str, store: str) -> str:
    words = ["turnkeep", "chat", "--session", session_id]
    if store != "default":
        words += ["--store", "URL" if "://" in store else store]  # A URL may hold a password.
    return printable(shlex.join(words))
