"""`--schema FILE`: the JSON schema that an answer must fit."""

import json
from pathlib import Path
from typing import Any

from turnkeep.core.errors import ConfigError
from turnkeep.core.inputs import decode_named, read_named_file
from turnkeep.util.limits import MIB

_MAX_BYTES = 16 * MIB


def read_schema(path: Path) -> dict[str, Any]:
    text = decode_named(read_named_file(path, _MAX_BYTES), path).text
    try:
        schema = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(schema, dict) or not schema:
        raise ConfigError(f'{path} must hold a JSON schema, such as {{"type": "object", ...}}.')
    return schema
