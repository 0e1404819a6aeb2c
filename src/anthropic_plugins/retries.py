"""When to try again. The SDK's own retries can sleep for days, and miss errors inside a stream."""

import random

from turnkeep.core.errors import ProviderError

_FIRST_SECONDS = 0.5
_MAX_SECONDS = 8.0
_MAX_ASKED_SECONDS = 60.0


def delay_before_retry(error: ProviderError, retries_made: int, max_retries: int) -> float | None:
    """None if the error should be raised."""
    if not error.retryable or retries_made >= max_retries:
        return None
    if error.retry_after is not None:
        # Coming back sooner than asked is futile, and waiting longer is the caller's decision.
        return error.retry_after if error.retry_after <= _MAX_ASKED_SECONDS else None
    ceiling = min(_MAX_SECONDS, _FIRST_SECONDS * 2.0 ** min(retries_made, 8))
    return ceiling * random.uniform(0.75, 1.0)
