"""One thread that looks at the store for cancels, followers and work, however many turns run.

It is a thread so that claims outlive a blocked event loop.
"""

import logging
import math
import threading
import time
from typing import Protocol

from turnkeep.core.errors import StoreError
from turnkeep.util.forks import reset_after_fork

log = logging.getLogger("turnkeep")


class Watcher(Protocol):
    @property
    def interval(self) -> float | None:
        """Seconds between polls, or None once there is nothing to watch."""

    def poll(self) -> None: ...


class Poller:
    def __init__(self) -> None:
        self.reset()
        reset_after_fork(self)

    def reset(self) -> None:
        self._due: dict[Watcher, float] = {}
        self._changed = threading.Condition()
        self._is_running = False

    def watch(self, watcher: Watcher, *, at_once: bool = False) -> None:
        with self._changed:
            due = 0 if at_once else time.monotonic() + (watcher.interval or 0)
            if due < self._due.get(watcher, math.inf):
                self._due[watcher] = due
                self._changed.notify()
            if not self._is_running:
                threading.Thread(target=self._run, name="turnkeep-poller", daemon=True).start()
                self._is_running = True

    def _run(self) -> None:
        while watcher := self._next():
            try:
                watcher.poll()
            except StoreError as error:
                log.debug("The store was not polled. %s", error)
            except Exception:  # Every claim of the process depends on this thread.
                log.exception("The store was not polled.")
            del watcher

    def _next(self) -> Watcher | None:
        with self._changed:
            while self._due:
                watcher = min(self._due, key=self._due.__getitem__)
                if (wait := self._due[watcher] - time.monotonic()) > 0:
                    self._changed.wait(wait)
                elif interval := watcher.interval:
                    self._due[watcher] = time.monotonic() + interval
                    return watcher
                else:
                    del self._due[watcher]
            self._is_running = False
            return None
