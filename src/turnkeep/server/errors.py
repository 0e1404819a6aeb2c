"""The one shape of an error, and what a client may be told of one."""

import logging

from turnkeep import TurnkeepError
from turnkeep.util.jsonio import Json

log = logging.getLogger("turnkeep.server")

# The words of any other may hold a path, an address or whatever the program raised.
_QUOTABLE = {"invalid_request", "too_long", "rate_limit", "overloaded", "output", "queue_full"}
_SENTENCES = {
    "error": "Something went wrong on the server. Its log has the cause.",
    "config": "The server is not set up for this. Its log has the cause.",
    "store": "The server cannot reach its store. Its log has the cause.",
    "session_not_found": "There is no such session.",
    "session_busy": "The session is in the middle of a turn. Wait for it, or cancel it.",
    "cancelled": "The turn was cancelled.",
    "interrupted": "The turn was interrupted.",
}
_STATUSES = {"session_not_found": 404, "session_busy": 409, "queue_full": 429, "store": 503}


class Refusal(TurnkeepError):
    """The server's own words, which are meant for the client."""

    def __init__(self, message: str, status: int = 400, category: str = "invalid_request") -> None:
        super().__init__(message)
        self.status, self.category, self.retryable = status, category, status in (429, 503)


def told(error: Exception) -> Json:
    """For the client. What it is not told is logged."""
    if isinstance(error, Refusal):
        return error.to_dict()
    is_ours = isinstance(error, TurnkeepError)
    shown = public((error if isinstance(error, TurnkeepError) else TurnkeepError()).to_dict())
    if shown["category"] not in (*_QUOTABLE, "session_not_found", "session_busy", "cancelled"):
        log.error("%s: %s", type(error).__name__, error, exc_info=None if is_ours else error)
    return shown


def status_of(error: Exception) -> int:
    if isinstance(error, Refusal) and error.status:
        return error.status
    return _STATUSES.get(error.category, 500) if isinstance(error, TurnkeepError) else 500


def public(error: Json) -> Json:
    shown = TurnkeepError().to_dict()
    shown |= {key: error[key] for key in shown.keys() & error.keys()}
    if (category := shown["category"]) not in _QUOTABLE:
        failed = f"The model's endpoint failed ({category}). The server's log has the cause."
        shown["message"] = _SENTENCES.get(category, failed)
    return shown


def public_message(message: Json) -> Json:
    """Without the endpoint's address, and the words of a failure."""
    metadata = {key: value for key, value in message["metadata"].items() if key != "origin"}
    if "error" in metadata:
        metadata["error"] = public(metadata["error"])
    return message | {"metadata": metadata}


def public_event(event: Json) -> Json:
    match event:
        case {"type": "done", "reply": reply}:
            return event | {
                "reply": reply | {"messages": [*map(public_message, reply["messages"])]}
            }
        case {"type": "subagent"}:
            return event | {"event": public_event(event["event"])}
        case {"type": "notice", "kind": "retry" | "recovery", "details": details}:
            cause = public(details) if "category" in details else {}
            return event | {"text": "The request failed, and is made again.", "details": cause}
    return event
