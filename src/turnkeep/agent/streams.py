"""A turn as events. The turn never refers to its stream, so dropping the stream is noticed."""

import asyncio
from collections import deque
from queue import SimpleQueue
from typing import Generic, Self

from turnkeep.core.events import DoneEvent, Event, Partial
from turnkeep.core.messages import Out
from turnkeep.engine.tasks import TurnTask


class _Reading(Generic[Out]):
    """What the sync and the async stream share. None in the queue marks the end of the turn."""

    def __init__(self, task: TurnTask) -> None:
        self._task = task
        self._ended = False

    @property
    def request_id(self) -> str:
        return self._task.request_id

    def cancel(self) -> bool:
        """Stop the turn, from any thread. False if it was over already."""
        return self._task.cancel()

    def _last_event(self) -> Partial | DoneEvent[Out]:
        self._ended = True
        return DoneEvent.of(self._task.outcome.result())

    def _leave(self) -> bool:
        return not self._task.detached and self._task.cancel()

    def __del__(self) -> None:
        self._leave()


class Stream(_Reading[Out]):
    """Iterate it, in a `with` block if you may stop early."""

    def __init__(self, task: TurnTask, queue: "SimpleQueue[Event | None]") -> None:
        super().__init__(task)
        self._get = queue.get
        task.outcome.add_done_callback(lambda _: queue.put(None))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Partial | DoneEvent[Out]:
        if self._ended:
            raise StopIteration
        try:
            while (event := self._get()) is not None:
                if not self._task.cancelled:
                    return event
        except BaseException:  # Ctrl-C
            self.close()
            raise
        return self._last_event()

    def close(self) -> None:
        """Cancel the turn, unless it is detached, and wait until the session is free."""
        if self._leave():
            self._task.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Mailbox:
    """A queue with one reader on one loop. It runs for each delta, so it does nothing more."""

    def __init__(self) -> None:
        self.events: deque[Event | None] = deque()
        self.waiter: asyncio.Future[None] | None = None

    def put(self, event: Event | None) -> None:
        self.events.append(event)
        if (waiter := self.waiter) is not None:
            self.waiter = None
            if not waiter.done():
                waiter.set_result(None)


class AsyncStream(_Reading[Out]):
    """Iterate it with `async for`, in an `async with` block if you may stop early."""

    def __init__(self, task: TurnTask, mailbox: Mailbox) -> None:
        super().__init__(task)
        self._mailbox = mailbox
        task.outcome.add_done_callback(lambda _: mailbox.put(None))

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Partial | DoneEvent[Out]:
        mailbox, task = self._mailbox, self._task
        while not self._ended:
            if not mailbox.events:
                mailbox.waiter = waiter = task.loop.create_future()
                try:
                    await waiter
                except asyncio.CancelledError:
                    await self.aclose()
                    raise
            if (event := mailbox.events.popleft()) is None:
                return self._last_event()
            if not task.cancelled:
                return event
        raise StopAsyncIteration

    async def aclose(self) -> None:
        """Cancel the turn, unless it is detached, and wait until the session is free."""
        if self._leave():
            await self._task.stop()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()
