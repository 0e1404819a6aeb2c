"""Every error that turnkeep raises on purpose. Messages name the cause and hold no secret."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import Any


class TurnkeepError(Exception):
    """The base of them all. The four attributes reach hooks, events, `--json` and logs alike."""

    category = "error"
    retryable = False
    status: int | None = None
    provider_request_id: str | None = None

    def to_dict(self) -> dict[str, Any]:
        return {
            "category": self.category,
            "message": str(self),
            "retryable": self.retryable,
            "status": self.status,
            "provider_request_id": self.provider_request_id,
        }


class ConfigError(TurnkeepError):
    """A setting or an argument is wrong. Raised before a request is paid for."""

    category = "config"


class StoreError(TurnkeepError):
    """The store cannot be read or written. What was committed before is intact."""

    category = "store"


class SessionBusy(TurnkeepError):
    """Another turn of this session is running or queued. `request_id` names it."""

    category = "session_busy"
    retryable = True

    def __init__(self, message: str, request_id: str | None = None) -> None:
        super().__init__(message)
        self.request_id = request_id


class QueueFull(TurnkeepError):
    """An owner has as many unfinished submitted turns as `max_queued` allows."""

    category = "queue_full"
    retryable = True


class SessionNotFound(TurnkeepError):
    """There is no such session, or it is another owner's."""

    category = "session_not_found"


class OutputError(TurnkeepError):
    """A turn ended without valid structured output. `reply` has the turn."""

    category = "output"

    def __init__(self, message: str, reply: Any = None) -> None:
        super().__init__(message)
        self.reply = reply


class ProviderRequestCancelled(TurnkeepError):
    """The turn was cancelled. Its prompt and finished tool results are kept."""

    category = "cancelled"


class TurnInterrupted(ProviderRequestCancelled):
    """The turn's writer died or was drained. A resume goes on with it."""

    category = "interrupted"
    retryable = True


class ProviderError(TurnkeepError):
    """The endpoint could not be reached, or it refused or broke off the request.

    `category` is invalid_request, too_long, authentication, billing, permission, not_found,
    conflict, rate_limit, overloaded, server, timeout, connection, redirect, local or, in a batch,
    cancelled. `code` is the endpoint's own, and `retry_after` is in seconds.
    """

    retries_made = 0

    def __init__(
        self,
        message: str,
        *,
        category: str = "server",
        retryable: bool = False,
        status: int | None = None,
        provider_request_id: str | None = None,
        code: str | None = None,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message)
        self.category = category
        self.retryable = retryable
        self.status = status
        self.provider_request_id = provider_request_id
        self.code = code
        self.retry_after = retry_after


class ProtocolError(ProviderError):
    """The endpoint's answer was malformed or unfinished."""

    def __init__(self, message: str, *, retryable: bool = False) -> None:
        super().__init__(message, category="protocol", retryable=retryable)


def from_dict(stored: Mapping[str, Any]) -> TurnkeepError:
    """An error like the one that gave this `to_dict`, which may be in another process."""
    category = stored.get("category", "error")
    kinds: dict[str, type[TurnkeepError]] = {"error": TurnkeepError, "protocol": ProtocolError}
    kinds = {each.category: each for each in TurnkeepError.__subclasses__()} | kinds
    error = kinds.get(category, ProviderError)(stored["message"])
    vars(error).update(
        {key: stored[key] for key in error.to_dict().keys() & stored.keys() - {"message"}}
    )
    return error


def suggest(wrong: str, choices: Iterable[str]) -> str:
    """A sentence that names the nearest choice, or all of them when none is near."""
    options = sorted(choices)
    if nearest := get_close_matches(wrong.lower(), options, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(options) or 'none'}."
