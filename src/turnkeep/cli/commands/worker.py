"""`turnkeep worker`: run the turns that others submit."""

from typing import Any

import click

from turnkeep.cli.agent_file import load, worker_options
from turnkeep.core.listening import allow_sockets


@click.command("worker")
@worker_options
def command(**flags: Any) -> None:
    """Run the turns submitted to the `agent` of FILE.py, with its `prepare` if it has one."""
    _, agent, options = load(**flags)
    allow_sockets(options.get("concurrency", 0))
    click.echo(f"Working as {agent.name}.", err=True)
    agent.work(**options)
