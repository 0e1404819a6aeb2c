"""`--schema FILE`."""

import json
from pathlib import Path
from typing import Any

from turnkeep.core.errors import ConfigError


def read_schema(path: Path) -> dict[str, Any]:
    try:
        schema = json.loads(path.read_bytes())
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(schema, dict) or not schema:
        raise ConfigError(f'{path} must hold a JSON schema, such as {{"type": "object", ...}}.')
    return schema
