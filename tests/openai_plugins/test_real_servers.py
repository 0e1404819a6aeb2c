"""Real Ollama and real llama-server, on their `/v1/responses`."""

import pytest
from support import get_weather

from turnkeep import Agent, ProviderError


@pytest.fixture
def settings(live):
    return {"provider": "openai", "base_url": f"{live['base_url']}/v1", "model": live["model"]}


def test_reasoning_parallel_calls_and_a_next_turn_in_a_new_agent(settings, store, streaming):
    options = {"store": store, "tools": [get_weather], "streaming": streaming, **settings}

    *events, done = Agent(**options).session("trip").stream("Weather in London?")
    following = Agent(**options).session("trip").send("Tell me about Tokyo.")

    _, first, *results, last = done.reply.messages
    assert first["metadata"]["reasoning"].strip() == "Two cities, two calls."
    assert [each["content"] for each in results] == ["18 °C in London", "18 °C in Madrid"]
    assert last["content"] == "It is 18 degrees and sunny."
    assert "".join(e.text for e in events if e.type == "text").strip() == last["content"]
    assert following.text == '東京 is "big" 🗼\nSecond line.' and following.usage.output_tokens


def test_session_moves_between_the_two_protocols_of_one_server(live, settings, store):
    for number, each in enumerate([live, settings, live | {"provider": "anthropic"}, settings]):
        session = Agent(store=store, tools=[get_weather]).session("trip")
        assert session.send("Weather in Paris?", **each).text == "It is 18 degrees and sunny."
        assert len(session.messages) == 4 * (number + 1)


@pytest.mark.parametrize("prompt", ["STUCK", "PONDER"])
def test_reply_cut_by_max_tokens_runs_nothing_and_blocks_nothing(settings, streaming, prompt):
    def get_weather(city: str = "") -> str:
        pytest.fail("A call that was cut off ran.")

    agent = Agent(**settings, tools=[get_weather], streaming=streaming, on_tool_error=pytest.fail)
    session = agent.session()

    assert session.send(prompt, max_tokens=16).stop_reason == "max_tokens"
    assert session.send("Oslo").text == "Oslo is the capital of Norway."


def test_the_one_listed_model_is_chosen(settings):
    agent = Agent(**settings | {"model": None})

    assert [model["id"].partition(":")[0] for model in agent.models()] == ["scripted"]
    assert agent.session().send("Oslo").text == "Oslo is the capital of Norway."


def test_prompt_that_overflows_the_window_gets_no_answer(settings):
    session = Agent(**settings).session()

    with pytest.raises(ProviderError, match="too long"):
        session.send("Oslo " * 6000)

    assert session.send("Oslo").text == "Oslo is the capital of Norway."
