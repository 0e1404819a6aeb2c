"""The store's format. Migration N brings version N - 1 to N; a released one never changes."""

from collections.abc import Callable
from contextlib import suppress
from typing import Literal

from turnkeep.core.errors import StoreError
from turnkeep.core.history import History
from turnkeep.store import entries, ledger, search
from turnkeep.store.database import Sql

Engine = Literal["sqlite", "postgres"]


def _note_statuses(sql: Sql) -> None:
    for key, head, aside in sql.execute(
        "SELECT key, head, aside FROM turnkeep_sessions"
    ).fetchall():
        with suppress(StoreError, KeyError):  # Opening the session reports the damage.
            status = "failed" if aside else History(entries.branch(sql, head, None).entries).status
            sql.execute("UPDATE turnkeep_sessions SET status = ? WHERE key = ?", (status, key))


# A step is a statement for both engines, one for each engine that needs it, or a function.
MIGRATIONS: tuple[tuple[str | dict[Engine, str] | Callable[[Sql], None], ...], ...] = (
    (
        """CREATE TABLE turnkeep_sessions (
            key TEXT PRIMARY KEY,  -- never reused, unlike the id
            id TEXT NOT NULL UNIQUE,
            tree TEXT NOT NULL,  -- shared with its forks
            head TEXT,
            aside TEXT,  -- the prompt of a failed turn, which a resume takes up
            overrides TEXT NOT NULL,
            owner TEXT,
            title TEXT,
            folder TEXT,
            created DOUBLE PRECISION NOT NULL,
            updated DOUBLE PRECISION NOT NULL,
            stale INTEGER NOT NULL DEFAULT 1  -- the search index may lack some of its entries
        )""",
        "CREATE INDEX turnkeep_sessions_by_time ON turnkeep_sessions (updated, id)",
        "CREATE INDEX turnkeep_sessions_by_owner ON turnkeep_sessions (owner, updated, id)"
        " WHERE owner IS NOT NULL",
        "CREATE INDEX turnkeep_sessions_by_tree ON turnkeep_sessions (tree)",
        """CREATE TABLE turnkeep_entries (
            id TEXT PRIMARY KEY,
            parent TEXT,
            tree TEXT NOT NULL,
            writer TEXT NOT NULL,  -- the key of the session that added it
            blobs TEXT,  -- the digests of what was taken out of the message
            kind TEXT NOT NULL,
            created DOUBLE PRECISION NOT NULL,
            meta TEXT NOT NULL,
            message TEXT NOT NULL
        )""",
        "CREATE INDEX turnkeep_entries_by_tree ON turnkeep_entries (tree)",
        """CREATE TABLE turnkeep_claims (
            session TEXT PRIMARY KEY,
            token TEXT NOT NULL,
            holder TEXT NOT NULL,
            expires DOUBLE PRECISION NOT NULL,
            request_id TEXT,
            cancelled INTEGER NOT NULL
        )""",
        """CREATE TABLE turnkeep_blobs (
            digest TEXT PRIMARY KEY,
            uses INTEGER NOT NULL,
            data TEXT NOT NULL
        )""",
        {
            "sqlite": """CREATE TABLE turnkeep_words (
                number INTEGER PRIMARY KEY,
                tree TEXT NOT NULL,
                source TEXT NOT NULL,  -- an entry's id, or for a title its session's key
                words TEXT NOT NULL
            )""",
            "postgres": """CREATE TABLE turnkeep_words (
                number BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
                tree TEXT NOT NULL,
                source TEXT NOT NULL,
                words TSVECTOR NOT NULL
            )""",
        },
        "CREATE INDEX turnkeep_words_by_source ON turnkeep_words (tree, source)",
        {
            "sqlite": """CREATE VIRTUAL TABLE turnkeep_search USING fts5 (
                words, content = turnkeep_words, content_rowid = number,
                tokenize = ascii, detail = none, columnsize = 0
            )""",
            "postgres": "CREATE INDEX turnkeep_search ON turnkeep_words USING GIN (words)",
        },
        {
            "sqlite": """CREATE TRIGGER turnkeep_words_added AFTER INSERT ON turnkeep_words BEGIN
                INSERT INTO turnkeep_search (rowid, words) VALUES (new.number, new.words);
            END"""
        },
        {
            "sqlite": """CREATE TRIGGER turnkeep_words_gone AFTER DELETE ON turnkeep_words BEGIN
                INSERT INTO turnkeep_search (turnkeep_search, rowid, words)
                VALUES ('delete', old.number, old.words);
            END"""
        },
    ),
    (
        """CREATE TABLE turnkeep_ledger (
            id TEXT PRIMARY KEY,
            created DOUBLE PRECISION NOT NULL,
            quarter_hour BIGINT NOT NULL,
            session TEXT NOT NULL,  -- its key, which says nothing once it is deleted
            owner TEXT,
            model TEXT,
            seconds DOUBLE PRECISION,
            cost DOUBLE PRECISION,
            estimated INTEGER NOT NULL,
            input_tokens BIGINT,
            output_tokens BIGINT,
            cache_read_tokens BIGINT,
            cache_write_tokens BIGINT,
            cache_write_5m_tokens BIGINT,
            cache_write_1h_tokens BIGINT
        )""",
        "CREATE INDEX turnkeep_ledger_by_owner ON turnkeep_ledger (owner, created)"
        " WHERE owner IS NOT NULL",
        "ALTER TABLE turnkeep_sessions ADD COLUMN status TEXT NOT NULL DEFAULT 'idle'",
        "ALTER TABLE turnkeep_sessions ADD COLUMN totals TEXT",
        "ALTER TABLE turnkeep_sessions ADD COLUMN request_id TEXT",  # Of its latest turn.
        "ALTER TABLE turnkeep_sessions ADD COLUMN root TEXT",  # Set for a sub-agent's session.
        "ALTER TABLE turnkeep_sessions ADD COLUMN summary TEXT",  # The latest that it wrote.
        "ALTER TABLE turnkeep_sessions ADD COLUMN mail INTEGER NOT NULL DEFAULT 0",
        "ALTER TABLE turnkeep_sessions ADD COLUMN queued INTEGER NOT NULL DEFAULT 0",
        "ALTER TABLE turnkeep_claims ADD COLUMN followed INTEGER NOT NULL DEFAULT 0",
        """CREATE TABLE turnkeep_inbox (
            id TEXT PRIMARY KEY,
            session TEXT NOT NULL,
            number BIGINT NOT NULL,  -- its order within the session
            kind TEXT NOT NULL,  -- prompt, steering, decision or undelivered
            request_id TEXT,  -- this and the next six are a prompt's
            idempotency_key TEXT,
            agent TEXT,
            owner TEXT,
            place BIGINT,  -- its order among the agent's turns
            ready DOUBLE PRECISION,  -- from when on a worker may take it
            attempts INTEGER NOT NULL DEFAULT 0,
            data TEXT NOT NULL
        )""",
        "CREATE INDEX turnkeep_inbox_by_session ON turnkeep_inbox (session, number)",
        "CREATE INDEX turnkeep_inbox_by_owner ON turnkeep_inbox (agent, owner, place)",
        "CREATE INDEX turnkeep_inbox_by_request ON turnkeep_inbox (request_id)",
        "CREATE INDEX turnkeep_inbox_ready ON turnkeep_inbox (agent, place, id)"
        " WHERE ready IS NOT NULL",
        """CREATE TABLE turnkeep_live (
            session TEXT NOT NULL,
            token TEXT NOT NULL,
            number BIGINT NOT NULL,
            attempt BIGINT NOT NULL,
            data TEXT NOT NULL,
            PRIMARY KEY (session, token, number)
        )""",
        {"postgres": "ALTER TABLE turnkeep_live SET UNLOGGED"},
        ledger.fill,
        search.start_over,
        _note_statuses,
    ),
)
FORMAT_VERSION = len(MIGRATIONS)


_HAS_FORMAT: dict[Engine, str] = {
    "sqlite": "SELECT 1 FROM sqlite_master WHERE name = 'turnkeep_format'",
    # Not to_regclass: its cache can miss the table that another migrator has just committed.
    "postgres": "SELECT 1 FROM pg_tables"
    " WHERE tablename = 'turnkeep_format' AND schemaname = ANY (current_schemas(FALSE))",
}


def stored_version(sql: Sql, engine: Engine) -> int:
    """0 where there is no store yet. It writes nothing."""
    if not sql.execute(_HAS_FORMAT[engine]).fetchall():
        return 0
    version: int = sql.execute("SELECT max(version) FROM turnkeep_format").fetchone()[0] or 0
    if version > FORMAT_VERSION:
        raise StoreError(
            f"The store has format {version}, from a newer turnkeep; this one reads up to "
            f"{FORMAT_VERSION}. Upgrade turnkeep. The store was not changed."
        )
    return version


def migrate(sql: Sql, engine: Engine) -> None:
    """Call it in a transaction that keeps other migrators out."""
    sql.execute("CREATE TABLE IF NOT EXISTS turnkeep_format (version INTEGER PRIMARY KEY)")
    for version in range(stored_version(sql, engine), FORMAT_VERSION):
        for step in MIGRATIONS[version]:
            if callable(step):
                step(sql)
            elif statement := step if isinstance(step, str) else step.get(engine):
                sql.execute(statement)
        sql.execute("INSERT INTO turnkeep_format VALUES (?)", (version + 1,))
