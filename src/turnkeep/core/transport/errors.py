"""An endpoint's error, in whichever shape it came, as a bounded and redacted ProviderError."""

import time
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple

from turnkeep.core.errors import ProviderError
from turnkeep.core.overflow import says_too_long
from turnkeep.core.secrets import Secret, redact
from turnkeep.util.jsonio import as_mapping
from turnkeep.util.text import one_line

_MESSAGE_WIDTH = 600

_BY_STATUS = {
    401: "authentication",
    402: "billing",
    403: "permission",
    404: "not_found",
    408: "timeout",
    409: "conflict",
    413: "too_long",
    429: "rate_limit",
    503: "overloaded",
    504: "timeout",
    529: "overloaded",
}
_BY_STATUS_CLASS = {3: "redirect", 4: "invalid_request"}
_RETRYABLE = {"conflict", "rate_limit", "timeout", "overloaded", "server"}
ADVICE = {
    "authentication": "Check the key: api_key, api_key_env, or {key}.",
    "not_found": "Check base_url and the id. For a model's, `turnkeep models` lists them.",
    "too_long": "The request is too long for this model: send less, or lower max_tokens.",
    "redirect": "Redirects are not followed, since the key would go along. Change base_url.",
}
NO_MORE_FILES = (
    "This process has too many open files to connect. Raise the limit with `ulimit -n`, or run "
    "fewer requests at once."
)


class Vocabulary(NamedTuple):
    """How one vendor names its errors. Both mappings give a category."""

    by_type: Mapping[str, str]
    """Counts where the status says little."""
    by_code: Mapping[str, str]
    """Counts before the status."""
    spend_limits: Collection[str]
    """The codes that look like a rate limit, and that no wait cures."""
    key: str
    """Where else a key may come from."""


def safe(text: object, secrets: Iterable[Secret], width: int = _MESSAGE_WIDTH) -> str:
    """Redacted before it is cut, or half a key could be left."""
    return one_line(redact(str(text), secrets).encode(errors="replace").decode(), width)


def from_response(
    status: int | None,
    body: Any,
    headers: Mapping[str, str],
    secrets: list[Secret],
    vocabulary: Vocabulary,
) -> ProviderError:
    """Also for an `error` event (status 200) and a batch's result (None), which go by type."""
    if isinstance(body, list) and body:  # Google wraps the error of a stream in a list.
        body = body[0]
    outer = body if isinstance(body, dict) else {"message": body}
    detail = outer["error"] if isinstance(outer.get("error"), dict) else outer
    said = detail.get("message"), detail.get("Message"), outer.get("error"), outer.get("detail")
    words = safe(next(filter(None, said), ""), secrets)
    code = as_mapping(detail.get("details")).get("error_code")
    if not code and isinstance(detail.get("code"), str):
        code = detail["code"]

    category = (
        vocabulary.by_code.get(str(code))
        or _BY_STATUS.get(status or 200)
        or vocabulary.by_type.get(str(detail.get("type")))
        or _BY_STATUS_CLASS.get((status or 200) // 100, "server")
    )
    if category in ("invalid_request", "server") and says_too_long(words):
        category = "too_long"
    retryable = category in _RETRYABLE and str(code) not in vocabulary.spend_limits
    if status != 200 and (told := headers.get("x-should-retry")) in ("true", "false"):
        retryable = told == "true"

    request_id = request_id_in(headers) or outer.get("request_id")
    how = {200: "broke off its reply", None: "gave no reply"}.get(status, f"answered {status}")
    message = f"The endpoint {how} ({category}): {words.rstrip('.') or 'no reason given'}."
    return ProviderError(
        f"{message} {ADVICE.get(category, '').format(key=vocabulary.key)}".strip(),
        category=category,
        retryable=retryable,
        status=status,
        provider_request_id=safe(request_id, secrets, 128) if request_id else None,
        code=safe(code, secrets, 128) if code else None,
        retry_after=_retry_after(headers),
    )


def request_id_in(headers: Mapping[str, str]) -> str | None:
    return (
        headers.get("request-id") or headers.get("x-amzn-requestid") or headers.get("x-request-id")
    )


def _retry_after(headers: Mapping[str, str]) -> float | None:
    with suppress(KeyError, ValueError):
        return max(0.0, float(headers["retry-after-ms"]) / 1000)
    with suppress(KeyError, ValueError):
        return max(0.0, float(headers["retry-after"]))
    with suppress(KeyError, ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return None
