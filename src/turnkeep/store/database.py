"""The narrow seam between the store's logic, written once, and a database engine."""

import atexit
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cache
from itertools import chain
from typing import Any, ClassVar, Protocol, TypeVar

from turnkeep.core.errors import StoreError
from turnkeep.core.secrets import Secret
from turnkeep.util.interrupts import Uninterrupted

T = TypeVar("T")

PATIENCE_SECONDS = 15.0
_ROWS_AT_ONCE = 100


class Rows(Protocol):
    @property
    def rowcount(self) -> int: ...
    def fetchone(self) -> Any: ...
    def fetchall(self) -> list[Any]: ...


class Sql(Protocol):
    """Runs statements with `?` placeholders."""

    def execute(self, statement: str, parameters: Sequence[Any] = ..., /) -> Rows: ...


class Interrupted(StoreError):
    """The server went away during a transaction, which may or may not have been committed."""

    retryable = True


class Silent(Interrupted):
    """The server gave no answer in time. Another try would only wait as long again."""


class Database(ABC):
    """Connects and migrates on first use, and turns every failure into a StoreError."""

    now: ClassVar[str]
    """SQL for seconds on a clock that all workers share. Only differences mean anything."""
    holding: ClassVar[str]
    """The end of a SELECT whose rows no other writer may change until the commit."""
    skipping: ClassVar[str] = ""
    """The same, for the rows of the table `i` that no other writer holds."""
    has_word: ClassVar[str]
    """A condition on a row of `turnkeep_words`. Its parameter comes from `word_query`."""
    connections: ClassVar[int]
    """How many transactions can usefully run at once."""
    most_grouped: ClassVar[int] = 1
    """How many transactions may be joined into one. More than 1 only with one connection."""

    secrets: Sequence[Secret] = ()
    """What its address holds that no model may see."""

    _down_since: float | None = None

    def __init__(self) -> None:
        open_databases.add(self)

    def read(self, work: Callable[[Sql], T]) -> T:
        return self.run(work, write=False)

    def write(self, work: Callable[[Sql], T]) -> T:
        return self.run(work, write=True)

    def run(self, work: Callable[[Sql], T], *, write: bool, durable: bool = True) -> T:
        """`work` is repeated if the server goes away, so it must recognize its own commit.

        What is not `durable` need not outlast a power cut, until a durable write follows it.
        """
        # One outage has one allowance, however many calls meet it. Each call gets a second try,
        # since its first may only have found a connection that died long ago.
        is_first = True
        while True:
            try:
                with Uninterrupted(), self.transaction(write=write, durable=durable) as sql:
                    value = work(sql)
            except Silent:
                raise
            except Interrupted:
                since = self._down_since = self._down_since or time.monotonic()
                if not is_first:
                    if time.monotonic() - since > PATIENCE_SECONDS:
                        raise
                    time.sleep(0.1)
                is_first = False
            else:
                self._down_since = None
                return value

    def check_writable(self) -> None:  # noqa: B027
        """Raise for a store in which even what is not durable would never arrive."""

    def notify(self, sql: Sql) -> None:  # noqa: B027
        """Hint to other processes that there is work. They poll in any case."""

    def listen(self, wake: Callable[[], object], is_over: Callable[[], bool]) -> None:  # noqa: B027
        """Pass on such hints. It blocks, so give it a thread."""

    @abstractmethod
    def exists(self) -> bool:
        """Whether there is a store here yet. Asking does not create one."""

    @abstractmethod
    def transaction(self, *, write: bool, durable: bool = True) -> AbstractContextManager[Sql]:
        """One try. A reader sees the store as it was at one moment."""

    @abstractmethod
    def lock(self, sql: Sql, names: Sequence[str]) -> None:
        """Keep out other writers that lock any of these names, until this transaction ends."""

    @abstractmethod
    def word_query(self, spellings: Sequence[Sequence[str]]) -> str:
        """The parameter of `has_word`: all the words of any one spelling.

        Each is a prefix, unless it is a number, and holds no ASCII but letters and digits.
        """

    @abstractmethod
    def scrub(self) -> None:
        """Leave no copy of deleted rows behind, as far as the engine allows."""

    @abstractmethod
    def close(self) -> None:
        """Disconnect. The next transaction connects again."""


open_databases: "weakref.WeakSet[Database]" = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    """SQLite then folds its log into the file, and a pool can still stop its threads."""
    for database in list(open_databases):
        database.close()


def batches(values: Sequence[T]) -> Iterator[tuple[str, Sequence[T]]]:
    """As many values at a time as suit one statement, each batch with its placeholders."""
    for start in range(0, len(values), _ROWS_AT_ONCE):
        batch = values[start : start + _ROWS_AT_ONCE]
        yield ", ".join("?" * len(batch)), batch


def insert_rows(sql: Sql, into: str, rows: Sequence[Sequence[Any]], ending: str = "") -> None:
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        batch = rows[start : start + _ROWS_AT_ONCE]
        statement = _insertion(into, len(batch[0]), len(batch), ending)
        sql.execute(statement, [*chain.from_iterable(batch)])


@cache
def _insertion(into: str, columns: int, rows: int, ending: str) -> str:
    values = ", ".join([f"({', '.join('?' * columns)})"] * rows)
    return f"INSERT INTO {into} VALUES {values} {ending}"
