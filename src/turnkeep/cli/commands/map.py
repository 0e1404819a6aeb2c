"""`turnkeep map`: many prompts in, and a line of JSON out for each."""

import json
import logging
import sys
from collections import Counter
from contextlib import closing, redirect_stdout
from pathlib import Path
from typing import Any, BinaryIO

import click

from turnkeep.cli.flags import Flags
from turnkeep.cli.options import agent_options, endpoint_options, schema_option, store_option
from turnkeep.cli.output import FAILED, NO_ANSWER, reply_status
from turnkeep.cli.schema_file import read_schema
from turnkeep.core.errors import ConfigError, OutputError, TurnkeepError


@click.command("map")
@click.argument("source", metavar="[FILE]", type=click.File("rb"), default="-")
@endpoint_options
@agent_options
@schema_option
@click.option("-t", "--template", help="The prompt, with {name} for a column or a field.")
@click.option(
    "--input-format",
    type=click.Choice(["jsonl", "csv", "lines"], case_sensitive=False),
    help="By default, as the file's suffix or its text says.",
)
@click.option(
    "--attach-from",
    multiple=True,
    metavar="DIR",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Let the input attach files of this folder too.",
)
@click.option(
    "-n",
    "--concurrency",
    type=click.IntRange(min=1),
    default=8,
    show_default=True,
    help="The most prompts at once.",
)
@click.option("--job", metavar="NAME", help="Keep each result, and go on after a crash.")
@click.option("--batch", is_flag=True, help="Use Message Batches: half the price, within a day.")
@store_option
def command(
    source: BinaryIO,
    schema: Path | None,
    template: str | None,
    input_format: str | None,
    attach_from: tuple[Path, ...],
    concurrency: int,
    job: str | None,
    batch: bool,
    **options: Any,
) -> None:
    """Send each line or row of FILE, or of piped input, as a prompt of its own.

    \b
    A line is plain text, a JSON string, or an object:
      {"key": "a", "prompt": "Describe it.", "attachments": ["a.png"]}
    A CSV has a column named prompt, or its columns fill a template:
      turnkeep map reviews.csv --template "Is this praise? {text}"

    Each result is printed as a line of JSON as soon as it is in. A job that is run again prints
    all its results again, and asks only for those that it lacks.
    """
    from turnkeep.cli.map_input.prompts import read_prompts
    from turnkeep.core.usage import Usage

    if source.isatty():
        raise ConfigError("There is no input. Try: turnkeep map prompts.jsonl > results.jsonl")
    prompts = read_prompts(source, input_format, template, attach_from)
    inputs = {key: prompt.input for key, prompt in prompts.items()}
    agent = Flags(**options, no_store=job is None).endpoint_agent()
    output = read_schema(schema) if schema else None
    results = agent.map(inputs, output=output, concurrency=concurrency, job=job, batch=batch)
    logging.getLogger("turnkeep.batches").setLevel(logging.INFO)  # Else hours pass in silence.
    out, statuses, usage = sys.stdout, Counter[int](), Usage()
    bar = click.progressbar(
        results,
        length=len(inputs),
        show_pos=True,
        file=sys.stderr,
        hidden=out.isatty() or not sys.stderr.isatty(),  # It would be drawn across the results.
    )
    # What a tool prints is no result.
    with redirect_stdout(sys.stderr), closing(results), bar:
        for key, result in bar:
            reply = result.reply if isinstance(result, OutputError) else result
            if reply and not isinstance(reply, TurnkeepError):
                usage += reply.usage
            statuses[_status(result)] += 1
            own = {"fields": fields} if (fields := prompts[key].fields) else {}
            print(json.dumps({"key": key, **own, **_shown(result)}), file=out, flush=True)
    counts = f"{statuses[0]:,} answered, {statuses[NO_ANSWER]:,} short, {statuses[FAILED]:,} failed"
    totals = Usage.from_dict(usage.known() | {"seconds": None})  # Side by side, times do not add.
    click.echo(f"{counts} · {totals}", err=True)
    raise click.exceptions.Exit(next((each for each in (FAILED, NO_ANSWER) if statuses[each]), 0))


def _status(result: Any) -> int:
    if isinstance(result, TurnkeepError):
        return NO_ANSWER if isinstance(result, OutputError) else FAILED
    return reply_status(result.stop_reason)


def _shown(result: Any) -> dict[str, Any]:
    if isinstance(result, TurnkeepError):
        return {"error": result.to_dict()}
    return {name: value for name, value in result.to_dict().items() if name != "messages"}
