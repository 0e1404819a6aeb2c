"""`turnkeep usage`: tokens and cost of the stored sessions."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from turnkeep.cli.options import store_option
from turnkeep.cli.output import json_option, print_json, print_table

if TYPE_CHECKING:
    from turnkeep.agent.spending import Grouping, Spending

_COLUMNS = ("REPLIES", "IN", "OUT", "CACHE READ", "CACHE WRITE", "HIT RATE", "COST")


@click.command("usage")
@click.option(
    "--by",
    type=click.Choice(["day", "model", "session", "owner"], case_sensitive=False),
    default="day",
    show_default=True,
    help="What each row sums.",
)
@click.option("--since", metavar="DATE", help="From this day on, such as 2027-01-31.")
@click.option("--until", metavar="DATE", help="Up to and including this day.")
@click.option("--owner", help="Only this owner's sessions.")
@store_option
@json_option
def command(
    by: Grouping, since: str | None, until: str | None, owner: str | None, store: str, as_json: bool
) -> None:
    """Show tokens, cache hit rate and cost."""
    from turnkeep import Agent
    from turnkeep.agent.spending import total

    sums = Agent(store=store).usage(by, since=since, until=until, owner=owner or ...)
    whole = total(sums)
    if as_json:
        print_json({"by": by, "rows": [each.to_dict() for each in sums], "total": whole.to_dict()})
    elif not sums:
        click.echo("There are no stored replies to count.", err=True)
    else:
        nameless = {"session": "(deleted)", "owner": "(none)"}.get(by, "(unknown)")
        names = [*(each.key or nameless for each in sums), "Total"]
        figures = map(_figures, [*sums, whole])
        named = [(name, *row) for name, row in zip(names, figures, strict=True)]
        print_table((by.upper(), *_COLUMNS), named)
        if whole.usage.estimated:
            click.echo("Requests that broke off are counted by an estimate.", err=True)
        if whole.unpriced:
            count = f"{whole.unpriced:,} of {whole.replies:,}"
            click.echo(f"Replies with no price: {count}. The prices setting gives one.", err=True)


def _figures(each: Spending) -> tuple[str, ...]:
    usage = each.usage
    parts = (
        (each.replies, "{:,}"),
        (usage.input_tokens, "{:,}"),
        (usage.output_tokens, "{:,}"),
        (usage.cache_read_tokens, "{:,}"),
        (usage.cache_write_tokens, "{:,}"),
        (each.cache_hit_rate, "{:.0%}"),
        (usage.cost, "${:,.4f}+" if each.unpriced else "${:,.4f}"),
    )
    return tuple("-" if value is None else form.format(value) for value, form in parts)
