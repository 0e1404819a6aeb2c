"""`turnkeep ask`: one turn."""

import select
import sys
from contextlib import redirect_stdout, suppress
from typing import Any

import click

from turnkeep.cli.flags import Flags, endpoint_options, session_options
from turnkeep.cli.output import NO_ANSWER, json_option, print_json
from turnkeep.core.errors import ConfigError
from turnkeep.core.limits import MAX_PROMPT_BYTES, MIB

_SILENT_INPUT_SECONDS = 3


@click.command("ask")
@click.argument("words", nargs=-1, metavar="[PROMPT]")
@endpoint_options
@session_options
@json_option
def command(words: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Send a prompt, and print the answer.

    Piped input is added to the prompt. With no prompt, --continue and --session go on with a
    turn that failed or was interrupted.
    """
    from turnkeep.cli.printer import Printer

    flags = Flags.take(options)
    prompt = "\n\n".join(part for part in (" ".join(words), _piped_input()) if part.strip())
    if not prompt and not (flags.latest or flags.session_id):
        raise ConfigError('There is no prompt. Try: turnkeep ask "What is a turnkey?"')
    _, session = flags.session(flags.agent())
    printer = Printer(sys.stdout, is_json=as_json)
    try:
        # What a tool prints is no part of the answer.
        with redirect_stdout(sys.stderr), session.stream(prompt or None) as stream:
            for event in stream:
                printer.show(event)
    finally:
        printer.end_line()
    assert event.type == "done"
    printer.finish(event.reply, session.id)
    if as_json:
        print_json({"session": session.id, **event.reply.to_dict()})
    if event.reply.stop_reason not in ("end_turn", "stop_sequence"):
        raise click.exceptions.Exit(NO_ANSWER)


def _piped_input() -> str:
    if sys.stdin is None or sys.stdin.isatty():
        return ""
    with suppress(OSError, ValueError):  # Windows cannot watch a pipe.
        if not select.select([sys.stdin], [], [], _SILENT_INPUT_SECONDS)[0]:
            click.echo("Waiting for standard input to end. To send none, add </dev/null.", err=True)
    data = sys.stdin.buffer.read(MAX_PROMPT_BYTES + 1)
    if len(data) > MAX_PROMPT_BYTES:
        raise ConfigError(f"The piped input is over {MAX_PROMPT_BYTES // MIB} MiB. Send less.")
    with suppress(UnicodeDecodeError):
        if "\0" not in (text := data.decode("utf-8-sig")):
            return text.replace("\r\n", "\n").strip("\n")
    raise ConfigError("The piped input is not UTF-8 text. Convert it first, with iconv for one.")
