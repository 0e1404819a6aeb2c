"""PostgreSQL: a pool of connections, made anew after the server has been away or after a fork."""

import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg_pool import ConnectionPool, PoolTimeout

from turnkeep.core.errors import ConfigError, StoreError
from turnkeep.core.secrets import Secret, passwords_in, redact
from turnkeep.store import claims
from turnkeep.store.database import Database, Interrupted, Rows, Silent, Sql
from turnkeep.store.migrations import FORMAT_VERSION, migrate, stored_version
from turnkeep.util.forks import reset_after_fork
from turnkeep.util.text import one_line

# The URL may say otherwise. Without these, a server that vanishes holds a call for minutes.
_DEFAULTS = {
    "connect_timeout": 10,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "keepalives_count": 3,
    "tcp_user_timeout": 30_000,
    "fallback_application_name": "turnkeep",
}
# No state outlives a transaction, prepared statements included, as a pooling proxy requires.
_FIXED = {"autocommit": True, "prepare_threshold": None, "client_encoding": "utf8"}
_MAX_WAITING_BYTES = 1024 * 1024
# By SQLSTATE, or its class.
_PASSING = ("08", "57P", "40", "25P03")
_ADVICE = {
    "53100": "Free some space on the server's disk.",
    "25006": "It is read-only. Connect to the primary server.",
    "42501": "Grant this role the use of turnkeep's tables, and at first the right to create them.",
    "3F000": "Create the schema that search_path names.",
    "55P03": "Another program is holding its tables locked.",
    "42P01": "A table is missing. Restore a backup.",
    "XX": "It is damaged. Restore a backup.",
}


class _Connection(psycopg.Connection[Any]):
    """Keepalives notice a dead host, but not a frozen server or a proxy that passes nothing on."""

    has_deadline = True

    def wait(self, gen: Any, interval: float = 0.1, timeout: float | None = None) -> Any:
        # A lock may be held for as long as a lease.
        deadline, began = claims.LEASE_SECONDS + 2, time.monotonic()
        try:
            return super().wait(gen, interval, timeout or (deadline if self.has_deadline else None))
        except psycopg.Error as error:
            if error.sqlstate or time.monotonic() - began < deadline:
                raise
        self.pgconn.finish()
        raise Silent(
            f"The PostgreSQL store gave no answer in {deadline:g} s. Check the server and the "
            "network. The next turn finds out whether the last write was committed."
        )


class Postgres(Database):
    now = "date_part('epoch', clock_timestamp())"
    holding = " FOR UPDATE"
    skipping = " FOR UPDATE OF i SKIP LOCKED"
    has_word = "words @@ ?::tsquery"
    connections = 8

    def __init__(self, url: Secret) -> None:
        self._url = url
        self._name = _name_of(url)
        self.secrets = passwords_in(url.reveal())
        self._is_known = False
        """Whether this store has answered. Until then a failure is a mistake, not an outage."""
        self.reset()
        reset_after_fork(self)
        super().__init__()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._pool: ConnectionPool[_Connection] | None = None
        self._if_dropped: weakref.finalize[..., Postgres]

    def exists(self) -> bool:
        if not self._is_known:
            with self._explained(), self._connect() as connection:
                self._is_known = stored_version(_Sql(connection), "postgres") > 0
        return self._is_known

    @contextmanager
    def transaction(self, *, write: bool, durable: bool = True) -> Iterator[Sql]:
        """Always durable: workers outlive a crash of the server, and rely on their claims."""
        pool = None
        try:
            with self._explained():
                pool = self._opened()
                with pool.connection() as connection, _transaction(connection, write=write) as sql:
                    yield sql
        except Interrupted:
            # Its other connections are as dead, and it would back off for longer than an outage.
            self._discard(pool)
            raise

    def lock(self, sql: Sql, names: Sequence[str]) -> None:
        sql.execute(
            "SELECT pg_advisory_xact_lock(hashtextextended('turnkeep ' || name, 0))"
            " FROM unnest(?::text[]) AS name",
            [sorted(names)],
        )

    def notify(self, sql: Sql) -> None:
        sql.execute("NOTIFY turnkeep")

    def listen(self, wake: Callable[[], object], is_over: Callable[[], bool]) -> None:
        while not is_over():
            with suppress(StoreError, psycopg.Error), self._connect() as connection:
                connection.execute("LISTEN turnkeep")
                connection.has_deadline = False
                while not is_over():
                    for _ in connection.notifies(timeout=1):
                        wake()
            time.sleep(0 if is_over() else 1)

    def word_query(self, spellings: Sequence[Sequence[str]]) -> str:
        return " | ".join(
            " & ".join(f"'{word}'" if word.isdigit() else f"'{word}':*" for word in words)
            for words in spellings
        )

    def scrub(self) -> None:
        """Dead rows are for the server's own vacuum."""

    def close(self) -> None:
        self._discard(self._pool, wait=5)

    def _discard(self, pool: ConnectionPool[_Connection] | None, wait: float = 1) -> None:
        if pool:
            with self._lock:
                if self._pool is pool:
                    self._pool = None
                    self._if_dropped.detach()
            pool.close(wait)

    def _opened(self) -> ConnectionPool[_Connection]:
        with self._lock:
            if pool := self._pool:
                return pool
            # A pool connects in the background, and would hide why it cannot.
            with self._connect() as connection:
                if stored_version(_Sql(connection), "postgres") < FORMAT_VERSION:
                    connection.has_deadline = False
                    with _transaction(connection, write=True) as sql:
                        self.lock(sql, ["format"])
                        migrate(sql, "postgres")
            self._is_known = True
            size = self.connections + 2  # The keeper of claims must not wait behind the workers.
            self._pool = pool = ConnectionPool(
                connection_class=_Connection,
                kwargs=_options(self._url),
                min_size=1,
                max_size=size,
                timeout=10,
                open=True,
            )
            self._if_dropped = weakref.finalize(self, _close_aside, pool, os.getpid())
            self._if_dropped.atexit = False
            return pool

    def _connect(self) -> "_Connection":
        try:
            return _Connection.connect(**_options(self._url))
        except (psycopg.Error, UnicodeError) as error:
            problem = self._describe(error)
        # Raised out here, it has no link to the driver's frames, which hold the password.
        kind = Interrupted if self._is_known else StoreError
        raise kind(f"{problem} Check the URL, and that the server is running.")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except psycopg.Error as error:
            state = error.sqlstate or ""
            is_lost = not state and isinstance(error, psycopg.OperationalError | PoolTimeout)
            kind = Interrupted if is_lost or state.startswith(_PASSING) else StoreError
            advice = _ADVICE.get(state) or _ADVICE.get(state[:2], "")
            raise kind(f"{self._describe(error)} {advice}".strip()) from None

    def _describe(self, error: Exception) -> str:
        # The rest of a server's message may quote a row.
        words = isinstance(error, psycopg.Error) and error.diag.message_primary
        secrets = [Secret(_options(self._url).get("password", ""))]
        cause = one_line(redact(words or str(error), secrets), 300).rstrip(".?")
        return f"Cannot use the PostgreSQL store {self._name}: {cause}."


class _Sql:
    """Statements wait until a result is read or the transaction ends, and then go in one trip."""

    def __init__(self, connection: psycopg.Connection[Any]) -> None:
        self._connection = connection
        self._start_batch()

    def execute(self, statement: str, parameters: Sequence[Any] = (), /) -> Rows:
        cursor = self._cursor
        text = (
            cursor.mogrify(statement.replace("?", "%s").encode(), parameters)
            if parameters
            else statement
        )
        rows = _Rows(self, cursor, len(self._waiting))
        self._waiting.append(text)
        self._size += len(text)
        if self._size > _MAX_WAITING_BYTES:
            self.flush(cursor)
        return rows

    def flush(self, cursor: psycopg.ClientCursor[Any] | None = None) -> None:
        if self._waiting and cursor in (None, self._cursor):
            cursor, statements = self._cursor, "\n;".join(self._waiting)
            self._start_batch()
            cursor.execute(statements.encode())

    def _start_batch(self) -> None:
        self._cursor = psycopg.ClientCursor(self._connection)
        self._waiting: list[str] = []
        self._size = 0


class _Rows:
    def __init__(self, sql: _Sql, cursor: psycopg.ClientCursor[Any], place: int) -> None:
        self._sql, self._cursor, self._place = sql, cursor, place

    @property
    def rowcount(self) -> int:
        return self._result().rowcount

    def fetchone(self) -> Any:
        return self._result().fetchone()

    def fetchall(self) -> list[Any]:
        return self._result().fetchall()

    def _result(self) -> psycopg.ClientCursor[Any]:
        self._sql.flush(self._cursor)
        return self._cursor.set_result(self._place)


def _close_aside(pool: ConnectionPool[_Connection], pid: int) -> None:
    """The collector may run in one of the pool's own threads, which closing it waits for."""
    if pid == os.getpid():  # A forked child must not hang up its parent's connections.
        threading.Thread(target=pool.close, name="turnkeep-close", daemon=True).start()


@contextmanager
def _transaction(connection: psycopg.Connection[Any], *, write: bool) -> Iterator[Sql]:
    """The connection's own block rolls back after an error."""
    sql, lease = _Sql(connection), int(claims.LEASE_SECONDS * 1000)
    # A worker that is paused inside a transaction must lose its locks along with its claim.
    for statement in (
        (
            "BEGIN ISOLATION LEVEL READ COMMITTED",
            f"SET LOCAL lock_timeout = {lease * 2}",
            f"SET LOCAL idle_in_transaction_session_timeout = {lease}",
        )
        if write
        else ("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY",)
    ):
        sql.execute(statement)
    sql.execute("SET LOCAL jit = off")
    yield sql
    sql.execute("COMMIT")
    sql.flush()


def _options(url: Secret) -> dict[str, Any]:
    return _DEFAULTS | conninfo_to_dict(url.reveal()) | _FIXED


def _name_of(url: Secret) -> str:
    """Where the store is, without who connects to it. The parser's own errors quote the URL."""
    with suppress(psycopg.Error, UnicodeError):
        host, port, database = (_options(url).get(key, "") for key in ("host", "port", "dbname"))
        # An unescaped @ or / in a password spills the rest of it into these.
        if "@" not in (name := f"{host}{port and ':'}{port}/{database}"):
            return name
    raise ConfigError(
        "The store's URL is malformed. Write postgresql://USER:PASSWORD@HOST:PORT/DATABASE, "
        "with %40 for @, %2F for / and %25 for % in the password."
    )
