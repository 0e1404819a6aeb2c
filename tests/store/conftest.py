"""Here `store` is each engine in turn, and so is the store of `make_agent` and `session`."""

import sqlite3
from contextlib import closing

import pytest

from turnkeep.store.database import open_databases
from turnkeep.store.journal import Journal
from turnkeep.store.store import open_store


@pytest.fixture(params=["sqlite", "postgres"])
def store(request, tmp_path):
    if request.param == "postgres":
        return request.getfixturevalue("postgres")
    return str(tmp_path / "sessions.db")


@pytest.fixture
def query(store):
    """Runs SQL on the store, behind turnkeep's back."""

    def run(statement):
        if "://" not in store:
            with closing(sqlite3.connect(store)) as connection, connection:
                return connection.execute(statement).fetchall()
        import psycopg

        with psycopg.connect(store) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else []

    return run


@pytest.fixture
def agent(make_agent):
    return make_agent()


@pytest.fixture
def agent_and_database(make_agent):
    before = set(open_databases)
    agent = make_agent()
    [database] = set(open_databases) - before
    return agent, database


@pytest.fixture
def opened(store):
    """The store as the engine sees it."""
    yield (made := open_store(store))
    made.database.close()


@pytest.fixture
def journal_of(agent, opened):
    def make(session_id):
        agent.session(session_id)
        journal = Journal(opened, opened.find(session_id))
        journal.refresh()
        return journal

    return make


@pytest.fixture
def no_renewal(monkeypatch):
    """A lease is renewed once a quarter of it has passed."""
    monkeypatch.setattr("turnkeep.store.claims.LEASE_SECONDS", 3000)


@pytest.fixture
def talk(agent):
    """A session in which the user and the model take turns to say these things."""

    def make(session_id, *said, owner=None):
        session = agent.session(session_id, owner=owner)
        roles = ("user", "assistant")
        session.extend([{"role": roles[at % 2], "content": each} for at, each in enumerate(said)])
        return session

    return make
