"""Objects by key: any that is still in use, and the latest large ones up to a total size."""

import threading
import weakref
from collections.abc import Callable
from typing import Generic, TypeVar

from turnkeep.util.forks import reset_after_fork

T = TypeVar("T")


class Recent(Generic[T]):
    def __init__(self, min_size: int, max_total: int) -> None:
        self._min_size, self._max_total = min_size, max_total
        self.reset()
        reset_after_fork(self)

    def reset(self) -> None:
        self._in_use: weakref.WeakValueDictionary[str, T] = weakref.WeakValueDictionary()
        self._kept: dict[str, tuple[T, int]] = {}
        self._total = 0
        self._lock = threading.RLock()

    def get(self, key: str, make: Callable[[], T]) -> T:
        with self._lock:
            if (found := self._in_use.get(key)) is None:
                found = self._in_use[key] = make()
            return found

    def keep(self, key: str, value: T, size: int) -> None:
        if size >= self._min_size and self._in_use.get(key) is value:
            with self._lock:
                self.drop(key)
                self._kept[key] = value, size
                self._total += size
                while self._total > self._max_total:
                    self.drop(key if size > self._max_total else next(iter(self._kept)))

    def drop(self, key: str) -> None:
        with self._lock:
            self._total -= self._kept.pop(key, (None, 0))[1]
