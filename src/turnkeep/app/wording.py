"""What the app and the command line put into words alike. It needs no Textual."""

import json
from typing import Any

from turnkeep.core.errors import TurnkeepError

DISCARDED = "That reply is void, and the model is asked again."


def plain(value: Any) -> str:
    """As a user would type it: a string as it is, and all else as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def explained(error: Exception) -> str:
    if not isinstance(error, TurnkeepError):
        return f"{type(error).__name__}: {error}"
    request = error.provider_request_id
    return f"{error} (request {request})" if request else str(error)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
