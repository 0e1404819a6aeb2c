"""The event loop behind the sync API, in a thread of its own.

So the sync API works inside a running loop, and a turn stays cancellable while its reader is busy.
"""

import asyncio
import sys
import threading
from collections.abc import Callable, Coroutine
from concurrent import futures
from functools import partial
from typing import Any, TypeVar

from turnkeep.util.forks import reset_after_fork
from turnkeep.util.threads import in_thread, running_loop

T = TypeVar("T")


class _Loops:
    def __init__(self) -> None:
        self.reset()
        reset_after_fork(self)

    def reset(self) -> None:
        self._loops: list[asyncio.AbstractEventLoop] = []
        self._lock = threading.Lock()

    def get(self) -> asyncio.AbstractEventLoop:
        """An async tool that calls the sync API blocks its own loop, so it gets the next one."""
        running = running_loop()
        with self._lock:
            depth = self._loops.index(running) + 1 if running in self._loops else 0
            if depth == len(self._loops):
                self._loops.append(_start())
            return self._loops[depth]

    def shut_down(self) -> None:
        """What `asyncio.run` does last, and on which connection pools close."""
        ends = [
            asyncio.run_coroutine_threadsafe(each.shutdown_asyncgens(), each)
            for each in self._loops
        ]
        futures.wait(ends, timeout=1)


class _Executor(futures.ThreadPoolExecutor):
    """The usual one takes no work once the main thread has ended, though others may go on."""

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return in_thread(partial(fn, *args, **kwargs))


def _start() -> asyncio.AbstractEventLoop:
    if sys.platform == "win32":
        loop = asyncio.new_event_loop()
    else:
        import uvloop

        loop = uvloop.new_event_loop()
    loop.set_default_executor(_Executor())
    threading.Thread(target=loop.run_forever, name="turnkeep-loop", daemon=True).start()
    return loop


_loops = _Loops()
background_loop = _loops.get
shut_down_loops = _loops.shut_down


def wait_for(work: Coroutine[Any, Any, T]) -> T:
    future = asyncio.run_coroutine_threadsafe(work, background_loop())
    try:
        return future.result()
    finally:
        future.cancel()
