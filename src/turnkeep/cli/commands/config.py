"""`turnkeep config`: the settings in force, and config.toml."""

import json
import sys
from typing import Any

import click
from click.shell_completion import CompletionItem

from turnkeep.app.wording import plain
from turnkeep.cli.flags import Flags, setting_named
from turnkeep.cli.options import endpoint_options
from turnkeep.cli.output import json_option, print_json, print_table
from turnkeep.core.errors import ConfigError
from turnkeep.core.inputs import decode_named
from turnkeep.core.paths import config_file
from turnkeep.util.limits import MIB, read_rest

_MAX_VALUE_BYTES = MIB
_preset_option = click.option("--preset", help="Change this preset, not the file's top level.")


def _keys(_: click.Context, __: click.Parameter, begun: str) -> list[CompletionItem]:
    from turnkeep.core.registry import Registry

    settings = Registry().schema.settings.values()
    return [CompletionItem(s.key, help=s.description) for s in settings if s.key.startswith(begun)]


@click.group("config")
def command() -> None:
    """Show and change settings."""


@command.command()
def path() -> None:
    """Print where config.toml is, or would be."""
    click.echo(config_file())


@command.command()
@endpoint_options
@json_option
def show(as_json: bool, **options: Any) -> None:
    """Print each setting, with where its value came from. Keys are hidden."""
    from turnkeep.core.secrets import Secret, redact

    config, rows = Flags(**options).endpoint_agent().config, {}
    for key in sorted(config):
        value = repr(config[key]) if isinstance(config[key], Secret) else config[key]
        source = "flag" if config.sources[key] == "agent" else config.sources[key]
        rows[key] = {"value": value, "source": source}
    rows = json.loads(redact(json.dumps(rows), config.secrets))
    if as_json:
        print_json(rows)
    else:
        cells = [
            (key, row["source"], None if row["value"] is None else plain(row["value"]))
            for key, row in rows.items()
        ]
        print_table(("SETTING", "FROM", "VALUE"), cells)


@command.command("set", context_settings={"ignore_unknown_options": True})
@click.argument("words", metavar="KEY VALUE", nargs=-1, required=True, shell_complete=_keys)
@_preset_option
@click.option("--default", "make_default", is_flag=True, help="Use the preset when none is named.")
def set_values(words: tuple[str, ...], preset: str | None, make_default: bool) -> None:
    """Save a setting in config.toml, or several as KEY=VALUE KEY=VALUE.

    Lists and mappings are JSON. The value - is asked for, or read from a pipe, which keeps a key
    out of the shell's history.
    """
    if len(words) == 2 and "=" not in words[0]:
        words = ("=".join(words),)
    if not all("=" in word for word in words):
        raise ConfigError("Give KEY VALUE, or KEY=VALUE for each of several settings.")
    values = {}
    for key, _, text in (word.partition("=") for word in words):
        setting = setting_named(key)
        if text == "-":
            text = _read_value(setting.key, is_secret=setting.secret)
        values[setting.key] = setting.parse(text) if text else None
    _save(values, preset, make_default)


@command.command()
@click.argument("keys", metavar="KEY...", nargs=-1, required=True, shell_complete=_keys)
@_preset_option
def unset(keys: tuple[str, ...], preset: str | None) -> None:
    """Remove settings from config.toml."""
    _save(dict.fromkeys(keys), preset)


def _read_value(key: str, *, is_secret: bool) -> str:
    if sys.stdin and sys.stdin.isatty():
        return str(click.prompt(key, hide_input=is_secret, err=True))
    # A hidden prompt would read the terminal, and ignore the pipe.
    data = read_rest(sys.stdin.buffer, _MAX_VALUE_BYTES) if sys.stdin else None
    text = decode_named(data or b"", "standard input").text.replace("\r\n", "\n").strip()
    if not text:
        raise ConfigError(f"Standard input has no value for {key}. It takes up to 1 MiB of text.")
    # A password manager prints its notes below the key.
    return text.partition("\n")[0].strip() if is_secret and text[0] != "{" else text


def _save(values: dict[str, Any], preset: str | None, make_default: bool = False) -> None:
    from turnkeep.agent.config_edit import save_settings

    click.echo(f"Saved in {save_settings(values, preset, make_default)}.", err=True)
