"""A timeout on silence. Moving a timer at each read would cost a sixth of a delta's CPU."""

import asyncio
import time


class Silence:
    """Ends `limit` once `heard` is old enough. Its timer looks only when that could be so."""

    def __init__(self, limit: asyncio.Timeout, seconds: float) -> None:
        self.heard = time.monotonic()
        self._limit, self._seconds = limit, seconds
        self._timer = asyncio.get_running_loop().call_later(seconds, self._look)

    def end_in(self, seconds: float) -> None:
        """Whatever is heard meanwhile."""
        self.stop()
        if not self._limit.expired():
            self._limit.reschedule(asyncio.get_running_loop().time() + seconds)

    def stop(self) -> None:
        self._timer.cancel()

    def _look(self) -> None:
        if (left := self.heard + self._seconds - time.monotonic()) > 0:
            self._timer = asyncio.get_running_loop().call_later(left, self._look)
        else:
            self.end_in(0)
