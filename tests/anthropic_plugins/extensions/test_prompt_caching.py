import json
import time
from contextlib import closing

import pytest
from support import get_weather

from turnkeep.testing import PromptCache, Script, thinking, tool_use

HOUR = {"type": "ephemeral", "ttl": "1h"}


@pytest.mark.parametrize(
    ("config", "control"),
    [
        ({}, {"type": "ephemeral", "ttl": "5m"}),
        ({"prompt_cache_ttl": "1h"}, HOUR),
        ({"enable_prompt_caching": False}, None),
        ({"profile": "generic"}, None),
        (
            {
                "profile": "generic",
                "capabilities": {"prompt_caching": True},
                "prompt_cache_ttl": "1h",
            },
            HOUR,
        ),
        ({"request_options": {"cache_control": HOUR}}, HOUR),
        ({"request_options": {"cache_control": None}}, None),
    ],
)
def test_caching_is_on_where_the_profile_has_it_and_raw_options_win(
    endpoint, make_session, config, control
):
    endpoint.reply("Ok")

    make_session(**config).send("Hi")

    assert endpoint.bodies[0].get("cache_control") == control


def marked(body):
    return [
        (i, j)
        for i, message in enumerate(body["messages"])
        for j, block in enumerate(message["content"])
        if "cache_control" in block
    ]


def test_round_of_many_calls_keeps_a_breakpoint_at_the_cached_point(endpoint, make_session):
    session = make_session(tools=[get_weather])
    endpoint.reply(*[tool_use("get_weather", {"city": "Lima"}) for _ in range(18)]).reply(
        "Ok"
    ).reply("Ok")

    session.send("Hi")
    session.send("Again")

    assert [marked(body) for body in endpoint.bodies] == [[], [(0, 0)], [(3, 0)]]
    assert "cache_control" not in json.dumps(session.native_messages)


def test_endpoint_without_the_automatic_form_gets_a_breakpoint(endpoint, make_session):
    endpoint.reply("Ok")

    make_session(capabilities={"explicit_cache_only": True}).send("Hi")

    assert (marked(endpoint.bodies[0]), "cache_control" in endpoint.bodies[0]) == ([(0, 0)], False)


MANUAL = "".join(f"Rule {number}: keep to what the manual says.\n" for number in range(500))
EXPLICIT = {"capabilities": {"explicit_cache_only": True}}


@pytest.fixture
def cache(endpoint):
    endpoint.cache = PromptCache()
    endpoint.responder = lambda _: Script([thinking("Hm"), "An answer. " * 100])
    yield endpoint.cache
    assert endpoint.refusals == []


def reads(cache):
    return [usage["cache_read_input_tokens"] for usage in cache.usages]


def long_tool(name):
    def tool(city: str) -> str:
        return city

    tool.__name__, tool.__doc__ = name, MANUAL
    return tool


@pytest.mark.parametrize("config", [{}, EXPLICIT])
@pytest.mark.parametrize(
    "setup",
    [
        lambda n: {"system": MANUAL},
        lambda n: {"tools": [long_tool("first")]},
        lambda n: {"tools": [long_tool("first")], "system": f"You serve tenant {n}."},
        lambda n: {"system": [MANUAL, f"Tenant {n}. " * 250, f"It is {n} o'clock."]},
        lambda n: {"system": [MANUAL * 2, MANUAL, MANUAL, MANUAL, f"Tenant {n}", f"Day {n}"]},
    ],
)
def test_prefix_that_sessions_share_is_written_once(cache, make_session, setup, config):
    for number in range(4):
        make_session(**setup(number), **config).send(f"Question {number}")

    assert reads(cache)[0] == 0 and min(reads(cache)[1:]) > 4900
    assert cache.bill < 1.1 * cache.least_bill


def test_deferred_tool_gets_no_breakpoint(cache, endpoint, make_session):
    make_session(tools=[long_tool("first")], system="Hi", tool_search=True).send("Hi")

    deferred = [tool for tool in endpoint.bodies[0]["tools"] if tool.get("defer_loading")]
    assert deferred and "cache_control" not in json.dumps(deferred)


@pytest.mark.parametrize(
    "options",
    [
        {"cache_control": None},
        {"tools": [{"name": "f", "input_schema": {"type": "object"}, "cache_control": HOUR}]},
    ],
)
def test_raw_cache_options_get_no_breakpoint_of_ours_beside_them(
    cache, endpoint, make_session, options
):
    make_session(system=MANUAL, request_options=options).send("Hi")

    assert endpoint.bodies[0]["system"] == MANUAL


def test_forks_share_the_reply_that_they_start_from(cache, make_agent):
    session = make_agent(system=MANUAL).session("root")
    session.send("Hi")

    for number in range(3):
        session.fork().send(f"Way {number}")

    assert [usage["cache_creation_input_tokens"] < 10 for usage in cache.usages[2:]] == [True] * 2


def test_fullest_request_has_no_more_than_four_breakpoints(cache, endpoint, make_session):
    session = make_session(system=[MANUAL, MANUAL, "Late"], tools=[long_tool("first")])
    endpoint.reply(*[f"Part {number}" for number in range(30)])

    session.send("Hi")
    session.send("Again")

    assert json.dumps(endpoint.bodies[1]).count("cache_control") == 4
    assert reads(cache)[1] == cache.usages[0]["cache_creation_input_tokens"]


@pytest.mark.parametrize("streaming", [True, False])
def test_map_writes_its_prefix_once_and_no_item(cache, endpoint, make_agent, streaming):
    endpoint.responder = lambda _: Script(["Ok"], header_delay=0.02)
    agent = make_agent(system=MANUAL, streaming=streaming)

    list(agent.map([f"Item {number}. " * 200 for number in range(8)]))

    assert len(cache.usages) == 8 and cache.bill == pytest.approx(cache.least_bill)


@pytest.mark.parametrize("is_shared", [True, False])
def test_map_caches_an_attachment_only_if_items_share_it(cache, make_agent, tmp_path, is_shared):
    files = [tmp_path / f"{0 if is_shared else number}.txt" for number in range(4)]
    for file in files:
        file.write_text(file.name + MANUAL)

    items = [{"prompt": f"Ask {n}", "attachments": [file]} for n, file in enumerate(files)]
    list(make_agent().map(items))

    assert sum(bool(usage["cache_creation_input_tokens"]) for usage in cache.usages) == 1
    assert sum(map(bool, reads(cache))) == (3 if is_shared else 0)


@pytest.mark.parametrize("system", [MANUAL, "Too short to cache."], ids=["long", "short"])
def test_map_waits_for_a_reply_to_begin_and_only_where_that_pays(endpoint, make_agent, system):
    """The first request ends only once another has arrived."""
    is_long = system == MANUAL
    endpoint.reply("Slow", **({"fault": "stall", "at": 1} if is_long else {"header_delay": 60}))
    endpoint.reply("Quick")

    with closing(make_agent(system=system).map(["A", "B"])) as results:
        assert next(results)[1].text == "Quick"


def test_bad_first_item_hands_its_head_start_on(cache, endpoint, make_agent):
    endpoint.fail(400, "invalid_request_error", "Bad")
    endpoint.responder = lambda _: Script(["Ok"], header_delay=0.02)

    list(make_agent(system=MANUAL).map(list("ABCDE")))

    assert list(map(bool, reads(cache))) == [False, True, True, True]


def notices(session, **options):
    with session.stream("More", **options) as events:
        return [each.text for each in events if each.type == "notice" and each.kind == "cache"]


def test_miss_names_what_changed_even_in_another_process(cache, make_agent):
    def reopened():
        return make_agent(system=MANUAL).session("s")

    assert [notices(reopened()) for _ in range(3)] == [[]] * 3
    [words] = notices(reopened(), anthropic_reasoning_effort="low")

    assert "since the effort" in words
    assert reopened().messages[-1]["metadata"]["cache_miss"] == words


def test_miss_after_a_pause_names_the_lifetime(cache, make_session, monkeypatch):
    session, later = make_session(system=MANUAL), time.time() + 400
    session.send("Hi")
    cache.advance(400)
    monkeypatch.setattr(time, "time", lambda: later)

    [words] = notices(session)

    assert "lasts only 5m" in words


def test_summary_reads_the_conversation_and_writes_nothing(cache, make_session):
    session = make_session(system=MANUAL, tools=[get_weather])
    for number in range(3):
        session.send(f"Question {number}. " * 300)

    session.compact()

    *_, last_turn, summary = cache.usages
    cached = last_turn["cache_read_input_tokens"] + last_turn["cache_creation_input_tokens"]
    assert summary["cache_read_input_tokens"] == cached
    assert summary["cache_creation_input_tokens"] == 0
