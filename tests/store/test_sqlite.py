import sqlite3
import stat
from contextlib import closing
from pathlib import Path

import pytest

from turnkeep import SessionNotFound, StoreError
from turnkeep.store.migrations import FORMAT_VERSION


def query(store, statement):
    with closing(sqlite3.connect(store)) as connection, connection:
        return connection.execute(statement).fetchall()


def test_store_is_versioned_in_wal_mode_and_its_owners_alone(endpoint, session, store):
    endpoint.reply("Ok")
    session.send("Hi")

    modes = {stat.S_IMODE(file.stat().st_mode) for file in Path(store).parent.glob("sessions.db*")}
    assert modes == {0o600}
    assert query(store, "PRAGMA journal_mode") == [("wal",)]
    assert query(store, "SELECT max(version) FROM turnkeep_format") == [(FORMAT_VERSION,)]


def test_store_of_a_newer_release_is_refused_untouched(make_agent, store):
    with make_agent() as agent:
        agent.session("s")
    query(store, "INSERT INTO turnkeep_format VALUES (999)")
    before = Path(store).read_bytes()

    with pytest.raises(StoreError, match="Upgrade turnkeep"):
        make_agent().session("s")

    assert Path(store).read_bytes() == before


def test_file_that_is_no_store_is_refused_untouched(make_agent, store):
    Path(store).write_text("My notes\n" * 200)

    with pytest.raises(StoreError, match="not a turnkeep store"):
        make_agent().session("s")

    assert Path(store).read_text() == "My notes\n" * 200


def test_listing_pages_from_the_latest_and_delete_removes_the_text(endpoint, make_agent, store):
    agent = make_agent()
    for name in "abc":
        endpoint.reply("Ok")
        agent.session(name).send(f"secret-{name}")

    assert [each["id"] for each in agent.sessions.list(limit=2)] == ["c", "b"]
    assert [each["title"] for each in agent.sessions.list(after="b")] == ["secret-a"]
    agent.sessions.delete("b")

    on_disk = b"".join(file.read_bytes() for file in Path(store).parent.glob("sessions.db*"))
    assert (b"secret-a" in on_disk, b"secret-b" in on_disk) == (True, False)
    with pytest.raises(SessionNotFound):
        agent.sessions.delete("b")
