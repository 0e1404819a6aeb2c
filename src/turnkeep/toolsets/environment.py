"""The environment of a child process: ours, without turnkeep's keys and its store's password."""

import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

from turnkeep.core import config_file
from turnkeep.core.errors import ConfigError
from turnkeep.core.secrets import environment_secrets, is_secret, is_secret_variable, redact
from turnkeep.util.jsonio import Json

_KEY_NAME = re.compile(
    r"(ANTHROPIC|OPENAI|TURNKEEP)_\w*(KEY|TOKEN|SECRET|HEADERS)|AWS_BEARER_TOKEN_BEDROCK"
    r"|PG(SSL)?PASSWORD",
    re.IGNORECASE,
)
_POSTGRES_SCHEME = re.compile(r"^postgres(ql)?(\+\w+)?://", re.IGNORECASE)
_NAMING_SETTINGS = ("api_key_env", "key_env", "token_env")
_SEPARATORS = re.compile(r"""[\s=:,;@&'"]+""")


def without_keys() -> dict[str, str]:
    """A key is known by its variable's name or by its value, so a copy of one goes too."""
    named = {name for name in os.environ if _KEY_NAME.fullmatch(name)} | _named_in_config()
    keys = {os.environ.get(name, "").strip() for name in named}
    return {
        name: value
        for name, value in os.environ.items()
        if name not in named
        and not any(
            is_secret(word) or (word in keys and len(word) > 16) for word in _words(value.strip())
        )
    }


def without_secrets() -> dict[str, str]:
    """Without the user's own tokens and passwords too."""
    secrets = [each for each in environment_secrets() if each.looks_random]
    return {
        name: value
        for name, value in without_keys().items()
        if not is_secret_variable(name, value) and redact(value, secrets) == value
    }


def trusted_program(name: str, workspace: Path) -> str | None:
    """One that we run unasked, so none that a repository or a command put on PATH."""
    for folder in filter(os.path.isabs, os.get_exec_path()):
        if found := shutil.which(os.path.join(folder, name)):  # noqa: PTH118
            places = Path(found), Path(folder).resolve(), Path(found).resolve()
            if not any(each.is_relative_to(workspace) for each in places):
                return found
    return None


def _words(value: str) -> set[str]:
    words = {value, _POSTGRES_SCHEME.sub("postgresql://", value), *_SEPARATORS.split(value)}
    return {*words, *map(unquote, words)}


def _named_in_config() -> set[str]:
    try:
        return set(_variables_in(config_file.parse()))
    except ConfigError:  # A file that cannot be read has configured nothing.
        return set()


def _variables_in(table: Json) -> Iterator[str]:
    """Those of every preset, connector and upstream, in force or not."""
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _variables_in(value)
        elif key in _NAMING_SETTINGS:
            yield str(value)
