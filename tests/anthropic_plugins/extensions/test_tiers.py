"""Fast mode, service tiers, refusals and fallbacks."""

import pytest
from support import assert_append_only, get_weather, needs_recordings, recorded_exchanges, types_in

from turnkeep import ConfigError, ProviderError
from turnkeep.testing import Raw, thinking, tool_use

OPUS = "claude-opus-5-5"
FALLBACK_BETA = "server-side-fallback-2026-07-01"
SWITCH = {
    "type": "fallback",
    "from": {"model": OPUS},
    "to": {"model": "claude-opus-4-8"},
    "trigger": {"type": "refusal", "category": "cyber"},
}


def notices(events, kind):
    return [event for event in events if event.type == "notice" and event.kind == kind]


def speeds(endpoint):
    return [body.get("speed") for body in endpoint.bodies]


def betas(request):
    return request.headers.get("anthropic-beta", "")


def test_nothing_is_sent_by_default(endpoint, make_session):
    endpoint.reply("Hi.")

    make_session(model=OPUS).send("Go.")

    assert endpoint.bodies[0].keys().isdisjoint({"speed", "service_tier", "fallbacks"})
    assert betas(endpoint.requests[0]) == ""


@pytest.mark.parametrize(("model", "beta"), [(OPUS, ""), ("claude-opus-5", "fast-mode-2026-02-01")])
def test_fast_mode_has_its_beta_only_where_one_is_needed(endpoint, make_session, model, beta):
    endpoint.reply("Hi.", usage={"input_tokens": 1, "output_tokens": 1, "speed": "fast"})

    reply = make_session(model=model, speed="fast").send("Go.")

    assert (speeds(endpoint), betas(endpoint.requests[0])) == (["fast"], beta)
    assert reply.messages[-1]["metadata"]["speed"] == "fast"


@pytest.mark.parametrize(
    "refuse",
    [
        lambda e: e.fail(429, "rate_limit_error", retry_after="50"),
        lambda e: e.fail(529, "overloaded_error"),
        lambda e: e.reply("Never.", fault="error", at="content_block_start"),
        lambda e: e.fail(400, "invalid_request_error", "Fast mode is not enabled for you"),
    ],
    ids=["429", "529", "error event", "400"],
)
def test_refused_fast_capacity_means_standard_speed_at_once_and_for_one_turn(
    endpoint, make_session, streaming, refuse
):
    refuse(endpoint).reply(tool_use("get_weather", {"city": "Rome"})).reply("Warm.").reply("Bye.")
    session = make_session(model=OPUS, speed="fast", tools=[get_weather], streaming=streaming)

    events = list(session.stream("Weather?"))
    session.send("Thanks.")

    assert speeds(endpoint) == ["fast", None, None, "fast"]
    assert ["standard speed" in each.text for each in notices(events, "recovery")] == [True]
    assert notices(events, "retry") == []
    assert_append_only(endpoint.bodies)


def test_standard_speed_keeps_its_own_retries(endpoint, make_session):
    endpoint.fail(429, "rate_limit_error").fail(429, "rate_limit_error", retry_after="0")
    endpoint.reply("Hi.")

    assert make_session(model=OPUS, speed="fast").send("Go.").text == "Hi."
    assert speeds(endpoint) == ["fast", None, None]


def test_a_busy_fast_tier_does_not_hide_the_real_error(endpoint, make_session):
    endpoint.fail(429, "rate_limit_error").fail(400, "invalid_request_error", "Bad schema")

    with pytest.raises(ProviderError, match="Bad schema"):
        make_session(model=OPUS, speed="fast").send("Go.")


def test_output_that_was_seen_is_not_repeated_at_standard_speed(endpoint, make_session):
    endpoint.reply("Half an answer", fault="error", at="content_block_stop")

    with pytest.raises(ProviderError, match="overloaded"):
        list(make_session(model=OPUS, speed="fast").stream("Go."))

    assert speeds(endpoint) == ["fast"]


@pytest.mark.parametrize(
    ("settings", "left_out"),
    [
        ({"model": "claude-opus-4-8"}, {"speed", "fallbacks"}),
        ({"model": OPUS, "profile": "generic"}, {"speed", "service_tier", "fallbacks"}),
        ({"model": OPUS, "capabilities": {"fast_mode": False}}, {"speed"}),
        ({"model": "claude-new-9", "capabilities": {"fast_mode": True}}, {"fallbacks"}),
    ],
)
def test_a_wish_that_cannot_be_met_is_left_out_and_said(endpoint, make_session, settings, left_out):
    wishes = {"speed": "fast", "service_tier": "standard_only", "fallbacks": "default"}
    endpoint.reply("Hi.")

    events = list(make_session(**wishes, **settings).stream("Go."))

    assert wishes.keys() - endpoint.bodies[0].keys() == left_out
    assert {each.details["key"] for each in notices(events, "setting")} == left_out


@pytest.mark.parametrize(
    ("given", "sent"),
    [
        ("default", "default"),
        ("a", [{"model": "a"}]),
        (["a", {"model": "b", "max_tokens": 9}], [{"model": "a"}, {"model": "b", "max_tokens": 9}]),
    ],
)
def test_fallbacks_go_with_their_beta(endpoint, make_session, given, sent):
    endpoint.reply("Hi.")

    make_session(model=OPUS, fallbacks=given).send("Go.")

    assert (endpoint.bodies[0]["fallbacks"], betas(endpoint.requests[0])) == (sent, FALLBACK_BETA)


@pytest.mark.parametrize("bad", [{"speed": "quick"}, {"fallbacks": [{}]}, {"fallbacks": 3}])
def test_a_bad_value_is_named(make_agent, bad):
    with pytest.raises(ConfigError, match=f"Bad value for {next(iter(bad))}"):
        make_agent(**bad)


def test_a_fallback_block_stays_sendable_once_fallbacks_are_off(endpoint, make_session, streaming):
    void = tool_use("get_weather", {"city": "Rome"})
    endpoint.reply(thinking("Hm."), void, SWITCH, "Here.", stop_reason="end_turn").reply("Bye.")
    options = {"model": OPUS, "tools": [get_weather], "streaming": streaming}

    events = list(make_session(fallbacks="default", **options).stream("Go."))
    make_session(**options).send("Thanks.")

    switch = {"from": OPUS, "to": "claude-opus-4-8", "category": "cyber"}
    shown = events[-1].reply.messages[-1]["metadata"]
    assert (shown["fallbacks"], shown["model"]) == ([switch], "claude-opus-4-8")
    assert [each.details for each in notices(events, "fallback")] == [switch]
    assert "fallbacks" not in endpoint.bodies[1]
    assert betas(endpoint.requests[1]) == FALLBACK_BETA
    assert types_in(endpoint.bodies[1]) == ["text", "fallback", "text", "text"]


@pytest.mark.parametrize("details", [None, "odd", {"category": 3, "explanation": "\x1b[2J\ud83d"}])
def test_odd_refusal_details_are_still_a_refusal(endpoint, make_session, streaming, details):
    endpoint.reply("Par", stop_reason="refusal", fields={"stop_details": details})

    events = list(make_session(streaming=streaming).stream("Go."))

    [told] = notices(events, "refusal")
    assert told.text.isprintable()
    assert events[-1].reply.messages[-1]["metadata"]["refusal"]["category"] is None


@pytest.mark.parametrize(
    ("settings", "keys"),
    [
        ({"model": OPUS}, {"speed", "service_tier", "fallbacks"}),
        ({"model": "claude-haiku-4-5"}, {"service_tier"}),
        ({"model": OPUS, "profile": "generic"}, set()),
        ({"profile": "generic", "speed": "fast"}, {"speed"}),
    ],
)
def test_elements_show_what_the_model_takes_and_what_is_on(make_session, settings, keys):
    elements = {each["key"]: each for each in make_session(**settings).ui_elements()}

    assert elements.keys() & {"speed", "service_tier", "fallbacks"} == keys
    assert all(elements[key]["type"] == "select" and elements[key]["options"] for key in keys)


@needs_recordings
class TestRecordings:
    @pytest.fixture
    def play(self, endpoint):
        def queue(ending):
            [exchange] = [each for name, each in recorded_exchanges() if name.endswith(ending)]
            response = exchange["response"]
            endpoint.play(Raw(response["body"], 200, response["content_type"]))
            return exchange["request"]["body"]

        return queue

    def test_a_service_tier_is_sent_as_the_api_took_it(self, endpoint, make_session, play):
        taken = play("supports_service_tier_param#0")

        reply = make_session(model=taken["model"], service_tier="standard_only").send("Go.")

        assert endpoint.bodies[0]["service_tier"] == taken["service_tier"]
        assert reply.messages[-1]["metadata"]["service_tier"] == "standard"

    @pytest.mark.parametrize("name", ["/anthropic-refusal#0", "/anthropic-refusal.chunks#0"])
    def test_a_refusal_gives_its_details(self, session, play, name):
        play(name)

        events = list(session.stream("Go."))

        reply, [told] = events[-1].reply, notices(events, "refusal")
        assert reply.stop_reason == "refusal"
        assert reply.messages[-1]["metadata"]["refusal"] == told.details
        assert told.text.startswith("Refused (cyber). This request triggered")

    @pytest.mark.parametrize("name", ["/anthropic-fallback#0", "/anthropic-fallback.chunks#0"])
    def test_a_fallback_names_both_models(self, make_session, play, name):
        play(name)

        events = list(make_session(model="claude-fable-5", fallbacks="default").stream("Go."))

        [told] = notices(events, "fallback")
        assert told.text == "claude-fable-5 declined, so claude-opus-4-8 takes over."
        assert events[-1].reply.text.startswith("The printing press")
