"""docs/cli.md names each command and option that there is, and no other."""

import re

import click
from support import ROOT

from turnkeep.cli.main import main

PAGE = (ROOT / "docs" / "cli.md").read_text("utf-8")
LONG_OPTION = re.compile(r"--[a-z-]+")


def options_by_command(command, *path):
    if not isinstance(command, click.Group):
        names = {name for each in command.params for name in each.opts + each.secondary_opts}
        return {" ".join(path): {name for name in names if name.startswith("-")}}
    context, found = click.Context(command), {}
    for name in command.list_commands(context):
        found |= options_by_command(command.get_command(context, name), *path, name)
    return found


def rows_under(heading):
    level = heading.partition(" ")[0]
    section = PAGE.partition(f"\n{heading}\n")[2].partition(f"\n{level} ")[0]
    return [line.split("|")[1:] for line in section.splitlines() if line.startswith("| `")]


def explained_under(heading):
    return {name for row in rows_under(heading) for name in re.findall(r"`(-[a-z-]+)", row[0])}


def test_each_command_is_listed_with_just_the_options_that_it_takes():
    listed = {}
    for synopsis, options, *_ in rows_under("## Commands"):
        groups = (explained_under(f"### {g} options") for g in re.findall(r"\[(\w+)\]", options))
        named = " ".join([options, *(name for group in groups for name in group)])
        listed[" ".join(re.findall(r"\b[a-z]+\b", synopsis))] = set(LONG_OPTION.findall(named))

    assert listed == {
        command: set(filter(LONG_OPTION.match, options))
        for command, options in options_by_command(main).items()
    }


def test_each_option_is_explained():
    taken = options_by_command(main)
    gateway = (ROOT / "docs" / "gateway.md").read_text("utf-8").replace("_", "-")

    for option in taken.pop("serve") - {"--no-tolerate"}:
        assert re.search(f"`(--)?{option[2:]}`", gateway), option
    assert explained_under("## Options") == set().union(*taken.values())
