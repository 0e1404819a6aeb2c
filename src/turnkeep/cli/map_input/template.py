"""`--template`: a prompt with `{name}` where a record's field goes."""

import json
import re
from typing import Any

from turnkeep.cli.map_input.records import folded
from turnkeep.core.errors import ConfigError, suggest
from turnkeep.util.jsonio import Json

# Unlike `str.format`, it takes any column's name, and leaves the braces of JSON alone.
_FIELD = re.compile(r'\{(\{[^{}"\n]+\})\}|\{([^{}"\n]+)\}')


class Template:
    def __init__(self, text: str) -> None:
        self._text = text
        self._folded = {found[2]: folded(found[2]) for found in _FIELD.finditer(text) if found[2]}
        self.names = list(self._folded)
        if not self.names:
            raise ConfigError(
                "--template names no field, so every prompt would be the same. Write a column's "
                "name in single braces, as in {city}; or {prompt} for a plain line."
            )

    def fill(self, fields: Json) -> str:
        """`fields` has folded names. A value is never searched for braces of its own."""
        for name, key in self._folded.items():
            if key not in fields:
                raise ValueError(f"it has no {name!r} for --template. {suggest(name, fields)}")
        return _FIELD.sub(lambda at: at[1] or _written(fields[self._folded[at[2]]]), self._text)


def _written(value: Any) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
