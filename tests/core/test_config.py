import pytest

from anthropic_plugins import AnthropicProvider
from turnkeep import Agent, ConfigError


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"max_token": 5}, "Did you mean 'max_tokens'"),
        ({"max_tokens": "many"}, "max_tokens: Expected `int`"),
        ({"max_tokens": True}, "max_tokens: Expected `int`"),
        ({"timeout": 0}, "timeout"),
        ({"profile": "olama"}, "Did you mean 'ollama'"),
        ({"profile": "ollama"}, "usually http://localhost:11434"),
        ({"provider": "gemini"}, "No provider 'gemini'"),
        ({"unsigned_thinking": "keep"}, "not one of"),
        ({"base_url": "localhost:11434"}, "http://localhost:11434"),
        ({"disabled_extensions": ["anthropic_tool"]}, "anthropic_tools"),
        ({"system": 5}, "system is a string"),
        ({"preset": 5}, "preset: Expected `str`"),
        ({"plugins": ["anthropic"]}, "A plugin is a Provider"),
        ({"plugins": AnthropicProvider}, "plugins takes a list"),
        ({"profiles": {"mine": {"extends": ["ollama"]}}}, "profiles: Expected `str"),
    ],
)
def test_wrong_setting_is_named_with_its_fix(config, words):
    with pytest.raises(ConfigError, match=words):
        Agent(**config)


def test_turn_beats_session_beats_agent(endpoint, make_session):
    session = make_session(max_tokens=1)
    endpoint.reply("a").reply("b").reply("c").reply("d")

    session.send("Agent")
    session.configure(max_tokens=2)
    session.send("Turn", max_tokens=3)
    make_session(max_tokens=1).send("Session, in another process")
    session.configure(max_tokens=None)
    session.send("Agent")

    assert [body["max_tokens"] for body in endpoint.bodies] == [1, 3, 2, 1]


@pytest.mark.parametrize("suffix", ["/", "/v1", "/v1/", "/v1/messages"])
def test_base_url_may_end_in_the_route(endpoint, make_session, suffix):
    endpoint.reply("Ok")

    assert make_session(base_url=endpoint.url + suffix).send("Hi").text == "Ok"


def test_generic_endpoint_gets_nothing_optional_even_for_a_claude_id(endpoint, make_session):
    endpoint.reply("Ok")

    make_session(profile=None).send("Hi")

    assert endpoint.bodies[0].keys() == {"model", "max_tokens", "messages", "stream"}


def test_no_key_for_the_official_host_gives_the_three_ways_on():
    with pytest.raises(ConfigError, match=r"(?s)ANTHROPIC_API_KEY.*--base-url.*--local"):
        Agent().session().check_ready()
