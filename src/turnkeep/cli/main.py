"""The `turnkeep` command: its subcommands, and how errors become exit statuses."""

import io
import logging
import sys
from typing import Any

import click

from turnkeep.cli.ask import ask
from turnkeep.cli.output import CANCELLED, exit_status, print_error
from turnkeep.cli.sessions import sessions
from turnkeep.core.errors import ProviderRequestCancelled, TurnkeepError


class _Turnkeep(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except TurnkeepError as error:
            print_error(error)
            ctx.exit(exit_status(error))
        except KeyboardInterrupt:
            print_error(ProviderRequestCancelled("Cancelled."))
            ctx.exit(CANCELLED)


@click.group(cls=_Turnkeep, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="turnkeep")
def main() -> None:
    """Agents on the Anthropic Messages protocol, in conversations that last."""
    logging.basicConfig(format="%(message)s")
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")


main.add_command(ask)
main.add_command(sessions)
