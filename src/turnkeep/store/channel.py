"""A session's live events, in memory. The writer adds them, and no follower can hold it up."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from turnkeep.core.events import Event
from turnkeep.util.threads import running_loop


@dataclass(slots=True, eq=False)
class Attempt:
    """One try at a round, with the events of its calls."""

    turn: str
    """The turn's request id."""
    id: str
    """The id that the reply gets if it is stored."""
    round: int
    number: int = 0
    previous_length: int | None = None
    """How many events the attempt before it had. Whoever read them all has missed nothing."""
    events: list[Event] = field(default_factory=list)


class Channel:
    def __init__(self) -> None:
        self.attempts: tuple[Attempt, ...] = ()
        """The last two. A follower that is further behind catches up from the entries."""
        self.changes = 0
        """It grows when followers should look at the store again."""
        self.followers: set[object] = set()
        self.is_published = False
        """Whether another process follows the writer in this one."""
        self.on_follow: Callable[[], object] | None = None
        """Set while this process is the writer."""
        self.outcome: tuple[str, Any] | None = None
        """A turn that ended here, with its reply or its error."""
        self.waiters: list[asyncio.Future[None]] = []

    def begin(self, attempt: Attempt) -> None:
        self.attempts = (*self.attempts[-1:], attempt)
        self.wake()

    def changed(self) -> None:
        self.changes += 1
        self.wake()

    def wake(self) -> None:
        here = running_loop() if self.waiters else None
        with suppress(IndexError):  # Other threads add and take waiters too.
            for _ in range(len(self.waiters)):
                waiter = self.waiters.pop(0)
                if waiter.get_loop() is here:
                    _settle(waiter)
                else:
                    with suppress(RuntimeError):  # Its loop is closed.
                        waiter.get_loop().call_soon_threadsafe(_settle, waiter)


def _settle(waiter: "asyncio.Future[None]") -> None:
    if not waiter.done():
        waiter.set_result(None)
