"""Turns that wait for SQLite together share a transaction, and must not notice that."""

import asyncio
import sqlite3
import threading
from contextlib import closing

import pytest
from support import said

from turnkeep import SessionBusy, StoreError
from turnkeep.core.history import Entry


@pytest.fixture
def store(tmp_path):
    return str(tmp_path / "sessions.db")


def prompt(words):
    return Entry("prompt", {"role": "user", "content": [{"type": "text", "text": words}]})


async def together(agent, *works):
    """Each outcome, and how many transactions they took, when all had to wait at once."""
    store, gate, statements = agent._runtime.store, threading.Event(), []
    store.database._connection.set_trace_callback(statements.append)
    held = store.workers.run(gate.wait)
    outcomes = asyncio.gather(*works, return_exceptions=True)
    await asyncio.sleep(0)
    gate.set()
    await held
    return await outcomes, statements.count("BEGIN IMMEDIATE")


async def claimed(agent, names):
    journals = [agent.session(name)._journal for name in names]
    for journal in journals:
        await journal.aperform(journal.claiming())
    return journals


async def test_writes_that_wait_together_are_one_commit(agent, make_agent):
    journals = await claimed(agent, "abc")

    outcomes, commits = await together(agent, *(j.aappend([prompt(j.row.id)]) for j in journals))

    assert (outcomes, commits) == ([None] * 3, 1)
    assert [said(make_agent().session(name)) for name in "abc"] == [["a"], ["b"], ["c"]]


async def test_one_writers_refusal_fails_no_other(agent, make_agent, query):
    journals = await claimed(agent, "abc")
    query(f"DELETE FROM turnkeep_claims WHERE session = '{journals[1].row.key}'")

    outcomes, _ = await together(agent, *(j.aappend([prompt(j.row.id)]) for j in journals))

    assert [type(each) for each in outcomes] == [type(None), SessionBusy, type(None)]
    assert [said(make_agent().session(name)) for name in "abc"] == [["a"], [], ["c"]]


async def test_memory_is_not_ahead_of_a_commit_that_fails(agent):
    journals = await claimed(agent, "ab")
    connection = agent._runtime.store.database._connection
    pages = connection.execute("PRAGMA page_count").fetchone()[0]
    connection.execute(f"PRAGMA max_page_count = {pages}")

    outcomes, _ = await together(
        agent, journals[0].aappend([prompt("Small")]), journals[1].aappend([prompt("Big " * 9000)])
    )

    assert [type(each) for each in outcomes] == [type(None), StoreError]
    assert [len(each.history.entries) for each in journals] == [1, 0]
    assert journals[1].row.head is None


async def test_writes_to_one_session_do_not_share_a_parent(agent, make_agent):
    one, other = await claimed(agent, "ab")
    order = [(one, "1"), (other, "x"), (one, "2"), (one, "3"), (other, "y")]

    await together(agent, *(journal.aappend([prompt(words)]) for journal, words in order))

    assert [said(make_agent().session(name)) for name in "ab"] == [["1", "2", "3"], ["x", "y"]]


async def test_id_that_is_opened_twice_at_once_is_one_session(agent):
    agent.session("first")

    (one, other), _ = await together(agent, agent.asession("s"), agent.asession("s"))

    assert one._journal.row.key == other._journal.row.key


async def test_locked_file_is_waited_for_once_and_can_still_be_read(agent, store):
    journals = await claimed(agent, "abc")
    agent._runtime.store.database._connection.execute("PRAGMA busy_timeout = 1")

    with closing(sqlite3.connect(store, isolation_level=None)) as rival:
        rival.execute("BEGIN IMMEDIATE")
        writes = (each.aappend([prompt("Hi")]) for each in journals)
        (*failures, opened), tries = await together(agent, *writes, agent.asession("a"))

    assert (tries, opened.id) == (1, "a")
    assert all("holding it locked" in str(each) for each in failures)
