"""SQLite: one connection, in WAL mode, to a file that only its owner can read."""

import errno
import os
import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from turnkeep.core.errors import StoreError
from turnkeep.store.database import Database, Sql, open_databases
from turnkeep.store.migrations import FORMAT_VERSION, migrate, stored_version
from turnkeep.util.text import one_line

_BUSY_SECONDS = 30
_MAKE_WRITABLE = "Make it and its folder writable, or choose another store."
_ADVICE = {
    sqlite3.SQLITE_FULL: "Free some space on its disk.",
    sqlite3.SQLITE_IOERR: "Check that its disk has space and is sound.",
    sqlite3.SQLITE_READONLY: _MAKE_WRITABLE,
    sqlite3.SQLITE_CANTOPEN: "Check the path, and that its folder is writable.",
    sqlite3.SQLITE_NOTADB: "It is not a turnkeep store, or it is damaged. Choose another path.",
    sqlite3.SQLITE_CORRUPT: "It is damaged. Restore a backup, or try `sqlite3 FILE .recover`.",
    sqlite3.SQLITE_BUSY: "Another program is holding it locked. Close that, and try again.",
}


class SQLite(Database):
    now = "monotonic()"  # All workers are on one machine, whose wall clock may be stepped.
    holding = ""
    has_word = "number IN (SELECT rowid FROM turnkeep_search WHERE turnkeep_search MATCH ?)"
    connections = 1
    most_grouped = 64

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.RLock()
        self._connection: sqlite3.Connection | None = None
        self._is_durable = True
        self._is_read_only = False
        self._files: dict[str, int] = {}
        super().__init__()

    def exists(self) -> bool:
        try:
            return bool(self._connection or self._path.stat())
        except OSError as error:  # For any other cause, connecting will say what is wrong.
            return not isinstance(error, FileNotFoundError)

    @contextmanager
    def transaction(self, *, write: bool, durable: bool = True) -> Iterator[Sql]:
        with self._connected(write) as connection, connection:
            if write and durable:
                self.check_writable()
            if write and durable != self._is_durable:
                connection.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
                self._is_durable = durable
            connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            yield connection

    def check_writable(self) -> None:
        if self._is_read_only:
            raise StoreError(f"The store {self._path} is read-only. {_MAKE_WRITABLE}")

    def lock(self, sql: Sql, names: Sequence[str]) -> None:
        """A writer has the whole file to itself already."""

    def word_query(self, spellings: Sequence[Sequence[str]]) -> str:
        return " OR ".join(
            " AND ".join(f'"{word}"' if word.isdigit() else f'"{word}"*' for word in words)
            for words in spellings
        )

    def scrub(self) -> None:
        with self._connected() as connection:
            # FTS5 only marks words as deleted, until it merges the index.
            connection.execute("INSERT INTO turnkeep_search (turnkeep_search) VALUES ('optimize')")
            connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def close(self) -> None:
        with self._lock:
            if self._connection:
                self._connection.close()
                self._connection = None

    __del__ = close

    @contextmanager
    def _connected(self, write: bool = True) -> Iterator[sqlite3.Connection]:
        with self._lock:
            try:
                if not self._connection:
                    self._is_read_only = self._path.is_file() and not all(
                        os.access(each, os.W_OK, effective_ids=os.name == "posix")
                        for each in (self._path, self._path.parent)
                    )
                if self._is_read_only and not self._connection:
                    with closing(self._connect_read_only()) as original:
                        if not write and stored_version(original, "sqlite") == FORMAT_VERSION:
                            yield original
                            return
                        self._connection, self._files = _private_copy(original), {}
                self._connection = self._connection or self._connect()
                self._check_files()
                yield self._connection
            except (sqlite3.Error, OSError, UnicodeDecodeError) as error:
                raise StoreError(f"Cannot use the store {self._path}: {_explain(error)}") from None

    def _check_files(self) -> None:
        """SQLite goes on writing to a file that has been deleted, and says nothing."""
        if any(_identity(name) != identity for name, identity in self._files.items()):
            raise StoreError(
                f"The store {self._path} was deleted, moved or replaced while it was open. "
                "Put it back, or start the program again."
            )

    def _connect_read_only(self) -> sqlite3.Connection:
        """With no log beside the file nobody is writing, and SQLite could not make one."""
        has_log = _identity(f"{self._path.resolve()}-wal")
        return _open(self._path.as_uri() + ("?mode=ro" if has_log else "?immutable=1"))

    def _connect(self) -> sqlite3.Connection:
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Never open a file that exists: closing it would drop SQLite's locks in this process.
        with suppress(FileExistsError):
            self._path.touch(mode=0o600, exist_ok=False)
        connection = _open(self._path.as_uri())
        with ExitStack() as on_failure:
            on_failure.callback(connection.close)
            connection.execute("PRAGMA synchronous = FULL")
            self._is_durable = True
            connection.execute("PRAGMA secure_delete = ON")
            if stored_version(connection, "sqlite") < FORMAT_VERSION:
                _switch_to_wal(connection)
                with connection:
                    connection.execute("BEGIN IMMEDIATE")
                    migrate(connection, "sqlite")
            names = str(real := self._path.resolve()), f"{real}-wal"
            self._files = {name: found for name in names if (found := _identity(name))}
            on_failure.pop_all()
        return connection


def _open(uri: str) -> sqlite3.Connection:
    connection = sqlite3.connect(
        uri, uri=True, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False
    )
    connection.create_function("monotonic", 0, time.monotonic)
    return connection


def _private_copy(original: sqlite3.Connection) -> sqlite3.Connection:
    """A read-only store is migrated, and indexed for a search, in a temporary file."""
    original.backup(copy := _open("file:"))
    migrate(copy, "sqlite")
    return copy


def _identity(name: str) -> int | None:
    try:
        return os.stat(name).st_ino  # noqa: PTH116
    except FileNotFoundError:
        return None


def _explain(error: Exception) -> str:
    if isinstance(error, OSError):
        code = sqlite3.SQLITE_FULL if error.errno == errno.ENOSPC else sqlite3.SQLITE_CANTOPEN
    else:  # Text that is not UTF-8 has no code, and a missing table only the general one.
        code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF
    advice = _ADVICE.get(code, _ADVICE[sqlite3.SQLITE_CORRUPT])
    return f"{one_line(str(error), 200)}. {advice}"


def _switch_to_wal(connection: sqlite3.Connection) -> None:
    # This one statement ignores the busy timeout when two processes create a store together.
    deadline = time.monotonic() + _BUSY_SECONDS
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.01)


# A connection that crosses a fork believes in locks that the child does not hold, and so does
# each later connection to that file. So none is open during a fork; both sides connect again.
_during_fork = ExitStack()
_one_fork_at_a_time = threading.Lock()


def _before_fork() -> None:
    _one_fork_at_a_time.acquire()
    for database in list(open_databases):
        if isinstance(database, SQLite):
            _during_fork.enter_context(database._lock)
            database.close()


def _after_fork() -> None:
    _during_fork.close()
    _one_fork_at_a_time.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )
