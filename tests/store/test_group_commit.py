"""Turns that wait for SQLite together share a transaction, and must not notice that."""

import asyncio
import sqlite3
import threading
from contextlib import ExitStack, closing
from unittest.mock import patch

import pytest
from support import connection_of, said

from turnkeep import SessionBusy, StoreError
from turnkeep.core.history import Entry
from turnkeep.store.commits import Step
from turnkeep.store.database import Database


@pytest.fixture
def store(tmp_path):
    return str(tmp_path / "sessions.db")


def counting():
    statement = "SELECT count(*) FROM turnkeep_sessions"
    return (yield Step(lambda sql: sql.execute(statement).fetchone(), write=False))


def prompt(words):
    return Entry("prompt", {"role": "user", "content": [{"type": "text", "text": words}]})


async def together(store, *works):
    """Each outcome, and how many transactions they took, when all had to wait at once."""
    gate, statements = threading.Event(), []
    connection_of(store.database).set_trace_callback(statements.append)
    held = store.workers.run(gate.wait)
    outcomes = asyncio.gather(*works, return_exceptions=True)
    await asyncio.sleep(0)
    gate.set()
    await held
    return await outcomes, statements.count("BEGIN IMMEDIATE")


@pytest.fixture
def claimed(journal_of):
    def claim(names):
        journals = [*map(journal_of, names)]
        for journal in journals:
            claims.enter_context(journal.claimed())
        return journals

    with ExitStack() as claims:
        yield claim


async def test_writes_that_wait_together_are_one_commit(opened, claimed, make_agent):
    journals = claimed("abc")

    outcomes, commits = await together(opened, *(j.commit([prompt(j.row.id)]) for j in journals))

    assert (outcomes, commits) == ([None] * 3, 1)
    assert [said(make_agent().session(name)) for name in "abc"] == [["a"], ["b"], ["c"]]


async def test_one_writers_refusal_fails_no_other(opened, claimed, make_agent, query):
    journals = claimed("abc")
    query(f"DELETE FROM turnkeep_claims WHERE session = '{journals[1].row.key}'")

    outcomes, _ = await together(opened, *(j.commit([prompt(j.row.id)]) for j in journals))

    assert [type(each) for each in outcomes] == [type(None), SessionBusy, type(None)]
    assert [said(make_agent().session(name)) for name in "abc"] == [["a"], [], ["c"]]


async def test_memory_is_not_ahead_of_a_commit_that_fails(opened, claimed):
    journals = claimed("ab")
    connection = connection_of(opened.database)
    pages = connection.execute("PRAGMA page_count").fetchone()[0]
    connection.execute(f"PRAGMA max_page_count = {pages}")

    outcomes, _ = await together(
        opened, journals[0].commit([prompt("Small")]), journals[1].commit([prompt("Big " * 9000)])
    )

    assert [type(each) for each in outcomes] == [type(None), StoreError]
    assert [len(each.history.entries) for each in journals] == [1, 0]
    assert journals[1].row.head is None


async def test_writes_to_one_session_do_not_share_a_parent(opened, claimed, make_agent):
    one, other = claimed("ab")
    order = [(one, "1"), (other, "x"), (one, "2"), (one, "3"), (other, "y")]

    await together(opened, *(journal.commit([prompt(words)]) for journal, words in order))

    assert [said(make_agent().session(name)) for name in "ab"] == [["1", "2", "3"], ["x", "y"]]


async def test_id_that_is_opened_twice_at_once_is_one_session(agent, query):
    agent.session("first")
    run, gate = Database.run, threading.Event()

    with patch.object(Database, "run", lambda *a, **k: gate.wait() and run(*a, **k)):
        opening = asyncio.gather(*map(agent.asession, ("first", "s", "s")))
        await asyncio.sleep(0)  # The last two wait behind the first.
        gate.set()
        _, one, other = await opening
    await one.aextend([{"role": "user", "content": "Hi"}])

    assert said(other) == ["Hi"]
    assert query("SELECT count(*) FROM turnkeep_sessions WHERE id = 's'") == [(1,)]


async def test_locked_file_is_waited_for_once_and_can_still_be_read(opened, claimed, store):
    journals = claimed("abc")
    connection_of(opened.database).execute("PRAGMA busy_timeout = 1")

    with closing(sqlite3.connect(store, isolation_level=None)) as rival:
        rival.execute("BEGIN IMMEDIATE")
        read = opened.commits.aperform(counting(), "a reader")
        writes = (each.commit([prompt("Hi")]) for each in journals)
        (*failures, count), tries = await together(opened, *writes, read)

    assert (tries, count) == (1, (3,))
    assert all("holding it locked" in str(each) for each in failures)
