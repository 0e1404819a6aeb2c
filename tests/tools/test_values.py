"""Whatever a tool returns is bounded, and holds no secret."""

import asyncio
import itertools
import json
import sqlite3
import threading
import time
from collections import deque
from decimal import Decimal
from pathlib import Path

import pytest
from support import results_in

from turnkeep import Attachment, Tool
from turnkeep.testing import Script, tool_use


@pytest.fixture
def sent(endpoint, make_session):
    """What the model gets from a tool."""

    def run(function, timeout=None, **options):
        endpoint.reply(tool_use("it")).reply("Done")
        make_session(tools=[Tool(function, name="it", timeout=timeout)], **options).send("Go")
        return results_in(endpoint.bodies[-1])[-1]["content"]

    return run


def test_numbers_and_rows_of_other_libraries_are_json(sent):
    numpy = pytest.importorskip("numpy")
    connection = sqlite3.connect(":memory:")
    connection.row_factory = sqlite3.Row
    row = connection.execute("SELECT 1 AS a").fetchone()
    connection.close()
    value = [numpy.int64(3), numpy.float64(0.5), numpy.arange(2), {numpy.int32(1): row}]
    value += [Decimal("1.10"), Path("a"), deque([1]), {"k": 2}.values(), numpy.bool_(True)]

    assert json.loads(sent(lambda: value)) == [
        *(3, 0.5, [0, 1], {"1": {"a": 1}}),
        *("1.10", "a", [1], [2], True),
    ]


LONG = "word " * 1_000_000


@pytest.mark.parametrize(
    "value",
    [
        LONG.encode(),
        Attachment("log.txt", LONG.encode("utf-16")),
        {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": LONG}},
        {
            "type": "search_result",
            "source": "s",
            "title": "t",
            "content": [{"type": "text", "text": LONG}],
        },
        [{"type": "text", "text": "word"}] * 20_000,
    ],
    ids=["bytes", "attachment", "document", "search result", "many blocks"],
)
def test_text_is_cut_whatever_holds_it(sent, value):
    content = json.dumps(sent(lambda: value, max_tool_output=1000))

    assert len(content) < 2000
    assert "truncated" in content


async def endless_and_async():
    while True:
        yield "x" * 100_000


@pytest.mark.parametrize(
    "function",
    [
        lambda: itertools.repeat("x" * 100_000),
        lambda: {"rows": ({"text": "x" * 100_000} for _ in itertools.count())},
        endless_and_async,
    ],
    ids=["iterator", "nested", "async"],
)
def test_endless_result_ends_and_says_so(sent, function):
    assert "too large" in sent(function)


def test_endless_generator_is_not_read_past_its_timeout(sent):
    closed = threading.Event()

    def trickle():
        try:
            while True:
                yield time.sleep(0.001)
        finally:
            closed.set()

    assert "timed out" in sent(trickle, timeout=0.05)
    assert closed.wait(30)


@pytest.mark.parametrize(
    ("name", "value", "secret"),
    [
        ("GITHUB_TOKEN", "ghp_0123456789abcdef", "ghp_0123456789abcdef"),
        ("PGPASSWORD", "correcthorse", "correcthorse"),
        ("AWS_SECRET_ACCESS_KEY", 'a"b/c\\d12345', 'a"b/c\\d12345'),
        ("DATABASE_URL", "postgres://app:s3cr3t%21pass@db/x", "s3cr3t!pass"),
    ],
)
def test_secret_of_the_environment_reaches_no_model(sent, monkeypatch, name, value, secret):
    monkeypatch.setenv(name, value)

    async def fail():
        await asyncio.sleep(0)
        raise OSError(f"It is {secret}")

    assert sent(lambda: {secret: [secret]}) == '{"[redacted]": ["[redacted]"]}'
    assert sent(fail) == "OSError: It is [redacted]"


def test_ordinary_variables_are_left_alone(sent, monkeypatch, tmp_path):
    values = {"PGPASSWORD": "postgres", "X_CREDENTIALS": str(tmp_path), "MAX_TOKENS": "1000"}
    for name, value in values.items():
        monkeypatch.setenv(name, value)

    assert json.loads(sent(lambda: values)) == values


def test_key_of_a_preset_that_is_not_in_force_reaches_no_model(sent, home, monkeypatch):
    monkeypatch.setenv("OF_WORK", "named-in-the-file-1")
    home.mkdir()
    (home / "config.toml").write_text(
        '[presets.work]\napi_key = "held-in-the-file-2"\n[presets.more]\napi_key_env = "OF_WORK"\n'
        "[presets.other]\nmax_rounds = 5\n"
    )

    said = sent(lambda: "named-in-the-file-1 held-in-the-file-2", preset="other")

    assert said == "[redacted] [redacted]"


@pytest.mark.parametrize("names", ["a", "ab"], ids=["one call", "two in turn"])
def test_model_that_repeats_itself_is_told_and_then_stopped(endpoint, make_session, names):
    turns = itertools.cycle(names)
    endpoint.responder = lambda _: Script([tool_use(next(turns))])
    session = make_session(tools=[Tool(lambda: "Same", name=name) for name in names])

    notices = [each for each in session.stream("Go") if each.type == "notice"]

    assert [each.details for each in notices] == [{"limit": "repeats"}]
    assert len(endpoint.requests) == 8 + len(names)
    assert b"same calls" in endpoint.requests[3 + len(names)].data


def test_polled_tool_may_repeat(endpoint, make_session):
    endpoint.responder = lambda _: Script([tool_use("poll")])
    make_session(tools=[Tool(lambda: "Not yet", name="poll", polled=True)]).send(
        "Go", max_rounds=12
    )

    assert len(endpoint.requests) == 12
    assert b"same calls" not in endpoint.requests[-1].data
