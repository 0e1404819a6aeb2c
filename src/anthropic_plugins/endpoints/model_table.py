"""Looking a Claude model up in a table of patterns."""

import re
from functools import cache, lru_cache

from anthropic_plugins.endpoints.profiles import load_table
from turnkeep.util.jsonio import Json

# Cloud platforms put a region and a vendor before the name, and a date or a version after it.
# A Bedrock ARN ends in such an id.
_ID = r"(?:arn:[^/]+/)?(?:[\w-]+\.)*claude-(?:{})(?:[-@]\d{{8}})?(?:-v\d+(?::\d+)?)?"


@cache
def _rows(table: str) -> list[tuple[re.Pattern[str], Json]]:
    return [
        (re.compile(_ID.format(row.pop("pattern"))), row) for row in load_table(table)["models"]
    ]


@lru_cache(maxsize=256)
def look_up(table: str, model_id: str) -> Json:
    """The model's row, or nothing: a model that is not listed is not guessed at."""
    return next((row for pattern, row in _rows(table) if pattern.fullmatch(model_id)), {})
