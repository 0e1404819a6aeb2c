"""Choosing a profile looks at the URL alone, so nothing here connects to the hosts it names."""

import pytest
from support import ROOT, get_weather, types_in

from anthropic_plugins.endpoints.profiles import built_in, profile_of
from turnkeep import Agent, ConfigError
from turnkeep.testing import text, thinking, tool_use

PLAIN = [name for name, profile in built_in().items() if not profile.serves_claude]


def chosen(base_url, **settings):
    return profile_of(Agent(base_url=base_url, **settings).config).name


@pytest.mark.parametrize(
    ("base_url", "name"),
    [
        ("https://api.anthropic.com", "anthropic"),
        ("https://API.Anthropic.com./v1/", "anthropic"),
        ("https://api.notholy.com", "strict"),
        ("https://api.deepseek.com/anthropic", "deepseek"),
        ("https://api.moonshot.ai/anthropic", "kimi"),
        ("https://api.z.ai/api/anthropic", "zai"),
        ("https://api.minimaxi.com/anthropic", "minimax"),
        ("https://openrouter.ai/api/v1", "openrouter"),
        ("https://bedrock-runtime.us-gov-west-1.amazonaws.com", "bedrock"),
        ("https://bedrock-mantle.eu-west-1.api.aws/anthropic", "bedrock-mantle"),
        ("https://europe-west1-aiplatform.googleapis.com/v1", "vertex"),
        ("https://acme.services.ai.azure.com/anthropic/", "foundry"),
        ("http://gpu-box:11434", "ollama"),
        ("https://api.deepseek.com:11434", "deepseek"),
    ],
)
def test_host_that_is_certain_chooses_its_profile(base_url, name):
    assert chosen(base_url) == name


@pytest.mark.parametrize(
    "base_url",
    [
        "https://api.anthropic.com.example.org",
        "https://example.org/api.anthropic.com",
        "https://apixanthropic.com",
        "https://bedrock-runtime.s3.amazonaws.com",
        "https://bedrock-runtime.x.s3.us-east-1.amazonaws.com",
        "http://localhost:8080",
        "http://localhost:8000",
    ],
)
def test_lookalike_host_or_common_port_is_generic(base_url):
    assert chosen(base_url) == "generic"


def test_named_profile_beats_the_host_and_a_users_host_beats_a_built_in_one():
    mine = {"mine": {"extends": "openrouter", "hosts": ["OpenRouter.ai"]}}

    assert chosen("https://openrouter.ai/api", profile="generic") == "generic"
    assert chosen("https://openrouter.ai/api", profiles=mine) == "mine"
    assert chosen("https://openrouter.ai/api", profiles={"x": {"extends": "openrouter"}}) != "x"


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"profile": "olama"}, "Did you mean 'ollama'"),
        ({"profiles": {"mine": {"extends": "stric"}}}, "Did you mean 'strict'"),
        ({"profiles": {"mine": {"join_blocks": True}}}, "join_blocks"),
        ({"profile": "deepseek", "api_key": "sk-other-service"}, "usually https://api.deepseek"),
    ],
)
def test_wrong_profile_is_refused_with_the_fix(settings, words):
    with pytest.raises(ConfigError, match=words):
        Agent(**settings)


def test_profile_defined_in_the_config_file_is_used(endpoint, home):
    home.mkdir()
    (home / "config.toml").write_text(
        '[profiles.mine]\nauth_header = "x-api-key"\ndefault_max_tokens = 777\n', "utf-8"
    )
    endpoint.reply("Hello")

    Agent(preset="default", **endpoint.config | {"profile": "mine"}).session().send("Hi")

    [request] = endpoint.requests
    assert request.body["max_tokens"] == 777
    assert request.headers["x-api-key"] == endpoint.config["api_key"]
    assert "authorization" not in request.headers


@pytest.mark.parametrize("name", PLAIN)
def test_claudes_name_on_another_host_switches_nothing_on(endpoint, make_session, name):
    endpoint.reply("Hello")

    make_session(profile=name).send("Hi")

    [request] = endpoint.requests
    assert request.body.keys() == {"model", "max_tokens", "messages", "stream"}
    assert b"cache_control" not in request.data
    assert "anthropic-beta" not in request.headers


def test_strict_gets_its_unsigned_thinking_back_and_no_text_after_a_call(endpoint, make_session):
    endpoint.checks = False
    call = tool_use("get_weather", {"city": "Paris"})
    endpoint.reply(thinking("Look it up.", ""), call, text("One moment.")).reply("Mild.")

    make_session(profile="strict", tools=[get_weather]).send("Weather?")

    assert types_in(endpoint.bodies[1]) == ["text", "thinking", "text", "tool_use", "tool_result"]
    assert endpoint.bodies[1]["messages"][1]["content"][0]["signature"] == ""


def test_strict_is_sent_no_thinking_that_claude_signed(endpoint, make_session):
    endpoint.reply(thinking("Hm."), "Hello").reply("Again")
    make_session().send("Hi")

    make_session(profile="strict", model="other").send("More")

    assert "thinking" not in types_in(endpoint.bodies[1])


def test_hosted_profile_offers_only_its_own_efforts(endpoint, make_session):
    endpoint.checks = False
    endpoint.reply("Hello")
    session = make_session(profile="deepseek", model="deepseek-chat")

    with pytest.raises(ConfigError, match="low, high, max"):
        session.send("Hi", anthropic_reasoning_effort="medium")
    session.send("Hi", anthropic_reasoning_effort="max")

    assert endpoint.bodies[0]["output_config"] == {"effort": "max"}


def test_manual_names_every_profile_and_capability():
    page = (ROOT / "docs" / "endpoints.md").read_text("utf-8")
    tags = {tag.partition(".")[0] for each in built_in().values() for tag in each.capabilities}
    names = {*built_in(), *tags}

    assert [name for name in names if f"`{name}`" not in page] == []


@pytest.mark.parametrize(
    ("wrong", "right"),
    [
        ("promt_caching", "prompt_caching"),
        ("Images", "images"),
        ("structured-output", "structured_outputs"),
        ("server_tools.websearch", "server_tools.web_search"),
    ],
)
def test_misspelt_capability_is_refused_with_the_right_name(make_agent, wrong, right):
    for settings in {"capabilities": {wrong: True}}, {"profiles": {"p": {"capabilities": [wrong]}}}:
        with pytest.raises(ConfigError, match=f"nearest is '{right}'"):
            make_agent(**settings)
