"""The provider specification, on real Ollama and real llama-server."""

import pytest
from support import get_weather

from turnkeep import Agent


@pytest.fixture
def agent(live, streaming):
    with Agent(**live, streaming=streaming) as made:
        yield made


def test_an_openai_style_list_is_discovered_and_no_capability_is_invented(live):
    [model] = Agent(base_url=live["base_url"]).models()

    assert model["id"].removesuffix(":latest") == "scripted"
    assert (model["capabilities"], model["tags"]) == (None, [])


def test_tools_reasoning_usage_duration_and_speed(agent):
    session = agent.derive(tools=[get_weather]).session()

    reply = session.send("Paris")

    _, call, result, answer = reply.messages
    assert call["metadata"]["tool_calls"][0]["input"] == {"city": "Paris"}
    assert (result["content"], reply.text) == ("18 °C in Paris", "It is 18 degrees and sunny.")
    assert reply.reasoning == "I need the weather tool.\n\nThe tool has answered."
    rounds = [message["metadata"]["usage"] for message in (call, answer)]
    assert all(each["output_tokens"] > 0 and each["seconds"] > 0 for each in rounds)
    assert reply.usage.output_tokens == sum(each["output_tokens"] for each in rounds)
    assert reply.usage.tokens_per_second == pytest.approx(
        reply.usage.output_tokens / sum(each["seconds"] for each in rounds)
    )
    assert reply.usage.prompt_tokens > 400  # A token a byte, and not message_start's guess.
    assert "tok/s" in answer["metadata"]["usage_line"]
    assert session.usage == reply.usage


def test_each_effort_reaches_the_prompt(agent):
    def prompt_tokens(effort):
        return agent.session().send("Oslo", anthropic_reasoning_effort=effort).usage.prompt_tokens

    # The template writes the level out, and the model takes a token for each letter.
    low = prompt_tokens("low")
    assert (prompt_tokens("high") - low, prompt_tokens("medium") - low) == (1, 3)


def test_thinking_can_be_switched_off(agent):
    reply = agent.session().send("Oslo", anthropic_reasoning_mode="disabled")

    assert (reply.text, reply.reasoning) == ("Oslo is the capital of Norway.", "")
