"""The store's format. Migration N brings version N - 1 to N; a released one never changes."""

from turnkeep.core.errors import StoreError
from turnkeep.store.database import Sql

MIGRATIONS: tuple[tuple[str, ...], ...] = (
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
            updated DOUBLE PRECISION NOT NULL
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
    ),
)
FORMAT_VERSION = len(MIGRATIONS)


def stored_version(sql: Sql) -> int:
    sql.execute("CREATE TABLE IF NOT EXISTS turnkeep_format (version INTEGER NOT NULL)")
    version: int = sql.execute("SELECT max(version) FROM turnkeep_format").fetchone()[0] or 0
    if version > FORMAT_VERSION:
        raise StoreError(
            f"The store has format {version}, from a newer turnkeep; this one reads up to "
            f"{FORMAT_VERSION}. Upgrade turnkeep. The store was not changed."
        )
    return version


def migrate(sql: Sql) -> None:
    """Call it in a transaction that keeps other migrators out."""
    for version in range(stored_version(sql), FORMAT_VERSION):
        for statement in MIGRATIONS[version]:
            sql.execute(statement)
        sql.execute("INSERT INTO turnkeep_format VALUES (?)", (version + 1,))
