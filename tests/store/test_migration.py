"""fixtures/format-1-rows.jsonl has the rows that release 0.1.0 wrote. Never change it."""

import json
from pathlib import Path

import pytest

from turnkeep import StoreError, Tool
from turnkeep.store import ledger, migrations


def refund(amount: int) -> str:
    """Give money back."""
    return "Refunded"


SETUP = {"system": "Be brief.", "tools": [Tool(refund, approval=True)]}


def literal(value):
    if isinstance(value, str):
        return "'" + value.replace("'", "''") + "'"
    return "NULL" if value is None else repr(value)


@pytest.fixture(autouse=True)
def old_store(store, query):
    engine = "postgres" if "://" in store else "sqlite"
    query("CREATE TABLE turnkeep_format (version INTEGER PRIMARY KEY)")
    query("INSERT INTO turnkeep_format VALUES (1)")
    for step in migrations.MIGRATIONS[0]:
        if statement := step if isinstance(step, str) else step.get(engine):
            query(statement)
    lines = (Path(__file__).parent / "fixtures/format-1-rows.jsonl").read_text("utf-8").splitlines()
    for table, row in (json.loads(line).values() for line in lines):
        values = ", ".join(map(literal, row.values()))
        query(f"INSERT INTO turnkeep_{table} ({', '.join(row)}) VALUES ({values})")


def test_old_usage_fills_the_ledger_once(agent):
    spent = {each.key: (each.replies, each.usage.cost) for each in agent.usage("owner")}

    assert spent == {"ann": (2, 0.2), "bob": (1, 0.1), "job:old": (2, 0.2)}
    agent.sessions.delete("done", "fork", "copy")
    assert agent.usage(owner="ann")[0].usage.input_tokens == 2000


def test_old_job_is_answered_from_the_store_until_something_changes(endpoint, make_agent):
    inputs = {"a": "One", "b": "Two"}
    assert [r.text for _, r in make_agent(**SETUP).map(inputs, job="old")] == ["Answer"] * 2
    assert endpoint.requests == []

    endpoint.reply("New").reply("New")
    changed = make_agent(**SETUP | {"system": "Be long."})
    assert [r.text for _, r in changed.map(inputs, job="old")] == ["New"] * 2


def test_old_turns_go_on_where_they_were(endpoint, make_agent):
    agent = make_agent(**SETUP)
    endpoint.reply("Paid").reply("Found")
    paused = agent.session("paused", owner="bob")
    paused.decide(paused.pending[0].call_id, True)

    assert paused.resume().text == "Paid"
    assert agent.session("failed").resume().text == "Found"
    assert agent.session("done", owner="ann").send("Tromsø?", idempotency_key="k").text == "Answer"


def test_old_words_are_folded_anew(agent):
    assert {each["id"] for each in agent.sessions.list(query="tromso")} == {"done", "fork", "copy"}
    assert {each["id"] for each in agent.sessions.list(query="soren")} == {"done", "copy"}


def test_migration_that_fails_changes_nothing(agent, query, monkeypatch):
    def fail(*_):
        raise StoreError("The disk is full.")

    with monkeypatch.context() as patch, pytest.raises(StoreError, match="full"):
        patch.setattr(ledger, "insert_rows", fail)
        agent.usage()

    assert query("SELECT version FROM turnkeep_format") == [(1,)]
    assert sum(each.replies for each in agent.usage()) == 5
