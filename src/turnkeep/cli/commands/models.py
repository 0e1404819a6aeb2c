"""`turnkeep models`: what the endpoint lists."""

from typing import Any

import click

from turnkeep.cli.flags import Flags
from turnkeep.cli.options import endpoint_options
from turnkeep.cli.output import FAILED, json_option, print_json, print_table

_INPUTS = ("images", "documents")


@click.command("models")
@endpoint_options
@json_option
def command(as_json: bool, **options: Any) -> None:
    """List the endpoint's models, with their limits, thinking modes and effort levels."""
    with Flags(**options).endpoint_agent() as agent:
        agent.session().check_ready()
        models = agent.models()
    if as_json:
        print_json(models)
    elif models:
        heading = "ID", "NAME", "CONTEXT", "OUTPUT", "THINKING", "EFFORT", "TAKES"
        print_table(heading, [_row(model) for model in models])
    if not models:
        click.echo("No models were listed. One that you name with --model may work.", err=True)
        raise click.exceptions.Exit(FAILED)


def _row(model: dict[str, Any]) -> tuple[object, ...]:
    reasoning: dict[str, Any] = next(
        (model[key] for key in model if key.endswith("reasoning_controls")), {}
    )
    limits = model.get("max_input_tokens"), model.get("max_tokens")
    return (
        model["id"],
        model.get("display_name") != model["id"] and model.get("display_name"),
        *(limit and f"{limit:,}" for limit in limits),
        ",".join(reasoning.get("modes", ())),
        ",".join(reasoning.get("effort_levels", ())),
        ",".join(tag for tag in _INPUTS if tag in model.get("tags", ())),
    )
