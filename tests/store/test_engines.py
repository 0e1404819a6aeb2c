"""One suite for SQLite and PostgreSQL."""

import base64
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import get_weather, results_in, said

from turnkeep import (
    ConfigError,
    ProviderRequestCancelled,
    SessionBusy,
    SessionNotFound,
    StoreError,
)
from turnkeep.core.history import Entry
from turnkeep.testing import thinking, tool_use

TABLES = ("sessions", "entries", "claims", "blobs", "words")
PICTURE = base64.b64encode(random.Random(0).randbytes(30_001)).decode()


def with_picture(words):
    source = {"type": "base64", "media_type": "image/png", "data": PICTURE}
    return [{"type": "image", "source": source}, {"type": "text", "text": words}]


def test_history_comes_back_whole_with_nul_and_key_order(endpoint, make_session):
    odd = {"type": "novel", "z": "a\0b ? %s", "a": [2**70, 1.5, None]}
    endpoint.reply(thinking("Hm"), odd, tool_use("get_weather", {"city": "\0"})).reply("Ok\0")
    session = make_session(tools=[get_weather])
    session.send("Hi\0 there")

    reopened = make_session().native_messages

    assert repr(reopened) == repr(session.native_messages)
    assert repr(reopened[1]["content"][1]) == repr(odd)


def test_fork_shares_the_past_and_outlives_its_origin(agent, talk, make_agent, query):
    origin = talk("origin", "one", "1", "two", "2")
    origin.fork(1, id="fork").extend([{"role": "user", "content": "other"}])
    assert said(origin) == ["one", "1", "two", "2"]
    with pytest.raises(ConfigError, match="exists already"):
        origin.fork(id="fork")
    assert agent.sessions.list(query="two")

    agent.sessions.delete("origin")

    assert said(make_agent().session("fork")) == ["one", "1", "other"]
    assert query("SELECT count(*) FROM turnkeep_entries") == [(3,)]
    with pytest.raises(SessionNotFound):
        origin.rename("Gone")
    agent.sessions.delete("fork")
    assert [query(f"SELECT * FROM turnkeep_{table}") for table in TABLES] == [[]] * len(TABLES)


def test_rewind_is_seen_by_another_worker_and_keeps_the_rest(talk, make_agent):
    session = talk("s", "one", "1", "two", "2")
    elsewhere = make_agent().session("s")
    assert len(elsewhere.messages) == 4

    session.rewind()

    assert said(elsewhere) == ["one", "1"]
    assert len(elsewhere.all_messages()) == 4
    session.rewind(0)
    assert said(elsewhere) == []


def test_extend_is_all_or_nothing_and_takes_sdk_objects(endpoint, session):
    from anthropic.types import TextBlock

    history = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": [TextBlock(type="text", text="Hello")]},
    ]
    with pytest.raises(ConfigError, match=r"messages\[2\]"):
        session.extend([*history, {"role": "tool", "tool_call_id": "none", "content": "?"}])
    session.extend(history)
    endpoint.reply("Ok")
    session.send("Next")

    assert said(session) == ["Hi", "Hello", "Next", "Ok"]


def test_owners_are_kept_apart(agent, talk):
    talk("a", "secret", owner="ann")
    catalog = agent.sessions

    assert catalog.list(owner="bob") == catalog.list(owner="bob", query="secret") == []
    for reach in (agent.session, catalog.get, catalog.export, catalog.delete):
        with pytest.raises(SessionNotFound):
            reach("a", owner="bob")
    for owner in ("a\0", "\ud83d", 7, "x" * 3000):
        with pytest.raises(ConfigError, match="owner"):
            agent.session("b", owner=owner)


def test_listing_pages_from_the_one_last_used(agent, talk):
    for name in "abca":
        talk(name, "Hi")

    assert [each["id"] for each in agent.sessions.list(limit=2)] == ["a", "c"]
    assert [each["id"] for each in agent.sessions.list(after="c")] == ["b"]
    assert agent.sessions.list(limit=0) == agent.sessions.list(folder="\0") == []


def test_idempotency_key_holds_across_workers(endpoint, make_session):
    endpoint.reply("Once")

    texts = [make_session().send("Hi", idempotency_key="k").text for _ in range(2)]

    assert (texts, len(endpoint.requests)) == (["Once", "Once"], 1)


def test_detached_turn_is_stored_without_its_reader(endpoint, agent, make_agent):
    endpoint.reply("Finished")
    with agent.session("s").stream("Hi", detach=True):
        pass
    agent.close()

    assert said(make_agent().session("s")) == ["Hi", "Finished"]


def test_second_writer_is_refused_and_can_cancel_the_first(endpoint, make_agent):
    endpoint.reply("Never", fault="stall").reply("Ok")
    other = make_agent()
    with make_agent().session("s").stream("Hi", request_id="r1") as stream:
        endpoint.wait_for_request().waiting.wait(60)
        for write in (lambda: other.session("s").send("Me"), lambda: other.sessions.delete("s")):
            with pytest.raises(SessionBusy):
                write()
        assert (other.cancel("r\0"), other.cancel("r1")) == (False, True)
        with pytest.raises(ProviderRequestCancelled):
            list(stream)

    assert other.session("s").send("Me").text == "Ok"


def test_worker_back_from_a_pause_cannot_write_over_its_successor(
    endpoint, make_session, query, no_renewal
):
    def pause() -> str:
        query("UPDATE turnkeep_claims SET holder = '1 0 another-machine'")
        with pytest.raises(SessionBusy):
            make_session().send("Too early")
        query("UPDATE turnkeep_claims SET expires = 0")
        successor.append(make_session().send("Taking over").text)
        return "Stale"

    successor = []
    endpoint.reply(tool_use("pause")).reply("Successor")
    with pytest.raises(SessionBusy, match="took over"):
        make_session(tools=[pause]).send("Hi")

    assert successor == ["Successor"]
    assert "unknown" in results_in(endpoint.bodies[-1])[0]["content"]
    assert said(make_session())[-2:] == ["Taking over", "Successor"]


def test_workers_that_start_together_make_one_store(make_agent, query):
    agents = [make_agent() for _ in range(6)]
    with ThreadPoolExecutor(len(agents)) as pool:
        list(pool.map(lambda agent: agent.session("same"), agents))

    assert query("SELECT id FROM turnkeep_sessions") == [("same",)]
    assert query("SELECT version FROM turnkeep_format") == [(1,), (2,)]


def test_reading_creates_no_store(agent, store, query, tmp_path):
    assert agent.sessions.list() == agent.sessions.list(query="x") == []
    assert not agent.cancel("r")
    with pytest.raises(SessionNotFound):
        agent.session("s", create=False)

    assert list(tmp_path.iterdir()) == []
    with pytest.raises(Exception, match="turnkeep_format"):
        query("SELECT * FROM turnkeep_format")


def test_store_of_a_newer_release_is_refused(talk, query, make_agent):
    talk("s", "Hi")
    query("INSERT INTO turnkeep_format VALUES (999)")

    with pytest.raises(StoreError, match="Upgrade turnkeep"):
        make_agent().sessions.list()


@pytest.mark.parametrize(
    "damage",
    [
        "DELETE FROM turnkeep_entries WHERE parent IS NULL",
        "UPDATE turnkeep_entries SET message = '{\"role'",
        "UPDATE turnkeep_entries SET parent = id",
        "UPDATE turnkeep_sessions SET overrides = '['",
        "DELETE FROM turnkeep_blobs",
    ],
)
def test_damage_is_reported_and_never_passed_off_as_history(talk, query, make_agent, damage):
    talk("s", with_picture("Look"), "Nice")
    query(damage)

    for read in (lambda a: a.session("s").messages, lambda a: a.sessions.export("s")):
        with pytest.raises(StoreError, match="damaged"):
            read(make_agent())


def test_attachment_is_kept_once_until_its_last_holder_goes(agent, talk, make_agent, query):
    talk("a", with_picture("One"), "1", with_picture("Two"))
    talk("b", with_picture(f'"{PICTURE}'))
    assert query("SELECT uses FROM turnkeep_blobs") == [(4,)]
    assert query("SELECT max(length(message)) FROM turnkeep_entries")[0][0] < 300
    assert agent.sessions.export("a").count(PICTURE) == 2

    agent.sessions.delete("a")

    assert make_agent().session("b").native_messages[0]["content"] == with_picture(f'"{PICTURE}')
    agent.sessions.delete("b")
    assert query("SELECT * FROM turnkeep_blobs") == []


def test_failed_write_leaves_no_part_of_itself(talk, journal_of, query):
    journal = journal_of(talk("s", "Hi").id)
    fresh = Entry("prompt", {"role": "user", "content": with_picture("New")})

    with journal.claimed() as history, pytest.raises(StoreError):
        journal.append([fresh, history.entries[0]])

    assert query("SELECT count(*) FROM turnkeep_entries") == [(1,)]
    assert query("SELECT * FROM turnkeep_blobs") == []


def test_owner_that_is_none_by_mistake_reaches_nobody_elses(agent, talk):
    talk("hers", "Hi", owner="ann")
    talk("nobodys", "Hi")

    assert [each["id"] for each in agent.sessions.list(owner=None)] == ["nobodys"]
    assert [each["id"] for each in agent.sessions.list(owner=None, query="hi")] == ["nobodys"]
    for method in (agent.sessions.get, agent.sessions.export, agent.sessions.delete):
        with pytest.raises(SessionNotFound):
            method("hers", owner=None)


def test_all_of_an_owners_sessions_are_listed_and_deleted_in_one_call(agent):
    for number in range(101):
        agent.session(f"s{number}", owner="job:a")
    agent.session("other")

    assert len(agent.sessions.list(owner="job:a", limit=None)) == 101
    assert agent.sessions.delete_all(owner="job:a") == 101
    assert [each["id"] for each in agent.sessions.list()] == ["other"]
