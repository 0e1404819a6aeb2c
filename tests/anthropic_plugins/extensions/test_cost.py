"""Cost: each kind of token at its own rate, and None for what is not known."""

import json
import subprocess
import sys

import genai_prices
import pytest
from support import get_weather, needs_recordings, recorded_exchanges

from turnkeep import Agent, ConfigError
from turnkeep.testing import Raw, Script, stream_events, tool_use

M = 1_000_000
OWN = {"input": 1, "output": 10, "cache_read": 0.1, "cache_write": 2, "cache_write_1h": 4}


def tokens(given=0, written=0, **more):
    return {"input_tokens": given, "output_tokens": written, **more}


def split(minutes, hour):
    return {"ephemeral_5m_input_tokens": minutes, "ephemeral_1h_input_tokens": hour}


@pytest.fixture
def make_session(make_agent):
    """Round sums need a million tokens, which would look like a full window."""
    return lambda **options: make_agent(auto_compact=False, **options).session("test")


@pytest.fixture
def cost_of(endpoint, make_agent):
    def cost(usage, *blocks, fields=None, stop_reason=None, **settings):
        endpoint.reply(*blocks, usage=usage, fields=fields or {}, stop_reason=stop_reason)
        return make_agent(**settings).session().send("Go.").usage.cost

    return cost


def test_each_cache_ttl_is_priced_at_its_own_rate_and_counted_once(cost_of, streaming):
    usage = tokens(
        100,
        40,
        cache_read_input_tokens=900,
        cache_creation_input_tokens=1000,
        cache_creation=split(600, 400),
    )

    by_hand = 100 * 2 + 40 * 10 + 900 * 0.1 + 600 * 2.5 + 400 * 4
    assert cost_of(usage, "Hi.", streaming=streaming) == pytest.approx(by_hand / M)


def test_cache_writes_after_the_split_was_given_are_not_lost(endpoint, make_session):
    start = tokens(0, 1, cache_creation_input_tokens=100, cache_creation=split(0, 100))
    *events, end, stop = stream_events(Script(["Hi."], usage=start).message("m"))
    end["usage"] = {"output_tokens": 0, "cache_creation_input_tokens": 500}
    endpoint.play(Raw.events([*events, end, stop]))

    reply = make_session(prices={"*": OWN}).send("Go.")

    assert reply.usage.cost == pytest.approx((100 * 4 + 400 * 2) / M)


@pytest.mark.parametrize(("ttl", "dollars"), [("5m", 2), ("1h", 4)])
def test_cache_writes_with_no_split_take_the_ttl_that_was_asked_for(cost_of, ttl, dollars):
    usage = tokens(cache_creation_input_tokens=M)

    assert cost_of(usage, "Hi.", prices={"*": OWN}, prompt_cache_ttl=ttl) == dollars


@pytest.mark.parametrize(
    ("more", "dollars"),
    [
        ({}, 24),
        ({"speed": "fast"}, 48),
        ({"service_tier": "batch"}, 12),
        ({"inference_geo": "us"}, 26.4),
        ({"server_tool_use": {"web_search_requests": 3, "web_fetch_requests": 9}}, 24.03),
        ({"service_tier": "batch", "server_tool_use": {"web_search_requests": 3}}, 12.03),
    ],
)
def test_speed_tier_region_and_searches_change_the_price(cost_of, more, dollars):
    assert cost_of(tokens(M, M, **more), "Hi.", model="claude-opus-5-5") == pytest.approx(dollars)


def test_the_speed_that_ran_is_priced_and_not_the_one_asked_for(cost_of):
    usage = tokens(M, speed="standard")

    assert cost_of(usage, "Hi.", model="claude-opus-5-5", speed="fast") == 4


@pytest.mark.parametrize(("prompt", "rate"), [(100_000, 0.1), (100_001, 0.5)])
def test_a_long_prompt_moves_all_tokens_to_the_dearer_tier(cost_of, prompt, rate):
    cost = cost_of(tokens(prompt), "Hi.", model="claude-haiku-5-5")

    assert cost == pytest.approx(prompt * rate / M)


@pytest.mark.parametrize(
    ("category", "written", "is_billed"),
    [("cyber", 0, False), (None, 0, False), ("bio", 0, True), ("cyber", 1, True)],
)
def test_a_refusal_before_any_output_is_free_in_most_categories(
    cost_of, category, written, is_billed
):
    details = {"stop_details": {"type": "refusal", "category": category}}

    cost = cost_of(tokens(M, written), stop_reason="refusal", fields=details)

    assert cost == pytest.approx(2 + written * 10 / M if is_billed else 0)


@pytest.mark.parametrize(("category", "declined"), [("cyber", 0), ("bio", 4)])
def test_each_model_of_a_fallback_is_priced_by_itself(cost_of, streaming, category, declined):
    first, second = "claude-opus-5-5", "claude-opus-4-8"
    switch = {
        "type": "fallback",
        "from": {"model": first},
        "to": {"model": second},
        "trigger": {"type": "refusal", "category": category},
    }
    runs = [
        tokens(M, type="message", model=first),
        tokens(M, M, type="fallback_message", model=second),
    ]

    cost = cost_of(tokens(M, M, iterations=runs), switch, "Hi.", model=first, streaming=streaming)

    assert cost == pytest.approx(declined + 5 + 25)


def test_a_cloud_is_priced_by_the_id_that_was_asked_for(cost_of):
    settings = {"profiles": {"cloud": {"extends": "anthropic", "priced_as": "aws"}}}
    settings |= {"profile": "cloud", "fields": {"model": "claude-sonnet-5-6"}}

    assert cost_of(tokens(M), "Hi.", model="us.anthropic.claude-sonnet-5-6", **settings) == 2.2
    assert cost_of(tokens(M), "Hi.", model="global.anthropic.claude-sonnet-5-6", **settings) == 2


@pytest.mark.parametrize(
    ("usage", "settings"),
    [
        (tokens(10, 5), {"model": "claude-unheard-of-9"}),
        (tokens(10, 5), {"profile": "generic"}),  # A claude- id proves nothing elsewhere.
        (None, {}),
        ({"output_tokens": 5}, {}),
        (tokens("ten", -5), {}),
        (tokens(10, 5, iterations=[tokens(1, 1, model="unheard-of"), tokens(10, 5)]), {}),
    ],
)
def test_an_unknown_cost_is_none_and_never_zero(cost_of, usage, settings):
    assert cost_of(usage, "Hi.", **settings) is None


def test_malformed_extras_in_usage_do_not_lose_the_reply(cost_of):
    usage = tokens(M, iterations=[1, None], server_tool_use="many", speed=[], cache_creation=7)

    assert cost_of(usage, "Hi.", fields={"model": {"odd": 1}, "stop_details": 3}) == 2


def test_own_prices_beat_the_list_and_the_closest_pattern_counts(cost_of):
    prices = {name: {"input": n, "output": 0} for n, name in enumerate(["*", "cla*", "q[1]"])}

    assert cost_of(tokens(M), "Hi.", prices=prices) == 1
    assert cost_of(tokens(M), "Hi.", prices=prices, profile="generic", model="other") == 0
    assert cost_of(tokens(M), "Hi.", prices=prices, profile="generic", model="q[1]") == 2
    assert cost_of(tokens(M, speed="fast"), "Hi.", prices=prices) == 2


@pytest.mark.parametrize(
    ("price", "words"),
    [
        ({"input": 1}, "output"),
        ({"input": -1, "output": 1}, "input"),
        ({"input": "$1", "output": 1}, "input"),
        ({"input": float("nan"), "output": 1}, "input"),
        ({"input": 1, "output": 1, "cached": 1}, "cached"),
    ],
)
def test_a_bad_price_is_named(make_agent, price, words):
    with pytest.raises(ConfigError, match=f"prices: in the entry for mine.*{words}"):
        make_agent(prices={"mine": price})


def test_cost_adds_up_by_turn_and_session_across_a_restart(endpoint, make_session):
    endpoint.reply(tool_use("get_weather", {"city": "Rome"}), usage=tokens(M))
    endpoint.reply("Warm.", usage=tokens(0, M)).reply("Bye.", usage=tokens(M))

    first = make_session(tools=[get_weather]).send("Weather?")
    restarted = make_session(tools=[get_weather])
    second = restarted.send("Thanks.")

    each = [m["metadata"]["usage"]["cost"] for m in first.messages if m["role"] == "assistant"]
    assert (each, first.usage.cost, second.usage.cost, restarted.usage.cost) == ([2, 10], 12, 2, 14)


def test_max_cost_ends_a_turn_cleanly_and_a_resume_goes_on(endpoint, make_session):
    call = lambda _: Script([tool_use("get_weather", {"city": "Rome"})], usage=tokens(M // 2))  # noqa: E731
    endpoint.responder = call
    session = make_session(tools=[get_weather], max_cost=2.5)

    events = list(session.stream("Weather, for ever?"))

    reply = events[-1].reply
    assert (reply.stop_reason, reply.usage.cost, len(endpoint.requests)) == ("tool_use", 3, 3)
    assert any(e.type == "notice" and "max_cost" in e.text for e in events)
    endpoint.reply("Warm.")
    assert session.resume().text == "Warm."


def test_max_cost_also_stops_a_server_tool_that_keeps_pausing(endpoint, make_session):
    def pause(_):
        call = tool_use("web_search", id=f"srvtoolu_{len(endpoint.requests)}")
        return Script(
            [call | {"type": "server_tool_use"}], stop_reason="pause_turn", usage=tokens(M)
        )

    endpoint.responder = pause
    session = make_session(web_search=True, max_cost=3)

    assert session.send("Search.").usage.cost == 4
    endpoint.reply("Fine.")
    assert session.send("Never mind.").text == "Fine."


def test_max_cost_is_refused_where_it_could_not_be_kept(endpoint, make_session):
    session = make_session(profile="generic", max_cost=1)

    with pytest.raises(ConfigError, match=r"max_cost cannot be kept.*prices="):
        session.send("Go.")

    assert endpoint.requests == []
    endpoint.reply("Free.")
    assert session.send("Go.", prices={"*": {"input": 0, "output": 0}}).usage.cost == 0


@pytest.mark.parametrize(
    ("profile", "thread"), [("generic", None), ("anthropic", "turnkeep-import")]
)
def test_the_price_list_loads_only_when_needed_and_off_the_loop(endpoint, profile, thread):
    endpoint.reply("Hi.")
    program = f"""
import sys, threading
from turnkeep import Agent
seen = []
def note(event, arguments):
    if event == "exec" and "genai_prices" in getattr(arguments[0], "co_filename", ""):
        seen.append(threading.current_thread().name)
sys.addaudithook(note)
agent = Agent(**{endpoint.config | {"profile": profile}!r})
assert not seen
agent.session().send("Go.")
print(*set(seen) or [None])
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)

    assert done.stdout.strip() == str(thread), done.stderr


def test_a_real_local_server_costs_nothing_known_until_it_is_given_prices(live):
    with Agent(**live) as agent:
        unpriced = agent.session().send("Hi.").usage
        priced = agent.session().send("Hi.", prices={"*": {"input": 1, "output": 10}}).usage

    assert unpriced.cost is None
    assert priced.cost == pytest.approx((priced.prompt_tokens + 10 * priced.output_tokens) / M)


@needs_recordings
class TestRecordings:
    @pytest.fixture
    def replay(self, endpoint, make_agent):
        endpoint.checks = False
        agent = make_agent(max_rounds=1)

        def play(exchange, model):
            response = exchange["response"]
            endpoint.play(Raw(response["body"], 200, response["content_type"]))
            return agent.session().send("Go.", model=model).usage.cost

        return play

    def test_real_replies_cost_what_genai_prices_says(self, replay):
        checked = 0
        for name, exchange in recorded_exchanges():
            response, sent = exchange["response"], exchange["request"]["body"]
            if response["status"] != 200 or "json" not in response["content_type"] or not sent:
                continue
            body = json.loads(response["body"])
            if "iterations" in body["usage"] or not body["model"].startswith("claude"):
                continue
            priced = genai_prices.extract_usage(body, provider_id="anthropic").calc_price()
            assert replay(exchange, sent["model"]) == pytest.approx(float(priced.total_price)), name
            checked += 1
        assert checked > 350

    @pytest.mark.parametrize(
        ("name", "model", "by_hand"),
        [
            (
                "test_anthropic_advisor_tool#0",
                "claude-sonnet-5",
                (1128 + 1262) * 2 + (110 + 11) * 10 + 2518 * 5 + 22 * 25,
            ),
            (
                "test_anthropic_compaction_usage_with_cache#0",
                "claude-sonnet-4-6",
                (100 + 229) * 3 + (131 + 5) * 15 + 55096 * 3.75,
            ),
            ("anthropic-fallback#0", "claude-fable-5", 412 * 5 + 264 * 25),
            ("anthropic-fallback.chunks#0", "claude-fable-5", 412 * 5 + 264 * 25),
            ("fallback_response#0", "claude-opus-4-7", 25 * 3 + 8 * 15),
        ],
    )
    def test_iterations_are_priced_one_by_one(self, replay, name, model, by_hand):
        [exchange] = [each for known, each in recorded_exchanges() if known.endswith(f"/{name}")]

        assert replay(exchange, model) == pytest.approx(by_hand / M)
