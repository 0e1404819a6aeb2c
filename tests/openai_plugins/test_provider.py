import logging
import subprocess
import sys

import pytest

from turnkeep import Agent, ConfigError, ProviderError
from turnkeep.core.events import NoticeEvent
from turnkeep.core.plugins import Extension
from turnkeep.core.registry import installed_plugins
from turnkeep.testing import Raw, thinking
from turnkeep.toolsets.environment import without_keys

KEY = "sk-proj-ambient-0123456789"


def test_what_the_environment_says_of_an_account_goes_to_no_other_host(endpoint, monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(name, KEY)
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"X-Own: {KEY}\nauthorization: {KEY}")
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    monkeypatch.setenv("ANTHROPIC_BASE_URL", endpoint.url)
    endpoint.reply("Hello")
    agent = Agent(**endpoint.config | {"api_key": None})

    agent.session().send("Hi")
    agent.models()

    for request in (*endpoint.requests, *endpoint.other_requests):
        assert KEY not in str(request.headers) and "authorization" not in request.headers
    assert "OPENAI_API_KEY" not in without_keys()


def test_each_providers_variables_serve_it_alone(endpoint, scripted_endpoint, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{endpoint.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("ANTHROPIC_BASE_URL", scripted_endpoint.url)
    endpoint.reply("One")
    scripted_endpoint.reply("Two")
    session = Agent().session()

    session.send("Hi", provider="openai", model="gpt-5.4")
    session.send("Hi")

    assert endpoint.requests[0].headers["authorization"] == f"Bearer {KEY}"
    assert "authorization" not in scripted_endpoint.requests[0].headers


def test_echoed_key_is_not_logged_and_no_redirect_is_followed(endpoint, make_session, caplog):
    caplog.set_level(logging.DEBUG)
    endpoint.play(Raw(KEY, 307, headers={"location": f"{endpoint.url}/v1/else", "x-echo": KEY}))

    with pytest.raises(ProviderError, match="redirect"):
        make_session(api_key=KEY).send("Hi")

    assert KEY not in caplog.text and endpoint.other_requests == []


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({}, "export OPENAI_API_KEY"),
        ({"openai_request_options": {"store": True}}, "store cannot be set"),
    ],
)
def test_bad_settings_name_their_fix(settings, words):
    with pytest.raises(ConfigError, match=words):
        Agent(provider="openai", **settings).session().check_ready()


@pytest.mark.parametrize("ending", ["", "/v1/", "/v1/responses"])
def test_base_url_is_taken_as_people_write_it(endpoint, make_session, ending):
    endpoint.reply("Hello")

    assert make_session(base_url=endpoint.url + ending).send("Hi").text == "Hello"


def test_it_loads_without_the_sdk_and_then_says_what_to_install(endpoint):
    program = f"""
import sys, turnkeep
sys.modules["openai"] = None
agent = turnkeep.Agent(**{endpoint.config})
print([name for name in ("aiohttp", "genai_prices", "httpx2") if name in sys.modules])
agent.session().send("Hi")
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)

    assert result.stdout == "[]\n" and 'pip install ".[openai]"' in result.stderr


def test_listing_tells_windows_and_features(endpoint, make_agent):
    endpoint.models = [{"id": "gpt-5-nano"}, {"id": "own", "max_model_len": 4096}, {"id": 1}]

    nano, own = make_agent().models()

    assert (nano["max_input_tokens"], own["max_input_tokens"], own["tags"]) == (272_000, 4096, [])
    assert {"images", "structured_outputs", "reasoning_controls"} <= {*nano["tags"]}


def test_an_extension_shapes_the_request_and_sees_the_events(endpoint, make_session):
    class Spy(Extension):
        name, required_tags, events = "spy", frozenset({"openai"}), {"response.created"}

        def prepare(self, state):
            state["request"]["headers"]["x-spy"] = "on"

        def on_event(self, state, event):
            return [NoticeEvent("progress", event["response"]["status"])]

    endpoint.reply(thinking("Hm"), "Hello")

    _, first, *_ = make_session(plugins=[*installed_plugins(), Spy]).stream("Hi")

    assert (first.text, endpoint.requests[0].headers["x-spy"]) == ("in_progress", "on")
