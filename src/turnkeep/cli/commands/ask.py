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
from turnkeep.cli.output import WANTS_JSON, json_option, print_json, reply_status
from turnkeep.cli.schema_file import read_schema
from turnkeep.core.errors import ConfigError
from turnkeep.core.events import Event
from turnkeep.core.inputs import decode_named
from turnkeep.util.jsonio import Json
from turnkeep.util.limits import MAX_PROMPT_BYTES, MIB, read_rest

_SILENT_INPUT_SECONDS = 3


@click.command("ask")
@click.argument("words", nargs=-1, metavar="[PROMPT]")
@endpoint_options
@session_options
@attach_option
@schema_option
@json_option
@click.option("--events", is_flag=True, help="Print each event as a line of JSON.")
def command(
    words: tuple[str, ...],
    attachments: list[Path | str],
    schema: Path | None,
    as_json: bool,
    events: bool,
    **options: Any,
) -> None:
    """Send a prompt, and print the answer.

    Piped input is added to the prompt. With no prompt, --continue and --session go on with a
    turn that failed or was interrupted.
    """
    from turnkeep.cli.approvals import Approver
    from turnkeep.cli.printer import Printer
    from turnkeep.core.attachments import load

    flags = Flags(**options)
    if events and as_json:
        raise ConfigError("Give only one of --json and --events.")
    click.get_current_context().meta[WANTS_JSON] = "events" if events else as_json
    typed = _expanded(flags, " ".join(words))  # Piped text is data, and never a command.
    prompt = "\n\n".join(part for part in (typed, _piped_input()) if part.strip())
    if not prompt and not attachments and not (flags.latest or flags.session_id):
        raise ConfigError('There is no prompt. Try: turnkeep ask "What is a turnkey?"')
    turn: dict[str, Any] = {
        "attachments": [load(each) for each in attachments],
        "output": schema and read_schema(schema),
    }
    agent = flags.agent(approve=(approver := Approver(flags)))
    if flags.session_id and not prompt and not attachments:
        agent.sessions.get(flags.session_id)  # To be resumed, it must not be created.
    agent, session = open_chosen(flags, agent)
    # Given for this turn too, a wrong value is refused, where a stored one would give way.
    turn |= {key: value for key, value in flags.values().items() if not agent.settings[key].trusted}
    printer = Printer(sys.stdout, is_json=as_json or events, is_structured=bool(schema))
    if flags.workspace:
        printer.introduce(flags.workspace)
    lines, denied = sys.stdout, []
    try:
        # What a tool prints is no part of the answer.
        with (
            redirect_stdout(sys.stderr),
            session.stream(prompt if prompt or attachments else None, **turn) as stream,
        ):
            for event in stream:
                denied += _denied(event)
                if events:
                    print_json(event.to_dict(), lines)
                else:
                    printer.show(event)
    finally:
        printer.end_line()
        printer.tell_unasked(approver.unasked)
        if flags.workspace:
            flags.workspace.close()
    assert event.type == "done"
    printer.finish(event.reply, session.id)
    if as_json:
        print_json({"session": session.id, **event.reply.to_dict(), "denied": denied})
    raise click.exceptions.Exit(reply_status(event.reply.stop_reason))


def _expanded(flags: Flags, typed: str) -> str:
    if not typed.startswith("/"):
        return typed
    from turnkeep.toolsets.knowledge import Knowledge

    return (flags.workspace or Knowledge(None, flags.permissions)).expand(typed)


def _denied(event: Event) -> list[Json]:
    if event.type == "subagent":
        return _denied(event.event)
    if event.type == "tool_result" and event.denied:
        return [{"call_id": event.call_id, "name": event.name, "input": event.input}]
    return []


def _piped_input() -> str:
    if sys.stdin is None or sys.stdin.isatty():
        return ""
    with suppress(OSError, ValueError):  # Windows cannot watch a pipe.
        if not select.select([sys.stdin], [], [], _SILENT_INPUT_SECONDS)[0]:
            click.echo("Waiting for standard input to end. To send none, add </dev/null.", err=True)
    if (data := read_rest(sys.stdin.buffer, MAX_PROMPT_BYTES)) is None:
        raise ConfigError(f"The piped input is over {MAX_PROMPT_BYTES // MIB} MiB. Send less.")
    return decode_named(data, "standard input").text.replace("\r\n", "\n").strip("\n")
