"""The search index: the words of each entry and title, and the sessions that they lead to.

The index finds trees. Only where forks share one is there more to work out: whose the words are.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from turnkeep.core.errors import ConfigError, StoreError
from turnkeep.core.history import Entry
from turnkeep.store import entries, words
from turnkeep.store.database import Database, Sql, batches, insert_rows
from turnkeep.store.sessions import Owner, SessionRow

TextOf = Callable[[Entry], str]

_INDEXED = ("prompt", "reply", "result")
_WORDS_A_ROW = 4000  # A tsvector holds 1 MB.

log = logging.getLogger("turnkeep")


def catch_up(database: Database, text_of: TextOf, owner: Owner) -> None:
    """Index what was added since the last search. Done here, it costs a turn nothing."""
    statement = "SELECT tree, key FROM turnkeep_sessions WHERE stale = 1"
    clause, parameters = (" AND owner = ?", [owner]) if isinstance(owner, str) else ("", [])
    stale = database.read(lambda sql: sql.execute(statement + clause, parameters).fetchall())
    try:
        # In many transactions, so that turns get their writes in between.
        for marks, batch in batches(sorted(stale)):
            database.run(
                partial(_index, database, text_of, marks, batch), write=True, durable=False
            )
    except StoreError as error:
        log.warning("The search may miss the latest messages, which are not indexed. %s", error)


def _index(
    database: Database, text_of: TextOf, marks: str, stale: Sequence[tuple[str, str]], sql: Sql
) -> None:
    trees, keys = zip(*stale, strict=True)
    database.lock(sql, trees)  # Or a delete could miss these words.
    # This comes first: a write that the next statement does not see will mark its session again.
    # By key: with no statistics yet, PostgreSQL would scan the table for each batch of trees.
    sql.execute(f"UPDATE turnkeep_sessions SET stale = 0 WHERE key IN ({marks})", keys)
    missing = sql.execute(
        f"""SELECT id, tree FROM turnkeep_entries e
            WHERE tree IN ({marks}) AND kind IN {_INDEXED} AND (
                SELECT 1 FROM turnkeep_words w WHERE w.tree = e.tree AND w.source = e.id LIMIT 1
            ) IS NULL""",
        trees,
    )
    tree_of = dict(missing.fetchall())
    for _, ids in batches(list(tree_of)):
        _add(sql, ((tree_of[e.id], e.id, _words_of(e, text_of)) for e in entries.get(sql, ids)))


def _words_of(entry: Entry, text_of: TextOf) -> list[str]:
    try:
        return words.of_text(text_of(entry))
    except (ConfigError, LookupError, TypeError):  # Its provider is gone, or it is damaged.
        return []


def index_title(sql: Sql, row: SessionRow, title: str | None) -> None:
    sql.execute("DELETE FROM turnkeep_words WHERE tree = ? AND source = ?", (row.tree, row.key))
    _add(sql, [(row.tree, row.key, words.of_text(title or ""))])


def start_over(sql: Sql) -> None:
    """For a store whose words were made by other rules. Entries are indexed at the next search."""
    sql.execute("DELETE FROM turnkeep_words")
    sql.execute("UPDATE turnkeep_sessions SET stale = 1")
    titled = sql.execute("SELECT tree, key, title FROM turnkeep_sessions WHERE title IS NOT NULL")
    _add(sql, [(tree, key, words.of_text(title)) for tree, key, title in titled.fetchall()])


def forget(sql: Sql, tree: str, sources: Sequence[str]) -> None:
    for marks, batch in batches(sources):
        statement = f"DELETE FROM turnkeep_words WHERE tree = ? AND source IN ({marks})"
        sql.execute(statement, (tree, *batch))


def _add(sql: Sql, sources: Iterable[tuple[str, str, list[str]]]) -> None:
    """A source with no words gets a row too, which shows that it has been read."""
    rows = [
        (tree, source, " ".join(found[start : start + _WORDS_A_ROW]))
        for tree, source, found in sources
        for start in range(0, len(found) or 1, _WORDS_A_ROW)
    ]
    insert_rows(sql, "turnkeep_words (tree, source, words)", rows)


class Search:
    """One query. A session must have each word, or a longer one that begins so, somewhere."""

    def __init__(self, database: Database, query: str) -> None:
        self._has_word = database.has_word
        self.parameters = [database.word_query(term) for term in words.of_query(query)]
        in_tree = f"tree IN (SELECT tree FROM turnkeep_words WHERE {self._has_word})"
        self.conditions = [in_tree] * len(self.parameters) or ["FALSE"]
        """On a session's row: its tree has the words."""

    def narrow(self, sql: Sql, rows: Sequence[SessionRow]) -> list[SessionRow]:
        """Of sessions that meet the conditions, those that do not just have a fork that matches."""
        shared: list[str] = []
        for marks, batch in batches(list({row.tree for row in rows})):
            statement = f"SELECT tree FROM turnkeep_sessions WHERE tree IN ({marks}) GROUP BY tree"
            found = sql.execute(f"{statement} HAVING count(*) > 1", batch).fetchall()
            shared += (tree for (tree,) in found)
        own = self._words_by_source(sql, shared)
        held = {tree: _spread(entries.links(sql, tree), own) for tree in shared}
        every_word = (1 << len(self.parameters)) - 1
        return [
            row
            for row in rows
            if row.tree not in held
            or own[row.key] | held[row.tree][row.key] | held[row.tree][row.head] == every_word
        ]

    def _words_by_source(self, sql: Sql, trees: list[str]) -> defaultdict[str, int]:
        """For each entry or title, one bit for each word of the query that it has."""
        own: defaultdict[str, int] = defaultdict(int)
        for marks, batch in batches(trees):
            statement = f"SELECT source FROM turnkeep_words WHERE {self._has_word}"
            for bit, word in enumerate(self.parameters):
                found = sql.execute(f"{statement} AND tree IN ({marks})", (word, *batch))
                for (source,) in found.fetchall():
                    own[source] |= 1 << bit
        return own


def _spread(links: list[entries.Link], own: defaultdict[str, int]) -> defaultdict[str | None, int]:
    """The words on the way to each entry, and those in all that each session wrote."""
    held: defaultdict[str | None, int] = defaultdict(int)
    for link in entries.parents_first(links):
        held[link.id] = held[link.parent] | own[link.id]
        held[link.writer] |= own[link.id]
    return held
