"""`--schema FILE`: the JSON schema that an answer must fit."""

import json
from pathlib import Path
from typing import Any

from turnkeep.core.errors import ConfigError
from turnkeep.core.limits import MIB, read_named_file

_MAX_BYTES = 16 * MIB


def read_schema(path: Path) -> dict[str, Any]:
    try:
        schema = json.loads(read_named_file(path, _MAX_BYTES))
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(schema, dict) or not schema:
        raise ConfigError(f'{path} must hold a JSON schema, such as {{"type": "object", ...}}.')
    return schema
