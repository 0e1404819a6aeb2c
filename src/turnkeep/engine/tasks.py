"""Turns in flight: each is a task on some event loop, which any thread can cancel or await."""

import asyncio
import atexit
import contextlib
import threading
import weakref
from collections.abc import Awaitable, Callable
from concurrent import futures
from typing import Any

from turnkeep.core.errors import ConfigError, ProviderRequestCancelled
from turnkeep.util.forks import reset_after_fork
from turnkeep.util.sync_loop import shut_down_loops
from turnkeep.util.threads import current_stop, running_loop, to_the_end

_EXIT_SECONDS = 3


class TurnTask:
    """`outcome` is set only after the turn has stored what it must and let go of its session."""

    def __init__(self, request_id: str, session_key: str, loop: asyncio.AbstractEventLoop) -> None:
        self.request_id = request_id
        self.session_key = session_key
        self.loop = loop
        self.cancelled = self.is_ended = False
        self.detached = False
        self.is_submitted = False
        """It is the store's turn, so it passes to another worker unless it was cancelled."""
        self.can_drain = self.is_draining = False
        self.on_drain: Callable[[], object] | None = None
        self.has_begun = False
        """Its prompt is stored, or never will be."""
        self.outcome: futures.Future[Any] = futures.Future()
        self.outcome.set_running_or_notify_cancel()  # A waiter that gives up must not settle it.
        self._task: asyncio.Task[None] | None = None
        self._begun = self._interrupted = self._must_stop = False

    def start(self, work: Callable[[], Awaitable[Any]], on_end: Callable[[], object]) -> None:
        """Start it on its loop, with the caller's context variables."""

        async def perform() -> None:
            self._begun = True
            if self._must_stop:  # It came first, but the turn still keeps its prompt.
                self._interrupt()
            try:
                value = await work()
            except BaseException as error:
                end(None, error)
            else:
                end(value, None)

        def end(value: Any, error: BaseException | None) -> None:
            if self.outcome.done():
                return
            on_end()
            if isinstance(error, asyncio.CancelledError):
                error = ProviderRequestCancelled(f"Request {self.request_id} was cancelled.")
            if error:
                self.outcome.set_exception(error)
            else:
                self.outcome.set_result(value)

        def spawn() -> None:
            self._task = self.loop.create_task(perform(), name=f"turnkeep {self.request_id}")
            # A loop that shuts down cancels tasks that have not taken their first step.
            self._task.add_done_callback(lambda _: end(None, asyncio.CancelledError()))

        if running_loop() is self.loop:
            self.loop.call_soon(spawn)  # The other way costs three system calls.
        else:
            self.loop.call_soon_threadsafe(spawn)

    def cancel(self) -> bool:
        """From any thread. False if the turn was over already."""
        if self.outcome.done():
            return False
        self.cancelled = True
        self.interrupt()
        return True

    def end(self) -> bool:
        """A cancel that also closes the calls that wait, as it would those of a paused turn."""
        self.is_ended = True
        return self.cancel()

    def interrupt(self) -> None:
        if not self._must_stop:
            self._must_stop = True
            with contextlib.suppress(RuntimeError):  # Its loop is closed, so nothing is running.
                self.loop.call_soon_threadsafe(self._interrupt)

    def drain(self) -> None:
        """Stop at the next round boundary."""
        self.is_draining = True
        if self.on_drain:
            self.on_drain()

    def close(self, *, drain: bool) -> None:
        if drain and self.can_drain:
            self.drain()
        elif self.is_submitted:
            self.interrupt()
        elif not self.detached:
            self.cancel()

    def join(self) -> None:
        """Block until it is over, unless that would block the very loop that it runs on."""
        if self.can_end_while_blocking():
            self.outcome.exception()

    def can_end_while_blocking(self) -> bool:
        """Whether it can end while this thread waits."""
        return self.loop.is_running() and running_loop() is not self.loop

    async def over(self) -> None:
        """Wait until it is over, however it ends."""
        waiter = asyncio.wrap_future(self.outcome)
        waiter.add_done_callback(lambda done: done.exception())  # Its owner gets the error.
        await asyncio.wait([waiter])

    async def stop(self) -> None:
        """Cancel it, and see it end even if the caller is cancelled too."""
        if self.cancel():
            await to_the_end(asyncio.ensure_future(self.over()))

    def result(self) -> Any:
        try:
            return self.outcome.result()
        except BaseException:  # Ctrl-C, or the turn's own error, for which these do nothing.
            self.cancel()
            self.join()
            raise

    async def aresult(self) -> Any:
        try:
            await self.over()
        except asyncio.CancelledError:
            await self.stop()
            raise
        return self.outcome.result()

    def _interrupt(self) -> None:
        if self._task and self._begun and not self._interrupted:
            self._interrupted = True
            self._task.cancel()


class TurnTasks:
    """The tasks of one agent and of those derived from it."""

    def __init__(self) -> None:
        self.reset()
        reset_after_fork(self)
        _all.add(self)

    def reset(self) -> None:
        self._by_id: dict[str, TurnTask] = {}
        self._by_session: dict[str, tuple[TurnTask, ...]] = {}
        self._lock = threading.Lock()

    def start(self, task: TurnTask, work: Callable[[], Awaitable[Any]]) -> None:
        with self._lock:
            # The id of a submitted turn is unique only within its session.
            if not task.is_submitted and self._by_id.setdefault(task.request_id, task) is not task:
                raise ConfigError(f"Request id {task.request_id!r} is in use. Give each its own.")
            self._by_session[task.session_key] = (*self._by_session.get(task.session_key, ()), task)
        task.start(work, lambda: self._forget(task))
        if (stop := current_stop.get()) and not (task.detached or task.is_submitted):
            stop.then(task.cancel)  # A tool began it, so it stops with that tool's turn.

    def cancel(self, request_id: str) -> bool:
        task = self._by_id.get(request_id)
        return task is not None and task.end()

    def active(self) -> list[TurnTask]:
        return [task for tasks in list(self._by_session.values()) for task in tasks]

    def of(self, session_key: str) -> tuple[TurnTask, ...]:
        return self._by_session.get(session_key, ())

    def ending(self, session_key: str) -> list[TurnTask]:
        """Cancelled tasks that still hold the session, and that a new writer can simply outwait."""
        return [task for task in self._by_session.get(session_key, ()) if task.cancelled]

    def join_ending(self, session_key: str) -> None:
        # On the store's own thread, the cancelled turn needs this very thread in order to end.
        for task in (
            () if threading.current_thread().name == "turnkeep-store" else self.ending(session_key)
        ):
            task.join()

    async def outwait(self, session_key: str, own: TurnTask | None = None) -> None:
        for task in self.ending(session_key):
            if task is own:
                return  # They are in the order of their start, so two never wait for each other.
            await to_the_end(asyncio.ensure_future(task.over()))

    def _forget(self, task: TurnTask) -> None:
        key = task.session_key
        with self._lock:
            if self._by_id.get(task.request_id) is task:
                del self._by_id[task.request_id]
            if others := tuple(each for each in self._by_session.get(key, ()) if each is not task):
                self._by_session[key] = others
            else:
                self._by_session.pop(key, None)


_all: "weakref.WeakSet[TurnTasks]" = weakref.WeakSet()


@atexit.register
def _finish_at_exit() -> None:
    """Detached turns finish, and the rest stop in good order."""
    live = [task for tasks in list(_all) for task in tasks.active() if task.loop.is_running()]
    for task in live:
        task.close(drain=False)
    futures.wait([task.outcome for task in live if not task.detached], _EXIT_SECONDS)
    futures.wait([task.outcome for task in live if task.detached])
    shut_down_loops()
