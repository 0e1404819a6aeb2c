"""`turnkeep sessions`: the stored sessions."""

from __future__ import annotations

import json
from datetime import datetime
from typing import TYPE_CHECKING

import click

from turnkeep.cli.flags import open_stored, store_option
from turnkeep.cli.output import json_option, print_json, print_table
from turnkeep.core.text import printable

if TYPE_CHECKING:
    from turnkeep import Agent, Message


def _agent(store: str) -> Agent:
    from turnkeep import Agent

    return Agent(store=store)


@click.group("sessions")
def command() -> None:
    """List, show and delete stored sessions."""


@command.command("list")
@click.option("--owner", help="Only this owner's.")
@click.option("--limit", type=click.IntRange(min=1), default=50, show_default=True)
@click.option("--after", metavar="ID", help="Begin after this session, for the next page.")
@store_option
@json_option
def list_sessions(
    owner: str | None, limit: int, after: str | None, store: str, as_json: bool
) -> None:
    """List sessions, the one last used first."""
    found = _agent(store).sessions.list(owner=owner, limit=limit, after=after)
    if as_json:
        print_json(found)
    elif found:
        rows = [(each["id"], _local_time(each["updated"]), each["title"]) for each in found]
        print_table(("ID", "LAST USED", "TITLE"), rows)
    else:
        click.echo("There are no sessions.", err=True)


@command.command()
@click.argument("session_id", metavar="ID")
@click.option("--all", "everything", is_flag=True, help="With failed and rewound turns too.")
@store_option
@json_option
def show(session_id: str, everything: bool, store: str, as_json: bool) -> None:
    """Print a session's messages."""
    session = open_stored(_agent(store), session_id)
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
@click.argument("session_ids", metavar="ID...", nargs=-1, required=True)
@store_option
def delete(session_ids: tuple[str, ...], store: str) -> None:
    """Delete sessions and their text. Forks keep what they share."""
    catalog = _agent(store).sessions
    for session_id in dict.fromkeys(catalog.get(each)["id"] for each in session_ids):
        catalog.delete(session_id)
        click.echo(f"Deleted {session_id}.", err=True)


def _local_time(moment: str) -> str:
    return f"{datetime.fromisoformat(moment).astimezone():%Y-%m-%d %H:%M}"


def _render(message: Message) -> str:
    metadata, content = message["metadata"], message["content"]
    marks = [
        metadata.get("name"),
        metadata.get("is_error") and "error",
        metadata.get("partial") and metadata["stop_reason"],
        metadata.get("set_aside") and "set aside",
    ]
    heading = " · ".join([message["role"], *filter(None, marks)])
    calls = metadata.get("tool_calls", ())
    lines = [
        content
        if isinstance(content, str)
        else " ".join(b.get("text") or f"[{b['type']}]" for b in content),
        *(f"→ {call['name']}({json.dumps(call['input'], ensure_ascii=False)})" for call in calls),
        metadata.get("error", {}).get("message"),
    ]
    reasoning = metadata.get("reasoning")
    return "\n".join(
        [
            click.style(printable(heading), bold=True),
            *([click.style(printable(reasoning), dim=True, italic=True)] if reasoning else []),
            *map(printable, filter(None, lines)),
        ]
    )
