"""`turnkeep usage`, and `agent.usage` behind it."""

import json
import sqlite3
import time
from contextlib import closing
from datetime import UTC, date, datetime

import pytest

from turnkeep import Agent, ConfigError

CACHED = {"input_tokens": 100_000, "output_tokens": 10_000, "cache_read_input_tokens": 300_000}
EACH = 0.33  # At 2, 10 and 0.10 dollars for a million.


@pytest.fixture
def spend(endpoint, make_agent):
    def send(session_id, usage=CACHED, owner=None, **settings):
        endpoint.reply("Done.", usage=usage)
        session = make_agent().session(session_id, owner=owner)
        session.send("Go.", **settings)
        return session

    return send


@pytest.fixture
def report(cli, store):
    return lambda *flags: json.loads(cli("usage", "--store", store, "--json", *flags).stdout)


def replies_by_key(found):
    return [(row["key"], row["replies"]) for row in found["rows"]]


def test_the_table_has_tokens_hit_rate_and_cost(cli, spend, store):
    spend("a")
    spend("a")
    spend("b", model="claude-opus-5-5")

    result = cli("usage", "--store", store, "--by", "MODEL")

    assert [line.split() for line in result.stdout.splitlines()[1:]] == [
        ["claude-sonnet-5-6", "2", "200,000", "20,000", "600,000", "-", "75%", "$0.6600"],
        ["claude-opus-5-5", "1", "100,000", "10,000", "300,000", "-", "75%", "$0.6600"],
        ["Total", "3", "300,000", "30,000", "900,000", "-", "75%", "$1.3200"],
    ]
    assert result.stderr == ""


def test_a_reply_that_forks_share_counts_once_and_a_rewound_one_still_counts(spend, report):
    spend("a").fork(id="b")
    spend("b").rewind()
    spend("b")

    found = report("--by", "session")

    assert replies_by_key(found) == [("b", 2), ("a", 1)]
    assert found["total"]["usage"]["cost"] == pytest.approx(3 * EACH)


def test_what_a_fork_keeps_of_a_deleted_session_still_counts(cli, spend, make_agent, store):
    spend("a").fork(id="b")
    make_agent().sessions.delete("a")

    row = cli("usage", "--store", store, "--by", "session").stdout.splitlines()[1]

    assert row.split()[:2] == ["(deleted)", "1"]


def test_a_sum_with_unpriced_replies_says_so(cli, spend, report, store):
    spend("a")
    spend("b", model="claude-unheard-of-9", usage=None)

    result, unknown = cli("usage", "--store", store), report("--by", "model")["rows"][1]

    assert result.stdout.split()[-1] == "$0.3300+"
    assert "1 of 2" in result.stderr
    assert (unknown["usage"]["cost"], unknown["cache_hit_rate"]) == (None, None)


@pytest.mark.skipif(not hasattr(time, "tzset"), reason="the time zone cannot be set here")
def test_days_are_local_ones_and_both_ends_count(spend, report, store, monkeypatch, request):
    for name, moment in (
        ("a", "01T18:14"),
        ("b", "01T18:15"),
        ("c", "02T18:14"),
        ("d", "05T00:00"),
    ):
        spend(name)
        seconds = datetime.fromisoformat(f"2026-03-{moment}").replace(tzinfo=UTC).timestamp()
        with closing(sqlite3.connect(store)) as sql, sql:
            sql.execute(
                "UPDATE turnkeep_ledger SET created = ?, quarter_hour = ? WHERE created > 1.78e9",
                (seconds, seconds // 900),
            )
    request.addfinalizer(lambda: (monkeypatch.undo(), time.tzset()))
    monkeypatch.setenv("TZ", "NPT-5:45")
    time.tzset()

    assert replies_by_key(report()) == [("2026-03-01", 1), ("2026-03-02", 2), ("2026-03-05", 1)]
    one_day = report("--since", "2026-03-02", "--until", "2026-03-02", "--by", "session")
    assert replies_by_key(one_day) == [("b", 1), ("c", 1)]
    assert len(Agent(store=store).usage(since=date(2026, 3, 2))) == 2


async def test_an_owner_sees_only_their_own(spend, make_agent):
    spend("a", owner="ann")
    spend("b", owner="bob")

    [found] = await make_agent().ausage("session", owner="ann")

    assert (found.key, found.usage.cost, found.cache_hit_rate) == ("a", EACH, 0.75)


def test_a_models_name_is_only_text(cli, endpoint, session, store):
    endpoint.reply("Done.", fields={"model": "evil\x1b[2J\nrow"})
    session.send("Go.")

    lines = cli("usage", "--store", store, "--by", "model").stdout.splitlines()

    assert len(lines) == 3
    assert lines[1].isprintable()


def test_an_empty_store_is_no_error(cli, report, store):
    result = cli("usage", "--store", store)

    assert (result.exit_code, result.stdout) == (0, "")
    assert report()["rows"] == []


@pytest.mark.parametrize(
    "flags",
    [
        ("--since", "soon"),
        ("--until", "2027-02-30"),
        ("--since", "2027-01-02", "--until", "2027-01-01"),
    ],
)
def test_a_bad_date_is_wrong_usage(cli, store, flags):
    result = cli("usage", "--store", store, *flags)

    assert result.exit_code == 2
    assert flags[0][2:] in result.stderr


def test_a_wrong_grouping_gets_the_nearest(make_agent):
    with pytest.raises(ConfigError, match="Did you mean 'model'"):
        make_agent().usage("models")
