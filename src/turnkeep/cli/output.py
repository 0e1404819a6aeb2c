"""What all commands print alike: JSON, tables and errors."""

import json
from collections.abc import Callable, Sequence
from typing import Any, TextIO, TypeVar

import click

from turnkeep.app.wording import explained
from turnkeep.core.errors import TurnkeepError
from turnkeep.util.text import one_line, printable

FAILED, WRONG_USAGE, NO_ANSWER, CANCELLED = 1, 2, 3, 130
_STATUS_BY_CATEGORY = {
    "config": WRONG_USAGE,
    "session_not_found": WRONG_USAGE,
    "output": NO_ANSWER,
    "cancelled": CANCELLED,
}
WANTS_JSON, IS_PLAIN = "turnkeep.json", "turnkeep.plain"  # Keys of click's `meta`.

Command = TypeVar("Command", bound=Callable[..., Any])


def json_option(command: Command) -> Command:
    def remember(context: click.Context, _: click.Parameter, value: bool) -> bool:
        context.meta[WANTS_JSON] = value  # So that an error is JSON too.
        return value

    flag = click.option("--json", "as_json", is_flag=True, callback=remember, help="Print JSON.")
    return flag(command)


def exit_status(error: TurnkeepError) -> int:
    return _STATUS_BY_CATEGORY.get(error.category, FAILED)


def reply_status(stop_reason: str) -> int:
    return 0 if stop_reason in ("end_turn", "stop_sequence") else NO_ANSWER


def print_json(value: Any, file: TextIO | None = None) -> None:
    click.echo(json.dumps(value), file)  # ASCII: no terminal obeys it, no encoding mangles it.


def print_error(error: TurnkeepError) -> None:
    if wanted := click.get_current_context().meta.get(WANTS_JSON):
        print_json({**({"type": "error"} if wanted == "events" else {}), "error": error.to_dict()})
        return
    label = "" if error.category == "cancelled" else click.style("Error: ", fg="red", bold=True)
    click.echo(f"{label}{printable(explained(error))}", err=True)


def print_table(heading: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    cells = [list(heading), *([one_line(str(cell or "-"), 200) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
    click.echo("\n".join([click.style(lines[0], bold=True), *lines[1:]]))
