"""Failures as a client sees them: Anthropic's statuses, types and body."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from turnkeep.core.overflow import says_too_long
from turnkeep.core.secrets import Secret, redact
from turnkeep.util.jsonio import Json, clean_text
from turnkeep.util.text import one_line

_MESSAGE_WIDTH = 600
_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    402: "billing_error",
    404: "not_found_error",
    405: "invalid_request_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    504: "timeout_error",
    529: "overloaded_error",
}
_OUR_STATUS = {408: 504, 503: 529} | {each: each for each in (402, 404, 413, 429, 504, 529)}
_STATUS_BY_UPSTREAM_TYPE = {
    "invalid_request_error": 400,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "overloaded_error": 529,
    "unavailable_error": 503,
}
_TOO_LONG = "prompt is too long"
_PLAIN_HEADER = re.compile(r"[ -~]{1,64}")
_NO_RETRY = {"x-should-retry": "false"}


class ApiError(Exception):
    """Ends a request. The message goes to the client alone, since it may quote the prompt."""

    def __init__(
        self, status: int, message: str, headers: Mapping[str, str] | None = None, cause: str = ""
    ) -> None:
        super().__init__(clean_text(message))
        self.status = status
        self.type = _TYPES[status]
        self.headers = headers or {}
        self.cause = cause
        """For the log: the gateway's own words, with nothing of the request or the reply."""
        self.upstream_status: int | None = None
        self.upstream_words = ""

    @property
    def is_overflow(self) -> bool:
        return self.cause == _TOO_LONG

    @property
    def is_outage(self) -> bool:
        """Or a rate limit: what another model may not suffer from."""
        return (self.status == 429 or self.status >= 500) and self.headers != _NO_RETRY

    def body(self, request_id: str) -> Json:
        error = {"type": self.type, "message": str(self)}
        return {"type": "error", "error": error, "request_id": request_id}


def invalid(path: str, problem: str) -> ApiError:
    return ApiError(400, f"{path}: {problem}")


def shown(value: Any, width: int = 80) -> str:
    """A client's own word, short enough for a message."""
    return one_line(str(value), width)


def upstream_fault(what: str, advice: str = "", *, status: int = 500) -> ApiError:
    return ApiError(status, f"The upstream {what}. {advice}".strip(), cause=f"upstream {what}")


def too_long(detail: str) -> ApiError:
    # Clients look for these first words, and then shorten their history.
    return ApiError(400, f"{_TOO_LONG}: {detail}", cause=_TOO_LONG)


def from_upstream(
    status: int, body: Any, headers: Mapping[str, str], keys: Iterable[Secret]
) -> ApiError:
    """An upstream's error, in any of its shapes. One inside a reply has the status 200."""
    detail = body[0] if isinstance(body, list) and body else body
    if isinstance(detail, dict):
        detail = detail.get("error") or detail
    if not isinstance(detail, dict):
        detail = {"message": detail}
    if status == 200:
        code = detail.get("code")
        by_type = _STATUS_BY_UPSTREAM_TYPE.get(str(detail.get("type")), 500)
        named = _STATUS_BY_UPSTREAM_TYPE.get(str(code), by_type)
        status = code if isinstance(code, int) and 400 <= code < 600 else named

    cause = f"upstream answered {status}"
    if status in (401, 403):
        # The client's own key is good. The upstream's words are left out: they quote parts of keys.
        message = f"The upstream refused the gateway's key ({status}). Its operator must check it."
        return ApiError(500, message, _NO_RETRY, cause)
    if 300 <= status < 400:
        message = "The upstream redirects, and is not followed. The operator must correct its URL."
        return ApiError(500, message, _NO_RETRY, cause)

    said = str(detail.get("message") or detail.get("detail") or "no reason given")
    if isinstance(more := detail.get("metadata"), dict) and more.get("raw"):
        said += f": {more['raw']}"  # OpenRouter's own words are only "Provider returned error".
    words = one_line(redact(said, keys), _MESSAGE_WIDTH)
    if status != 429 and says_too_long(f"{words} {detail.get('code')} {detail.get('type')}"):
        error = too_long(words)
    else:
        ours = _OUR_STATUS.get(status, 400 if 400 <= status < 500 else 500)
        error = ApiError(ours, f"The upstream answered {status}: {words}", _waits(headers), cause)
    error.upstream_status, error.upstream_words = status, words
    return error


def _waits(headers: Mapping[str, str]) -> dict[str, str]:
    return {
        name: headers[name]
        for name in ("retry-after", "retry-after-ms")
        if _PLAIN_HEADER.fullmatch(headers.get(name, ""))
    }
