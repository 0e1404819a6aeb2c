"""The environment of a child process: ours, without turnkeep's keys."""

import os
import re
from contextlib import suppress

from turnkeep.agent import config_file
from turnkeep.core.errors import ConfigError
from turnkeep.core.secrets import is_secret

_KEY_NAME = re.compile(
    r"(ANTHROPIC|TURNKEEP)_\w*(KEY|TOKEN|SECRET|HEADERS)|AWS_BEARER_TOKEN_BEDROCK", re.IGNORECASE
)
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
            is_secret(word) or (word in keys and len(word) > 16)
            for word in (value.strip(), *_SEPARATORS.split(value))
        )
    }


def _named_in_config() -> set[str]:
    """Those of every preset, in force or not."""
    with suppress(ConfigError):  # A file that cannot be read has configured nothing.
        top = config_file.parse()
        tables = (top, *config_file.presets(top).values())
        return {str(table["api_key_env"]) for table in tables if "api_key_env" in table}
    return set()
