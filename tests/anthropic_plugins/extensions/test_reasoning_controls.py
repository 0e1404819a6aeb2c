import itertools

import pytest
from support import get_weather, within_rounds

from turnkeep import Agent, ConfigError
from turnkeep.testing import Script

MODE, EFFORT = "anthropic_reasoning_mode", "anthropic_reasoning_effort"
BUDGET, DISPLAY = "anthropic_reasoning_budget_tokens", "anthropic_reasoning_display"
MODELS = [
    f"claude-{name}"
    for name in [
        "opus-5-6",
        "sonnet-5-6",
        "fable-5-2",
        "mythos-5-2",
        "mythos-5-1",
        "fable-5-1",
        "opus-5-5",
        "sonnet-5-5",
        "haiku-5-5",
        "fable-5",
        "mythos-5",
        "opus-5",
        "sonnet-5",
        "opus-4-8",
        "opus-4-7",
        "opus-4-6",
        "sonnet-4-6",
        "opus-4-5-20251101",
        "haiku-4-5",
        "sonnet-4-5",
    ]
]
YES, NO = {"supported": True}, {"supported": False}


@pytest.fixture
def sent(endpoint, make_agent):
    endpoint.responder = lambda _: Script(["Ok"])

    def send(**config):
        make_agent(store=None, **config).session().send("Hi")
        return endpoint.requests[-1]

    return send


@pytest.mark.parametrize("model", MODELS)
def test_no_combination_reaches_a_model_that_would_refuse_it(endpoint, make_agent, model):
    endpoint.responder = lambda _: Script(["Ok"])
    agent = make_agent(model=model)
    modes, efforts = (None, "disabled", "manual", "adaptive"), (None, "low", "xhigh", "max")

    for mode, effort in itertools.product(modes, efforts):
        try:
            agent.session().send("Hi", **{MODE: mode, EFFORT: effort})
        except ConfigError as error:
            assert "offered: " in str(error)

    assert len(endpoint.requests) >= 3  # The endpoint fixture checks that it refused none.


@pytest.mark.parametrize(
    ("config", "thinking"),
    [
        ({"model": "claude-sonnet-5-6"}, {"type": "adaptive", "display": "summarized"}),
        (
            {"model": "claude-sonnet-5-6", DISPLAY: "omitted"},
            {"type": "adaptive", "display": "omitted"},
        ),
        ({"model": "claude-sonnet-5-5", MODE: "disabled"}, {"type": "between_tools"}),
        ({"model": "claude-opus-4-8"}, None),
        (
            {"model": "claude-opus-4-8", MODE: "adaptive"},
            {"type": "adaptive", "display": "summarized"},
        ),
        ({"model": "claude-opus-4-6", MODE: "adaptive"}, {"type": "adaptive"}),
        ({"model": "claude-haiku-4-5", BUDGET: 2000}, {"type": "enabled", "budget_tokens": 2000}),
        ({"model": "claude-unheard-of"}, None),
    ],
)
def test_settings_map_to_thinking(sent, config, thinking):
    assert sent(**config).body.get("thinking") == thinking


@pytest.mark.parametrize(
    ("model", "has_beta"), [("claude-opus-4-5", True), ("claude-haiku-4-5", False)]
)
def test_interleaving_beta_is_added_only_where_it_does_something(sent, model, has_beta):
    request = sent(model=model, tools=[get_weather], **{MODE: "manual"})

    assert ("interleaved-thinking" in request.headers.get("anthropic-beta", "")) == has_beta


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"model": "claude-opus-4-6", EFFORT: "xhigh"}, "offered: low, medium, high, max"),
        ({"model": "claude-opus-5", MODE: "disabled", EFFORT: "max"}, "with thinking off"),
        ({"model": "claude-sonnet-5-6", BUDGET: 2000}, "takes no thinking budget"),
        ({"model": "claude-haiku-4-5", BUDGET: 2000, "max_tokens": 2000}, "no room"),
        (
            {
                "model": "claude-haiku-4-5",
                BUDGET: 2000,
                "tools": [get_weather],
                "tool_choice": "any",
            },
            "forced",
        ),
        ({"model": "claude-sonnet-5-6", "tools": [get_weather], "tool_choice": "any"}, "forced"),
        ({"model": "claude-unheard-of", EFFORT: "low"}, "offered: none"),
    ],
)
def test_what_the_model_would_refuse_is_refused_before_any_request(endpoint, sent, config, words):
    with pytest.raises(ConfigError, match=words):
        sent(**config)

    assert endpoint.requests == []


def test_config_beats_discovery_and_discovery_beats_the_table(endpoint, sent):
    effort = {**YES, "low": YES, "ultra": YES, "max": NO}
    endpoint.checks = False
    endpoint.models = [
        {"id": endpoint.model, "max_tokens": 777, "capabilities": {"effort": effort}}
    ]

    body = sent(**{EFFORT: "ultra"}).body
    assert (body["output_config"], body["max_tokens"]) == ({"effort": "ultra"}, 777)
    with pytest.raises(ConfigError, match="offered: low, ultra"):
        sent(**{EFFORT: "max"})
    assert sent(**{EFFORT: "max"}, anthropic_reasoning_capabilities={"efforts": ["max"]}).body[
        "output_config"
    ]


def test_stored_effort_that_the_new_model_lacks_does_not_jam_the_session(endpoint, session):
    endpoint.responder = lambda _: Script(["Ok"])
    session.configure(**{EFFORT: "xhigh"})
    session.configure(model="claude-haiku-4-5")

    events = list(session.stream("Hi"))
    session.configure(model=None)
    session.send("Back")

    assert "does not offer effort 'xhigh'" in next(within_rounds(events)).text
    assert [body.get("output_config") for body in endpoint.bodies] == [None, {"effort": "xhigh"}]


def test_setting_that_an_endpoint_cannot_take_is_not_sent_and_is_reported(endpoint, make_session):
    endpoint.reply("Ok")

    events = list(make_session(profile="generic", **{EFFORT: "low"}).stream("Hi"))

    assert "needs the capability reasoning_controls" in events[0].text
    assert "output_config" not in endpoint.bodies[0]


def test_real_servers_get_effort_and_thinking_off_in_the_form_that_they_obey(live):
    def reply(**config):
        return Agent(**live, **config).session().send("Hello")

    assert reply(**{EFFORT: "high"}).usage.prompt_tokens != reply().usage.prompt_tokens
    assert (reply().reasoning, reply(**{MODE: "disabled"}).reasoning) == ("A plain greeting.", "")
