import gc
import logging
import multiprocessing
import socket
import threading
import time
import traceback
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from turnkeep import Agent, SessionBusy, StoreError, Tool, TurnkeepError
from turnkeep.store import claims
from turnkeep.store.database import Interrupted, open_databases
from turnkeep.testing import tool_use

pytest.importorskip("psycopg")
pytestmark = pytest.mark.parametrize("store", ["postgres"], indirect=True)

HANG_UP = """SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_activity
    WHERE application_name = current_setting('application_name') AND pid <> pg_backend_pid()"""


def test_password_is_in_no_error_log_or_repr(store, caplog, tmp_path, monkeypatch):
    caplog.set_level(logging.DEBUG)
    monkeypatch.chdir(tmp_path)
    server, password = urlsplit(store).netloc.rpartition("@")[2], "Hunter2Hunter2"
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        closed = f"127.0.0.1:{unheard.getsockname()[1]}"
        for location in (
            f"postgresql://stranger:{password}@{server}/postgres",
            f"postgres://u:{password}@{closed}/db",
            f"postgresql://{closed}/db?password={password}",
            f"postgresql://u:a@{password}@{closed}/db",
            f"postgresql://u:a/{password}@{closed}/db",
            f"postgresql://u:{password}%zz@{closed}/db",
            f"postgresql+psycopg://u:{password}@{closed}/db",
            f"host=127.0.0.1 password={password}",
            Path(f"postgresql://u:{password}@{closed}/db"),
        ):
            with pytest.raises(TurnkeepError) as caught:
                agent = Agent(store=location)
                assert password not in repr([vars(each) for each in open_databases])
                agent.session("s")
            assert password not in "".join(traceback.format_exception(caught.value)) + caplog.text

    assert list(tmp_path.iterdir()) == []


def test_turn_goes_on_when_every_connection_is_cut(endpoint, make_session, query):
    def restart() -> int:
        return len(query(HANG_UP))

    endpoint.reply(tool_use("restart")).reply("Still here")

    reply = make_session(tools=[restart]).send("Hi")

    assert int(reply.messages[2]["content"]) > 0
    assert make_session().messages[-1]["content"] == "Still here"


def test_commit_whose_answer_is_lost_is_not_made_twice(
    endpoint, agent_and_database, no_renewal, monkeypatch
):
    (agent, database), tries = agent_and_database, []
    transaction = database.transaction

    @contextmanager
    def losing_each_first_answer(*, write, durable=True):
        with transaction(write=write) as sql:
            yield sql
        tries.extend([1] * write)
        if write and len(tries) % 2:
            raise Interrupted("Lost")

    monkeypatch.setattr(database, "transaction", losing_each_first_answer)
    endpoint.reply("Once")
    agent.session("s").send("Hi")
    agent.session("s").fork(id="fork")
    agent.sessions.import_(agent.sessions.export("s"), id="copy")
    agent.sessions.delete("s")

    for name in ("fork", "copy"):
        assert [each["content"] for each in agent.session(name).messages] == ["Hi", "Once"]


def test_worker_paused_inside_a_transaction_does_not_hold_its_session(
    talk, opened, journal_of, make_agent, query, monkeypatch
):
    journal = journal_of(talk("s", "Hi").id)
    with journal.claimed():
        [(token,)] = query("SELECT token FROM turnkeep_claims")
        claim = claims.Claim(journal.row.key, "s", token=token)
        opened.claims.forget(claim)  # A paused worker renews nothing.
        query("UPDATE turnkeep_claims SET holder = '1 0 another-machine', expires = 0")
        monkeypatch.setattr(claims, "LEASE_SECONDS", 1)

        with pytest.raises(Interrupted), opened.database.transaction(write=True) as sql:
            opened.claims.verify(sql, claim)
            monkeypatch.setattr(claims, "LEASE_SECONDS", 15)
            make_agent().session("s").extend([{"role": "user", "content": "Successor"}])

        with pytest.raises(SessionBusy):
            journal.perform(journal.rewind_steps(0))
    assert len(make_agent().session("s").messages) == 2


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_child_and_its_parent_each_have_their_own_connections(agent, talk):
    talk("parent", "Hi")
    child = multiprocessing.get_context("fork").Process(
        target=lambda: (talk("child", "Hello"), agent.close())
    )
    child.start()
    child.join()

    assert [each["id"] for each in agent.sessions.list()] == ["child", "parent"]


def test_dropped_agent_closes_its_connections(store, query):
    def connections():
        own = "application_name = current_setting('application_name') AND pid <> pg_backend_pid()"
        return query(f"SELECT pid FROM pg_stat_activity WHERE {own}")

    agent = Agent(store=store)
    agent.session("s")
    assert connections()

    del agent
    while connections():
        gc.collect()
        time.sleep(0.01)


def test_read_only_server_can_be_read_and_says_why_it_cannot_be_written(
    talk, make_agent, store, caplog
):
    talk("s", "Hi")
    make_agent().sessions.list(query="hi")
    talk("unindexed", "Hi")
    read_only = "options=-cdefault_transaction_read_only%3Don%20"
    agent = make_agent(store=store.replace("options=", read_only))

    assert len(agent.session("s").messages) == len(agent.sessions.list(query="hi")) == 1
    assert "may miss the latest messages" in caplog.text
    with pytest.raises(StoreError, match="Connect to the primary"):
        agent.session("s").send("More")


@contextmanager
def freezable(store):
    """The URL of a proxy, and an event on which it passes nothing more from the server."""
    parts, frozen, sockets = urlsplit(store), threading.Event(), []

    def pump(source, sink, freezes):
        with suppress(OSError):
            while data := source.recv(65536):
                if not (freezes and frozen.is_set()):
                    sink.sendall(data)

    def accept():
        with suppress(OSError):
            while True:
                client, _ = listener.accept()
                server = socket.create_connection((parts.hostname, parts.port))
                sockets.extend((client, server))
                for ends in ((client, server, False), (server, client, True)):
                    threading.Thread(target=pump, args=ends, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield store.replace(f":{parts.port}/", f":{listener.getsockname()[1]}/"), frozen
        for each in (listener, *sockets):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()


def test_silent_server_holds_no_turn_for_ever(endpoint, make_agent, store, monkeypatch):
    monkeypatch.setattr(claims, "LEASE_SECONDS", 1.0)
    endpoint.reply(tool_use("freeze")).reply("Done")
    with freezable(store) as (url, frozen):
        tools = [Tool(frozen.set, name="freeze")]
        session = make_agent(store=url, tools=tools).session("s")

        with pytest.raises(StoreError, match="no answer"):
            session.send("Go")

    assert make_agent(tools=tools).session("s").resume().text == "Done"
