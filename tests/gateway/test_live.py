"""The gateway over real Ollama and real llama-server, with a tap that records what they receive."""

import httpx2
import pytest
from gateway.rig import (
    IMAGE,
    KEY,
    PATIENCE,
    WEATHER,
    Script,
    assistant,
    blocks,
    tool_result,
    tool_use,
    user,
)
from support import get_weather

from turnkeep import Agent

THOUGHT = "Two cities, two calls."


@pytest.fixture
def direct(live, start):
    return start(upstream=f"{live['base_url']}/v1")


@pytest.fixture
def tapped(live, gateway, upstream):
    def forward(body):
        real = httpx2.post(live["base_url"] + upstream.heads[-1][0], json=body, timeout=PATIENCE)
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
    model = direct.sdk.models.retrieve("scripted")

    assert model in list(direct.sdk.models.list())
    assert model.max_input_tokens == 8192


def test_thinking_can_be_switched_off(live, start):
    tolerant = start(upstream=f"{live['base_url']}/v1", tolerate=True)

    on, off = (tolerant.message(False, thinking={"type": t}) for t in ("adaptive", "disabled"))

    assert [block.type for block in on.content] == ["thinking", "text"]
    assert [block.type for block in off.content] == ["text"]


def test_image_that_the_model_cannot_take_does_not_end_the_session(live, start):
    tolerant = start(upstream=f"{live['base_url']}/v1", tolerate=True)

    assert tolerant.post(messages=[user(IMAGE, "Hello")]).status_code == 200


@pytest.mark.parametrize("live", ["ollama"], indirect=True)
def test_reply_that_ollama_aborts_is_an_error(direct):
    assert direct.events(messages=[user("REPEAT")])[-1]["type"] == "error"
    assert direct.post(messages=[user("REPEAT")]).status_code == 500


@pytest.mark.parametrize("later", [[], [assistant("Yes."), user("Tokyo")]], ids=["last", "old"])
def test_overflow_is_prompt_too_long_and_never_a_cut_prompt(direct, streaming, later):
    message = direct.refusal(messages=[user("x" * 9000), *later], stream=streaming)

    assert message.startswith("prompt is too long")


def test_prompt_that_nearly_fills_the_window_is_answered(direct):
    history = [user("x" * 8000), assistant(tool_use()), user(tool_result())]

    assert direct.message(False, messages=history, max_tokens=128_000).stop_reason == "end_turn"
