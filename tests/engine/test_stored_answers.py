"""A stored answer is given again only for the same question."""

import logging
from contextlib import suppress

import pytest

from turnkeep import ConfigError, OutputError, StoreError, Tool, ToolContext
from turnkeep.store import entries
from turnkeep.testing import Script, tool_use


def look(context: ToolContext[str]) -> str:
    return context.value


CHANGES = [
    {"model": "claude-haiku-4-5"},
    {"system": "Be long."},
    {"tools": [look]},
    {"max_tokens": 77},
]


@pytest.fixture(autouse=True)
def counting(endpoint):
    endpoint.responder = lambda _: Script([str(len(endpoint.requests))])


def test_resume_after_a_prompt_that_was_not_stored_gives_no_older_answer(
    make_session, session, monkeypatch
):
    def fail(*_):
        raise StoreError("The disk is full.")

    session.send("One")
    with monkeypatch.context() as patch, pytest.raises(StoreError):
        patch.setattr(entries, "insert", fail)
        session.send("Two")

    for each in (session, session, make_session()):
        with pytest.raises(ConfigError, match="never stored"):
            each.resume()
    assert session.send("Two").text == session.resume().text == "2"


@pytest.mark.parametrize("options", [{"max_round": 1}, {"attachments": ["no.txt"]}], ids=str)
def test_resume_after_a_refused_prompt_gives_no_older_answer(session, options):
    session.send("One")
    with pytest.raises(ConfigError):
        session.send("Two", **options)

    with pytest.raises(ConfigError, match="never stored"):
        session.resume()


def test_key_with_another_prompt_is_refused(session):
    session.send("One", idempotency_key="k")

    with pytest.raises(ConfigError, match="another prompt"):
        session.send("Two", idempotency_key="k")


@pytest.mark.parametrize("change", CHANGES, ids=lambda change: next(iter(change)))
def test_key_with_another_setup_is_refused(make_session, change):
    make_session(system="Be brief.").send("One", idempotency_key="k")

    assert make_session(timeout=5).send("One", idempotency_key="k").text == "1"
    with pytest.raises(ConfigError, match="another"):
        make_session(**change).send("One", idempotency_key="k")


@pytest.mark.parametrize("change", CHANGES, ids=lambda change: next(iter(change)))
def test_job_under_another_setup_is_asked_anew_and_says_so(make_agent, change, caplog):
    def run(**options):
        return {r.text for _, r in make_agent(**options).map(["a", "b"], job="j", concurrency=1)}

    assert run() == run(max_retries=5, max_rounds=9) == {"1", "2"}
    with caplog.at_level(logging.WARNING):
        assert run(**change) == run(**change) == {"3", "4"}
    assert [record.message[:8] for record in caplog.records] == ["2 inputs"]
    assert run() == {"1", "2"}


@pytest.mark.parametrize("unstored", [{"context": "ann"}, {"output": int}], ids=str)
def test_resume_elsewhere_without_what_is_not_stored_runs_nothing(endpoint, make_session, unstored):
    ran = []
    tools = [Tool(lambda: ran.append(1), name="pay", approval=True)]
    endpoint.reply(tool_use("pay"))
    with suppress(OutputError):
        make_session(tools=tools).send("Pay", **unstored)
    elsewhere = make_session(tools=tools)
    elsewhere.decide(elsewhere.pending[0].call_id, True)

    with pytest.raises(ConfigError, match=f"{next(iter(unstored))}="):
        elsewhere.resume()
    assert ran == []
    elsewhere.resume(**unstored)
    assert ran == [1]


def test_derive_with_none_unsets(make_agent):
    agent = make_agent(max_cost=1.0)

    assert agent.derive(max_cost=None).config["max_cost"] is None
    assert agent.config["max_cost"] == 1.0


def test_key_does_not_follow_an_unset_url_to_the_default_host(make_agent):
    assert make_agent(api_key="sk-own-1234567890").derive(base_url=None).config["api_key"] is None
