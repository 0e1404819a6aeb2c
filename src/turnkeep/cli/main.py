"""The `turnkeep` command: its subcommands, and how errors become exit statuses."""

import io
import logging
import pkgutil
import sys
from importlib import import_module
from typing import Any, TextIO

import click

from turnkeep.cli import commands
from turnkeep.cli.output import CANCELLED, FAILED, IS_PLAIN, exit_status, print_error
from turnkeep.core.errors import ProviderRequestCancelled, TurnkeepError
from turnkeep.util.text import printable


class _Turnkeep(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [module.name for module in pkgutil.iter_modules(commands.__path__)]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        command: click.Command = import_module(f"{commands.__name__}.{cmd_name}").command
        return command

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """With no command it is `chat`, except that bare `turnkeep` in a pipe prints the help."""
        first = args[0] if args else "-"
        has_no_command = first.startswith("-") and first not in ("-h", "--help", "--version")
        is_interactive = sys.stdin and sys.stdout and sys.stdin.isatty() and sys.stdout.isatty()
        if has_no_command and (args or is_interactive) and not ctx.resilient_parsing:
            args, ctx.meta[IS_PLAIN] = ["chat", *args], True
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except TurnkeepError as error:
            print_error(error)
            ctx.exit(exit_status(error))
        except BrokenPipeError:
            raise  # Click ends quietly, as `head` expects.
        except OSError as error:
            where = f": {error.filename}" if error.filename else ""
            print_error(TurnkeepError(f"{error.strerror or error}{where}."))
            ctx.exit(FAILED)
        except KeyboardInterrupt:
            print_error(ProviderRequestCancelled("Cancelled."))
            ctx.exit(CANCELLED)


class _PrintableLog(logging.StreamHandler[TextIO]):
    """A record may quote an endpoint, a model or a tool."""

    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


@click.group(cls=_Turnkeep, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="turnkeep")
def main() -> None:
    """Agents on the Anthropic Messages protocol, in conversations that last."""
    logging.basicConfig(format="%(message)s", handlers=[_PrintableLog()])
    sys.stdout, sys.stderr = sys.stdout or io.StringIO(), sys.stderr or io.StringIO()  # If closed.
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # Left to itself, Windows writes a pipe in its code page, and doubles the CR of a CRLF.
            stream.reconfigure(encoding="utf-8", errors="replace", newline="")
