"""`--schema FILE`: the JSON schema that an answer must fit."""

import json
from pathlib import Path
from typing import Any

from turnkeep.core.errors import ConfigError
from turnkeep.core.limits import MIB, read_within

_MAX_BYTES = 16 * MIB


def read_schema(path: Path) -> dict[str, Any]:
    try:
        if (data := read_within(path, _MAX_BYTES)) is None:
            raise ConfigError(f"{path} is over {_MAX_BYTES // MIB} MiB. Is it the right file?")
        schema = json.loads(data)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(schema, dict) or not schema:
        raise ConfigError(f'{path} must hold a JSON schema, such as {{"type": "object", ...}}.')
    return schema
