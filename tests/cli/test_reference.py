"""The reference for the command line is its help, so nothing may lack that."""

import click

from turnkeep.cli.main import main


def unexplained(command):
    options = [each for each in command.params if isinstance(each, click.Option)]
    yield from (f"{command.name}: {each.name}" for each in (command, *options) if not each.help)
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from unexplained(command.get_command(context, name))


def test_each_command_and_option_has_help():
    assert list(unexplained(main)) == []
