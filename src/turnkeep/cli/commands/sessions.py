"""`turnkeep sessions`: the stored sessions."""

from __future__ import annotations

import sys
from datetime import datetime
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import click

import turnkeep
from turnkeep.app.file_names import export_format
from turnkeep.cli.chosen_session import open_stored, whole_id
from turnkeep.cli.options import store_option, together
from turnkeep.cli.output import FAILED, json_option, print_json, print_table
from turnkeep.core.errors import ConfigError, SessionBusy, TurnkeepError
from turnkeep.util.text import printable

if TYPE_CHECKING:
    from turnkeep import Agent, Message
    from turnkeep.agent.sessions import Format

_listing_options = together(
    click.option("--owner", help="Only this owner's."),
    click.option(
        "--limit",
        type=click.IntRange(min=1),
        default=50,
        show_default=True,
        help="The most listed.",
    ),
    click.option("--after", metavar="ID", help="Begin after this session, for the next page."),
    store_option,
    json_option,
)


@click.group("sessions")
def command() -> None:
    """List, search, show, fork, export, import and delete stored sessions, and undo their edits."""


@command.command("list")
@_listing_options
def list_sessions(**options: Any) -> None:
    """List sessions, the one last used first."""
    _print_listing("There are no sessions.", **options)


@command.command()
@click.argument("words", nargs=-1, required=True)
@_listing_options
def search(words: tuple[str, ...], **options: Any) -> None:
    """List the sessions that have all these words, or words that begin so."""
    _print_listing("No session has those words.", query=" ".join(words), **options)


@command.command()
@click.argument("session_id", metavar="ID")
@click.option("--all", "everything", is_flag=True, help="With failed and rewound turns too.")
@store_option
@json_option
def show(session_id: str, everything: bool, store: str, as_json: bool) -> None:
    """Print a session's messages."""
    agent = turnkeep.Agent(store=store)
    session = open_stored(agent, whole_id(agent, session_id))
    messages = session.all_messages() if everything else session.messages
    if as_json:
        about = {"id": session.id, "title": session.title, "overrides": session.overrides}
        history = {"messages": messages, "native_messages": session.native_messages}
        print_json({**about, "usage": session.usage.to_dict(), **history})
    else:
        click.echo(
            "\n\n".join([*map(_render, messages), click.style(str(session.usage), dim=True)])
        )


@command.command()
@click.argument("session_id", metavar="ID")
@click.option("--at", type=int, metavar="N", help="Keep the first N turns; -1 drops the last.")
@click.option("--id", "new_id", metavar="ID", help="The new session's id.")
@store_option
@json_option
def fork(session_id: str, at: int | None, new_id: str | None, store: str, as_json: bool) -> None:
    """Make a new session that shares this one's history, and print its id."""
    agent = turnkeep.Agent(store=store)
    session = open_stored(agent, whole_id(agent, session_id))
    _print_new(agent, session.fork(at, id=new_id).id, as_json)


@command.command()
@click.argument("session_id", metavar="ID")
@click.option(
    "--format",
    "chosen",
    type=click.Choice(["jsonl", "markdown", "html"], case_sensitive=False),
    help="By default, as the file's suffix says, or else jsonl: the one that can be imported.",
)
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False),
    default="-",
    metavar="FILE",
    help="By default, standard output.",
)
@store_option
def export(session_id: str, chosen: Format | None, output: str, store: str) -> None:
    """Write a session as lossless JSON lines, as Markdown or as one HTML page."""
    chosen = chosen or export_format(Path(output)) or "jsonl"
    agent = turnkeep.Agent(store=store)
    data = agent.sessions.export(whole_id(agent, session_id), chosen).encode()
    if output == "-":
        return click.echo(data, nl=False)
    try:
        Path(output).write_bytes(data)
    except OSError as error:
        raise ConfigError(f"Cannot write {output}: {error.strerror}.") from None
    return None


@command.command("import")
@click.argument("file", type=click.Path(dir_okay=False, allow_dash=True))
@click.option("--id", "new_id", metavar="ID", help="In place of the id that it was exported with.")
@click.option("--owner", help="Whose session it becomes.")
@store_option
@json_option
def import_(file: str, new_id: str | None, owner: str | None, store: str, as_json: bool) -> None:
    """Add a session from a jsonl export (- for standard input), and print its id."""
    agent = turnkeep.Agent(store=store)
    source: IO[bytes] | Path = click.open_file("-", "rb") if file == "-" else Path(file)
    _print_new(agent, agent.sessions.import_(source, id=new_id, owner=owner).id, as_json)


@command.command()
@click.argument("session_ids", metavar="ID...", nargs=-1)
@click.option("--all-of", metavar="OWNER", help="All of this owner's, such as job:NAME.")
@store_option
def delete(session_ids: tuple[str, ...], all_of: str | None, store: str) -> None:
    """Delete sessions and their text. Forks keep what they share."""
    if bool(session_ids) == bool(all_of):
        raise ConfigError("Name the sessions to delete, or give --all-of OWNER.")
    from turnkeep.toolsets.snapshots import forget

    sessions = turnkeep.Agent(store=store).sessions
    if all_of:
        session_ids = tuple(each["id"] for each in sessions.list(owner=all_of, limit=None))
        deleted = f"{sessions.delete_all(owner=all_of):,} sessions"
    else:
        sessions.delete(*session_ids)
        deleted = ", ".join(dict.fromkeys(session_ids))
    forget(*session_ids)
    click.echo(f"Deleted {deleted}.", err=True)


@command.command()
@click.argument("session_id", metavar="ID")
@click.option("--workspace", "folder", default=".", metavar="DIR", help="By default, this folder.")
@click.option("--redo", is_flag=True, help="Take back the last undo instead.")
@click.option(
    "--overwrite/--keep", default=None, help="What to do with files that were changed since."
)
@store_option
def undo(session_id: str, folder: str, redo: bool, overwrite: bool | None, store: str) -> None:
    """Put back the files that a session's last turn changed. Repeat it to go further back."""
    from turnkeep.toolsets import Conflict, Workspace
    from turnkeep.toolsets.snapshots import NOT_COVERED

    session, workspace = open_stored(turnkeep.Agent(store=store), session_id), Workspace(folder)
    if session.status == "running":
        raise SessionBusy("The session is in the middle of a turn. Stop it, or let it finish.")
    restore = workspace.snapshots.redo if redo else workspace.snapshots.undo
    try:
        restored = restore(session, overwrite=overwrite)
    except Conflict as conflict:
        if not (sys.stdin and sys.stdin.isatty()):
            advice = "Nothing was put back. Add --keep to leave those alone, or --overwrite."
            raise TurnkeepError(f"{conflict} {advice}") from None
        answer = click.confirm(printable(f"{conflict} Overwrite them too?"), err=True)
        restored = restore(session, overwrite=answer)
    where = NOT_COVERED if restored.paths else f"(In {workspace.folder}.)"
    click.echo(printable(f"{restored} {where}"), err=True)
    raise click.exceptions.Exit(FAILED if restored.failed else 0)


def _print_listing(if_empty: str, store: str, as_json: bool, **filters: Any) -> None:
    # Loading the engine would take most of a listing's time. Only a search needs the plugins.
    from turnkeep.store.listing import recent
    from turnkeep.store.location import database_at

    given = {name: value for name, value in filters.items() if value is not None}
    if "query" in given:
        found = turnkeep.Agent(store=store).sessions.list(**given)
    else:
        found = recent(database_at(store), **given)
    if as_json:
        print_json(found)
    elif found:
        rows = [(each["id"], _local_time(each["updated"]), each["title"]) for each in found]
        print_table(("ID", "LAST USED", "TITLE"), rows)
    else:
        click.echo(if_empty, err=True)


def _print_new(agent: Agent, session_id: str | None, as_json: bool) -> None:
    assert session_id
    if as_json:
        print_json(agent.sessions.get(session_id))
    else:
        click.echo(session_id)


def _local_time(moment: str) -> str:
    return f"{datetime.fromisoformat(moment).astimezone():%Y-%m-%d %H:%M}"


def _render(message: Message) -> str:
    from turnkeep.archive.transcript import heading, parts

    lines = (
        click.style(text, dim=True, italic=True) if kind == "reasoning" else text
        for kind, text in parts(message)
    )
    return "\n".join([click.style(heading(message), bold=True), *lines])
