"""`turnkeep ask`: one turn."""

import select
import sys
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any

import click

from turnkeep.cli.chosen_session import open_chosen
from turnkeep.cli.flags import Flags
from turnkeep.cli.options import attach_option, endpoint_options, schema_option, session_options
from turnkeep.cli.output import json_option, print_json, reply_status
from turnkeep.cli.schema_file import read_schema
from turnkeep.core.errors import ConfigError
from turnkeep.core.inputs import decode_named
from turnkeep.util.limits import MAX_PROMPT_BYTES, MIB, read_rest

_SILENT_INPUT_SECONDS = 3


@click.command("ask")
@click.argument("words", nargs=-1, metavar="[PROMPT]")
@endpoint_options
@session_options
@attach_option
@schema_option
@json_option
def command(
    words: tuple[str, ...],
    attachments: list[Path | str],
    schema: Path | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Send a prompt, and print the answer.

    Piped input is added to the prompt. With no prompt, --continue and --session go on with a
    turn that failed or was interrupted.
    """
    from turnkeep.cli.printer import Printer
    from turnkeep.core.attachments import load

    flags = Flags(**options)
    prompt = "\n\n".join(part for part in (" ".join(words), _piped_input()) if part.strip())
    if not prompt and not attachments and not (flags.latest or flags.session_id):
        raise ConfigError('There is no prompt. Try: turnkeep ask "What is a turnkey?"')
    turn: dict[str, Any] = {
        "attachments": [load(each) for each in attachments],
        "output": schema and read_schema(schema),
    }
    agent = flags.agent(approve=flags.approver())
    if flags.session_id and not prompt and not attachments:
        agent.sessions.get(flags.session_id)  # To be resumed, it must not be created.
    agent, session = open_chosen(flags, agent)
    # Given for this turn too, a wrong value is refused, where a stored one would give way.
    turn |= {key: value for key, value in flags.values().items() if not agent.settings[key].trusted}
    printer = Printer(sys.stdout, is_json=as_json, is_structured=bool(schema))
    try:
        # What a tool prints is no part of the answer.
        with (
            redirect_stdout(sys.stderr),
            session.stream(prompt if prompt or attachments else None, **turn) as stream,
        ):
            for event in stream:
                printer.show(event)
    finally:
        printer.end_line()
    assert event.type == "done"
    printer.finish(event.reply, session.id)
    if as_json:
        print_json({"session": session.id, **event.reply.to_dict()})
    raise click.exceptions.Exit(reply_status(event.reply.stop_reason))


def _piped_input() -> str:
    if sys.stdin is None or sys.stdin.isatty():
        return ""
    with suppress(OSError, ValueError):  # Windows cannot watch a pipe.
        if not select.select([sys.stdin], [], [], _SILENT_INPUT_SECONDS)[0]:
            click.echo("Waiting for standard input to end. To send none, add </dev/null.", err=True)
    if (data := read_rest(sys.stdin.buffer, MAX_PROMPT_BYTES)) is None:
        raise ConfigError(f"The piped input is over {MAX_PROMPT_BYTES // MIB} MiB. Send less.")
    return decode_named(data, "standard input").text.replace("\r\n", "\n").strip("\n")
