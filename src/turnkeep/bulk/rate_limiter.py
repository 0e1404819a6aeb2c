"""One rate limit for all the workers of a job.

A refusal stops them all for as long as the endpoint asks, and halves how many may be out at once.
Each success widens that a little. So the job settles just under a limit that it was never told.

A cached prefix can be read only once a reply has begun, so one request goes ahead to write it.
"""

import asyncio
import heapq
import itertools
import time
from typing import NamedTuple

from turnkeep.core.errors import ProviderError
from turnkeep.core.events import Emit
from turnkeep.core.plugins import RequestState
from turnkeep.core.registry import Active
from turnkeep.util.jsonio import Json

FIRST_SECONDS = 0.25
_MAX_ASKED_SECONDS = 600.0
_MAX_TRIES = 9  # With no advice from the endpoint, that is about a minute.
_MAX_FAILURES_IN_A_ROW = 3
_MAX_HEAD_START_SECONDS = 30.0


class _First(NamedTuple):
    cacheable: Json
    """The parts of its prefix that are long enough to be cached, by name."""
    begun: asyncio.Event


class RateLimiter:
    def __init__(self, concurrency: int) -> None:
        self._widest = self._width = float(concurrency)
        self._out = 0
        self._closed_until = 0.0
        self._slowdowns = 0
        self._failures = 0
        self._last_error: ProviderError | None = None
        self._tickets = itertools.count()
        self._waiting: list[tuple[int, asyncio.Future[None]]] = []
        self._timer: asyncio.TimerHandle | None = None
        self._first: _First | None = None

    async def send(self, active: Active, state: RequestState, emit: Emit | None) -> None:
        features = state["features"]
        features["paced"] = True
        if not (cacheable := features.get("cacheable")):
            return await self._send(active, state, emit)
        while self._first and self._shared(cacheable) and not self._first.begun.is_set():
            await self._first.begun.wait()
        if self._first:
            features["shared"] = self._shared(cacheable)
            return await self._send(active, state, emit)
        self._first = first = _First(cacheable, asyncio.Event())
        features |= {"shared": list(cacheable), "on_cached": first.begun.set}
        timer = asyncio.get_running_loop().call_later(_MAX_HEAD_START_SECONDS, first.begun.set)
        try:  # A reply's events are observed only where they have a reader.
            return await self._send(active, state, emit or (lambda _: None))
        except ProviderError as error:
            if not first.begun.is_set() and not error.retryable:
                self._first = None  # The fault may be this input's, so the next goes ahead.
            raise
        finally:
            timer.cancel()
            first.begun.set()

    def _shared(self, cacheable: Json) -> list[str]:
        theirs = self._first.cacheable if self._first else {}
        return [name for name, part in cacheable.items() if theirs.get(name) == part]

    async def _send(self, active: Active, state: RequestState, emit: Emit | None) -> None:
        ticket = next(self._tickets)  # Kept through refusals, so the longest wait ends first.
        for tries in itertools.count(1):
            await self._enter(ticket)
            slowdowns = self._slowdowns
            try:
                if self._last_error and self._failures >= _MAX_FAILURES_IN_A_ROW:
                    raise _unsent(self._last_error)
                await active.provider.send(state, active.extensions, emit)
            except ProviderError as error:
                is_limit = error.category == "rate_limit" and error.retryable
                has_way_out = error.category in state["features"].get("recoverable", ())
                if not is_limit or has_way_out or not self._slow_down(error, tries, slowdowns):
                    raise
            else:
                self._width = min(self._widest, self._width + 1 / self._width)
                self._failures = 0
                return
            finally:
                self._leave()

    def _slow_down(self, error: ProviderError, tries: int, slowdowns: int) -> bool:
        """False if the request should fail after all."""
        if self._failures >= _MAX_FAILURES_IN_A_ROW:
            return False
        if slowdowns == self._slowdowns:  # Requests that went out together count as one refusal.
            self._slowdowns += 1
            self._width = max(1.0, self._width / 2)
        if tries == _MAX_TRIES or (error.retry_after or 0) > _MAX_ASKED_SECONDS:
            self._failures, self._last_error = self._failures + 1, error
            return False
        # Advice is rounded, at times down to nothing, so the pause grows even where there is some.
        first = FIRST_SECONDS if error.retry_after is None else FIRST_SECONDS / 10
        pause = max(error.retry_after or 0, first * 2 ** (tries - 1))
        self._closed_until = max(self._closed_until, time.monotonic() + pause)
        return True

    async def _enter(self, ticket: int) -> None:
        admitted = asyncio.get_running_loop().create_future()
        heapq.heappush(self._waiting, (ticket, admitted))
        self._admit()
        try:
            await admitted
        except asyncio.CancelledError:
            if not admitted.cancelled():
                self._leave()
            raise

    def _leave(self) -> None:
        self._out -= 1
        self._admit()

    def _admit(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._waiting and (wait := self._closed_until - time.monotonic()) > 0:
            self._timer = asyncio.get_running_loop().call_later(wait, self._admit)
            return
        while self._waiting and self._out < int(self._width):
            if not (admitted := heapq.heappop(self._waiting)[1]).cancelled():
                self._out += 1
                admitted.set_result(None)


def _unsent(last: ProviderError) -> ProviderError:
    words = f"Not sent, since the endpoint keeps refusing. Run the job again later. {last}"
    return ProviderError(words, category=last.category, retryable=True, status=last.status)
