import multiprocessing
import os
import shutil
import sqlite3
import stat
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import pytest
from support import connection_of, said

from turnkeep import StoreError
from turnkeep.core.history import Entry
from turnkeep.store import holders
from turnkeep.store.migrations import FORMAT_VERSION

pytestmark = pytest.mark.parametrize("store", ["sqlite"], indirect=True)


def in_child(function):
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    child.join()
    assert child.exitcode == 0


def test_store_is_versioned_in_wal_mode_and_its_owners_alone(endpoint, session, store, query):
    endpoint.reply("Ok")
    session.send("Hi")

    modes = {stat.S_IMODE(file.stat().st_mode) for file in Path(store).parent.glob("sessions.db*")}
    assert modes == {0o600}
    assert query("PRAGMA journal_mode") == [("wal",)]
    assert query("SELECT max(version) FROM turnkeep_format") == [(FORMAT_VERSION,)]


def test_store_of_a_newer_release_is_refused_untouched(make_agent, store, query):
    with make_agent() as agent:
        agent.session("s")
    query("INSERT INTO turnkeep_format VALUES (999)")
    before = Path(store).read_bytes()

    with pytest.raises(StoreError, match="Upgrade turnkeep"):
        make_agent().session("s")

    assert Path(store).read_bytes() == before


def test_file_that_is_no_store_is_refused_untouched(make_agent, store):
    Path(store).write_text("My notes\n" * 200)

    with pytest.raises(StoreError, match="not a turnkeep store"):
        make_agent().session("s")

    assert Path(store).read_text() == "My notes\n" * 200


def test_delete_leaves_neither_text_nor_indexed_words_on_disk(agent, talk, store):
    talk("a", "Keep aardvark", "Ok")
    talk("b", "Drop Quagga", "Zebroid " * 2000).rename("Xylophone")
    assert agent.sessions.list(query="quagga zebroid")

    agent.sessions.delete("b")

    on_disk = b"".join(file.read_bytes() for file in Path(store).parent.glob("sessions.db*"))
    words = (b"ardvark", b"uagga", b"ebroid", b"ylophone")
    assert [word for word in words if word in on_disk] == [b"ardvark"]


def test_file_that_ends_in_the_middle_of_a_record_loses_only_that(
    endpoint, talk, journal_of, make_agent, store, tmp_path
):
    journal, log = journal_of(talk("s", "Hi", "Kept").id), Path(f"{store}-wal")
    prompt = {"role": "user", "content": [{"type": "text", "text": "Tö" * 3000}]}
    with journal.claimed():
        journal.append([Entry("prompt", prompt)])
        data = log.read_bytes()
        shutil.copy(store, torn := tmp_path / "torn.db")
    Path(f"{torn}-wal").write_bytes(data[: data.rindex("ö".encode()) + 1])

    endpoint.reply("Later")
    with make_agent(store=torn) as agent:
        agent.session("s").send("Again")

    assert said(make_agent(store=torn).session("s")) == ["Hi", "Kept", "Again", "Later"]


def test_full_disk_is_named_and_loses_nothing_committed(endpoint, agent_and_database, talk):
    agent, database = agent_and_database
    session, connection = agent.session(talk("s", "Hi", "Kept").id), connection_of(database)
    pages = connection.execute("PRAGMA page_count").fetchone()[0]
    connection.execute(f"PRAGMA max_page_count = {pages}")
    endpoint.reply("Too long " * 9000, delta_size=9000).reply("Ok")

    with pytest.raises(StoreError, match="Free some space"):
        session.send("Write a lot")
    connection.execute("PRAGMA max_page_count = 1000000")

    assert session.resume().text == "Ok"
    assert said(session) == ["Hi", "Kept", "Write a lot", "Ok"]


def test_read_only_store_is_named_and_left_as_it_is(make_agent, store):
    def write():
        if os.geteuid() == 0:
            os.seteuid(65534)  # Root may write to anything.
        with pytest.raises(StoreError, match="writable"):
            agent.session("new")

    with TemporaryDirectory() as folder:
        with make_agent(store=(path := Path(folder, "sessions.db"))) as agent:
            agent.session("s")
        before = path.read_bytes()
        path.chmod(0o444)
        for mode in (0o555, 0o777):
            path.parent.chmod(mode)
            in_child(write)
        assert path.read_bytes() == before


def test_damaged_file_is_named(agent, talk, store):
    talk("s", "Hi " * 9000)
    agent.close()
    os.truncate(store, 3 * 4096 + 100)

    with pytest.raises(StoreError, match="damaged"):
        agent.session("s")


def test_format_1_is_still_read(endpoint, make_agent, store):
    with closing(sqlite3.connect(store)) as connection:
        connection.executescript(
            (Path(__file__).parent / "fixtures/format-1.sql").read_text("utf-8")
        )
    agent = make_agent()
    endpoint.reply("Still here")

    session = agent.session("trip")
    session.send("Again")

    assert said(session) == ["Weather?", "", "18 °C in Oslo", "Mild", "Again", "Still here"]
    assert [each["id"] for each in agent.sessions.list(query="oslo")] == ["trip", "fork"]
    assert "A" * 4096 in agent.sessions.export("fork")


@pytest.mark.parametrize("suffix", ["", "-wal"])
def test_turn_is_not_stored_in_a_deleted_file(talk, store, suffix):
    session = talk("s", "Hi", "Kept")
    Path(store + suffix).unlink()

    with pytest.raises(StoreError, match="deleted"):
        session.send("Lost")


@pytest.mark.parametrize("is_old", [False, True], ids=["current", "format 1"])
def test_store_in_a_read_only_folder_is_listed_searched_and_exported(make_agent, is_old):
    def read():
        if os.geteuid() == 0:
            os.seteuid(65534)
        assert "Mild" in agent.sessions.export("trip")
        assert len(agent.sessions.list()) == len(agent.sessions.list(query="oslo")) == 2

    with TemporaryDirectory() as folder:
        with closing(sqlite3.connect(path := Path(folder, "sessions.db"))) as connection:
            connection.execute("PRAGMA journal_mode = WAL")
            fixture = Path(__file__).parent / "fixtures/format-1.sql"
            connection.executescript(fixture.read_text("utf-8"))
        # The child can read no module, so all that it needs is loaded here.
        with make_agent(store=path.with_name("other.db") if is_old else path) as warm:
            warm.session("warm").extend([{"role": "user", "content": "é"}])
            warm.sessions.export("warm")
            warm.sessions.list(query="é")
            warm.sessions.delete("warm")
        agent = make_agent(store=path)
        path.chmod(0o444)
        path.parent.chmod(0o555)
        in_child(read)


def test_step_of_the_clock_frees_no_live_claim(store, monkeypatch):
    holder = holders.this_process()
    boot_time, create_time = psutil.boot_time, psutil.Process.create_time
    monkeypatch.setattr(psutil, "boot_time", lambda: boot_time() + 60)
    monkeypatch.setattr(psutil.Process, "create_time", lambda it: create_time(it) + 60)

    assert not holders.is_gone(holder)
