"""`turnkeep doctor`: what an endpoint does, tried for real."""

from __future__ import annotations

import shutil
import sys
import textwrap
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from turnkeep.cli.flags import Flags
from turnkeep.cli.options import endpoint_options
from turnkeep.cli.output import FAILED, json_option, print_json
from turnkeep.core.paths import config_file
from turnkeep.util.text import printable

if TYPE_CHECKING:
    from turnkeep.doctor import Finding

_PROBE_WIDTH, _VERDICT_WIDTH = 19, 14
_COLOURS = {"works": "green", "fails": "red", "lost": "red", "not complied": "yellow"}


@click.command("doctor")
@endpoint_options
@click.option("-y", "--yes", is_flag=True, help="Do not ask before spending tokens.")
@json_option
def command(yes: bool, as_json: bool, **options: Any) -> None:
    """Try an endpoint, and say what works and which settings fit."""
    from turnkeep.doctor import Checkup

    values = Flags(**options).values()
    with Checkup(values.pop("preset", None) or "default", **values) as checkup:
        click.echo(checkup.plan, err=True)
        if not yes and sys.stdin and sys.stdin.isatty():
            click.confirm("Go on?", default=True, abort=True, err=True)
        findings: list[Finding] = []
        for finding in checkup.run():
            if not as_json:
                _print_row(finding, is_first=not findings)
            findings.append(finding)
    if as_json:
        spent = {"requests": checkup.requests, "usage": checkup.usage.to_dict()}
        print_json({"findings": [*map(asdict, findings)], **spent, "preset": checkup.preset})
    elif checkup.preset:
        click.echo(f"\nSpent: {checkup.requests} requests · {checkup.usage}")
        click.echo(f"\nTo keep these settings, add this to the end of {config_file()}:\n")
        click.echo(printable(checkup.preset), nl=False)
    if any(finding.verdict == "fails" for finding in findings):
        raise click.exceptions.Exit(FAILED)


def _print_row(finding: Finding, *, is_first: bool) -> None:
    if is_first:
        click.secho(f"\n{'PROBE':{_PROBE_WIDTH}}{'RESULT':{_VERDICT_WIDTH}}DETAIL", bold=True)
    margin = _PROBE_WIDTH + _VERDICT_WIDTH
    width = max(40, shutil.get_terminal_size((120, 24)).columns - margin)
    paragraphs = [finding.detail, *(f"Quirk: {words}" for words in finding.quirks.values())]
    lines = [line for each in paragraphs for line in textwrap.wrap(printable(each), width)]
    verdict = click.style(f"{finding.verdict:{_VERDICT_WIDTH}}", fg=_COLOURS.get(finding.verdict))
    click.echo(f"{finding.probe:{_PROBE_WIDTH}}{verdict}" + f"\n{' ' * margin}".join(lines))
