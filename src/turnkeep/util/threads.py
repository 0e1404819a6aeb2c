"""Blocking work, off the event loop.

These are daemon threads, unlike an executor's, so an abandoned tool cannot hold up the exit.
"""

import asyncio
import contextlib
import contextvars
import inspect
import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from turnkeep.util.forks import reset_after_fork

T = TypeVar("T")

_IDLE_SECONDS = 0.25


class _Unstoppable(asyncio.Future[Any]):
    """A task that is cancelled while it waits for one learns of that only once it is done."""

    def cancel(self, msg: Any = None) -> bool:
        return False


class Workers:
    """Up to `limit` threads, which start when there is work and end soon after there is none."""

    def __init__(self, name: str, limit: int) -> None:
        self._name, self._limit = name, limit
        self.reset()
        reset_after_fork(self)

    def reset(self) -> None:
        self._jobs: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._lock = threading.Lock()
        self._threads = self._unfinished = 0

    def run(self, function: Callable[..., T], *arguments: Any) -> "asyncio.Future[T]":
        """Call the function in a thread, with the caller's context variables."""
        return self._submit(asyncio.get_running_loop().create_future(), function, arguments)

    async def run_to_the_end(self, function: Callable[..., T], *arguments: Any) -> T:
        """The same, for work that must not be left half done. See `to_the_end`."""
        return await to_the_end(self._submit(_Unstoppable(), function, arguments))

    def _submit(
        self, future: "asyncio.Future[T]", function: Callable[..., T], arguments: tuple[Any, ...]
    ) -> "asyncio.Future[T]":
        loop, context = future.get_loop(), contextvars.copy_context()

        def job() -> None:
            outcome: tuple[Any, BaseException | None]
            try:
                outcome = context.run(function, *arguments), None
            except StopIteration as error:  # A future refuses to hold one.
                outcome = None, RuntimeError(repr(error))
            except BaseException as error:
                outcome = None, error
            with self._lock:
                self._unfinished -= 1
            with contextlib.suppress(RuntimeError):  # The loop closed while the work went on.
                loop.call_soon_threadsafe(_settle, future, *outcome)

        with self._lock:
            if self._threads <= self._unfinished and self._threads < self._limit:
                threading.Thread(target=self._work, name=self._name, daemon=True).start()
                self._threads += 1
            self._unfinished += 1
        self._jobs.put(job)
        return future

    def _work(self) -> None:
        while True:
            try:
                self._jobs.get(timeout=_IDLE_SECONDS)()
            except Empty:
                with self._lock:
                    if self._threads > self._unfinished:
                        self._threads -= 1
                        return


def _settle(future: "asyncio.Future[Any]", value: Any, error: BaseException | None) -> None:
    if future.cancelled():
        return
    if error is None:
        future.set_result(value)
    else:
        future.set_exception(error)


async def to_the_end(future: "asyncio.Future[T]") -> T:
    """Wait for work that must not be left half done. A cancel takes effect at the next wait."""
    cancelled = False
    try:
        while not future.done():
            try:
                await (future if type(future) is _Unstoppable else asyncio.shield(future))
            except asyncio.CancelledError:
                cancelled = True
        return future.result()
    finally:
        if cancelled and (task := asyncio.current_task()):
            task.uncancel()
            task.cancel()


def running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def is_cancelling() -> bool:
    task = asyncio.current_task()
    return bool(task and task.cancelling())


async def checkpoint() -> None:
    """Let a cancel that waited for `to_the_end` take effect now."""
    if is_cancelling():
        await asyncio.sleep(0)
        raise asyncio.CancelledError  # It was delivered before, and a callback swallowed it.


in_thread = Workers("turnkeep-worker", limit=4096).run


class Stop:
    """Tells work that cannot be cancelled, such as a thread's, that it is no longer wanted."""

    __slots__ = ("_callbacks", "is_set")

    def __init__(self) -> None:
        self.is_set = False
        self._callbacks: list[Callable[[], object]] = []

    def set(self) -> None:
        self.is_set = True
        for callback in self._callbacks[:]:
            callback()

    def then(self, callback: Callable[[], object]) -> None:
        self._callbacks.append(callback)
        if self.is_set:
            callback()


current_stop: contextvars.ContextVar[Stop | None] = contextvars.ContextVar("stop", default=None)


async def call(function: Callable[..., Any], *arguments: Any, is_async: bool | None = None) -> Any:
    """Call a user's function without blocking the loop, be it sync or async."""
    if inspect.iscoroutinefunction(function) if is_async is None else is_async:
        return await function(*arguments)
    value = await in_thread(function, *arguments)
    return await value if inspect.isawaitable(value) else value
