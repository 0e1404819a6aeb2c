"""The gateway over real Ollama and real llama-server, with a tap that records what they receive."""

import httpx2
import pytest
from gateway.rig import KEY, PATIENCE, WEATHER, Script, assistant, blocks, tool_result, user
from support import get_weather

from turnkeep import Agent

THOUGHT = "Two cities, two calls."


@pytest.fixture
def direct(live, start):
    return start(upstream=f"{live['base_url']}/v1")


@pytest.fixture
def tapped(live, gateway, upstream):
    def forward(body):
        method, url = "POST" if body else "GET", live["base_url"] + upstream.heads[-1][0]
        real = httpx2.request(method, url, json=body, timeout=PATIENCE)
        kind = {"content-type": real.headers["content-type"]}
        return Script([real.content], real.status_code, kind)

    upstream.scripts.extend([forward] * 10)
    return gateway


def test_sdk_rebuilds_thinking_and_calls_and_the_model_reads_them_back(direct, streaming):
    history = [user("Weather in London?")]

    first = direct.message(streaming, messages=history, tools=[WEATHER])
    thought, *rest = blocks(first)
    calls = [block for block in rest if block["type"] == "tool_use"]
    results = user(*(tool_result(id=each["id"]) for each in calls))
    kept, forgotten = (
        direct.message(streaming, messages=[*history, assistant(*said), results], tools=[WEATHER])
        for said in (blocks(first), rest)
    )

    def prompt_size(message):
        return message.usage.input_tokens + (message.usage.cache_read_input_tokens or 0)

    assert thought == {"type": "thinking", "thinking": THOUGHT, "signature": ""}
    assert [each["input"] for each in calls] == [{"city": "London"}, {"city": "Madrid"}]
    assert (first.stop_reason, kept.stop_reason) == ("tool_use", "end_turn")
    assert kept.content[-1].text == "It is 18 degrees and sunny."
    # The server's own count shows that the thinking went into the model's prompt.
    assert prompt_size(kept) > prompt_size(forgotten)


def test_strict_profile_holds_a_conversation_whose_thinking_comes_back(tapped, upstream, streaming):
    settings = {"base_url": tapped.url, "api_key": KEY, "profile": "strict", "model": "scripted"}
    with Agent(**settings, tools=[get_weather], system="Be brief.", streaming=streaming) as agent:
        session = agent.session()

        assert session.send("Weather in London?").text == "It is 18 degrees and sunny."
        assert session.send("Tokyo").text == '東京 is "big" 🗼\nSecond line.'

    roles = [message["role"] for message in upstream.messages]
    asked, answered = (m for m in upstream.messages if m["role"] == "assistant")
    assert roles == ["system", "user", "assistant", "tool", "tool", "assistant", "user"]
    assert (asked["reasoning"], asked["reasoning_content"]) == (THOUGHT, THOUGHT)
    assert len(asked["tool_calls"]) == 2
    assert answered["reasoning"] == "The tool has answered."


def test_call_cut_by_max_tokens_is_not_tool_use(direct, streaming):
    message = direct.message(streaming, messages=[user("STUCK")], tools=[WEATHER], max_tokens=16)

    assert message.stop_reason == "max_tokens"


def test_models_are_listed(direct):
    assert direct.sdk.models.retrieve("scripted") in list(direct.sdk.models.list())


@pytest.mark.parametrize("live", ["ollama"], indirect=True)
def test_reply_that_ollama_aborts_is_an_error(direct):
    assert direct.events(messages=[user("REPEAT")])[-1]["type"] == "error"
    assert direct.post(messages=[user("REPEAT")]).status_code == 500


@pytest.mark.parametrize("live", ["llama-server"], indirect=True)
def test_overflow_on_llama_server_is_prompt_too_long(direct, streaming):
    message = direct.refusal(messages=[user("x" * 9000)], stream=streaming)

    assert message.startswith("prompt is too long")
