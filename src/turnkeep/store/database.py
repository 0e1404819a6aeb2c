"""The narrow seam between the store's logic, written once, and a database engine."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar, Protocol


class Rows(Protocol):
    @property
    def rowcount(self) -> int: ...
    def fetchone(self) -> Any: ...
    def fetchall(self) -> list[Any]: ...


class Sql(Protocol):
    """Runs statements with `?` placeholders."""

    def execute(self, statement: str, parameters: Sequence[Any] = ..., /) -> Rows: ...
    def executemany(self, statement: str, rows: Sequence[Sequence[Any]], /) -> object: ...


class Database(ABC):
    """Connects and migrates on first use, and turns every failure into a StoreError."""

    now: ClassVar[str]
    """SQL for the database's own clock in seconds, so that workers' clocks need not agree."""
    connections: ClassVar[int]
    """How many transactions can usefully run at once."""

    @abstractmethod
    def transaction(self, *, write: bool) -> AbstractContextManager[Sql]: ...

    @abstractmethod
    def scrub(self) -> None:
        """Leave no copy of deleted rows behind, as far as the engine allows."""

    @abstractmethod
    def close(self) -> None:
        """Disconnect. The next transaction connects again."""
