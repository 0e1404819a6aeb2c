"""Real Ollama and real llama-server, running the scripted model of .ci/servers."""

import json

import pytest
from support import WEATHER_TOOLS, get_weather, run_turnkeep

from turnkeep import Agent, ProviderError, ProviderRequestCancelled


def ask(*arguments):
    result = run_turnkeep("ask", "--json", "--tools", WEATHER_TOOLS, *arguments)
    assert result.returncode == 0, result.stdout + result.stderr
    return json.loads(result.stdout)


def outline(answer):
    return [
        (
            m["role"],
            m["content"],
            m["metadata"].get("reasoning"),
            [c["input"] for c in m["metadata"].get("tool_calls", ())],
        )
        for m in answer["messages"]
    ]


def test_thinking_parallel_calls_and_a_next_turn_in_a_new_process(live):
    flags = "--base-url", live["base_url"], "--profile", live["profile"], "--model", "scripted"

    streamed = ask(*flags, "--session", "trip", "Weather in London?")
    ordinary = ask(*flags, "--no-stream", "Weather in London?")
    following = ask("--session", "trip", "Tell me about Oslo.")

    assert outline(streamed) == outline(ordinary)
    assert outline(streamed)[1:] == [
        (
            "assistant",
            outline(streamed)[1][1],
            "Two cities, two calls.",
            [{"city": "London"}, {"city": "Madrid"}],
        ),
        ("tool", "11 °C, light rain", None, []),
        ("tool", "24 °C, sunny", None, []),
        ("assistant", "It is 18 degrees and sunny.", "The tool has answered.", []),
    ]
    assert following["text"] == "Oslo is the capital of Norway."


def test_call_cut_by_max_tokens_never_runs_and_the_session_goes_on(live, streaming):
    def get_weather(city: str = "") -> str:
        pytest.fail("A call that was cut off ran.")

    session = Agent(
        **live, tools=[get_weather], streaming=streaming, on_tool_error=pytest.fail
    ).session()

    assert session.send("STUCK", max_tokens=16).stop_reason == "max_tokens"
    assert session.send("Oslo").text == "Oslo is the capital of Norway."


def test_empty_reply_leaves_the_session_usable(live, streaming):
    session = Agent(**live, streaming=streaming).session()

    assert session.send("SILENT").text == ""
    assert session.send("Tokyo").text == '東京 is "big" 🗼\nSecond line.'


# Not on Ollama 0.24: its runner can hang for good when a client leaves a stream this fast.
@pytest.mark.parametrize("live", ["llama-server"], indirect=True)
def test_cancel_leaves_the_session_usable(live):
    session = Agent(**live).session()

    with session.stream("FOREVER") as stream, pytest.raises(ProviderRequestCancelled):
        for _ in stream:
            stream.cancel()

    assert session.send("Oslo").text == "Oslo is the capital of Norway."


def test_prompt_longer_than_the_window_is_an_error_and_runs_no_tool(live, streaming):
    session = Agent(**live, tools=[get_weather], streaming=streaming).session()

    with pytest.raises(ProviderError) as caught:
        session.send("x" * 9000 + " Paris")

    assert (caught.value.category, session.messages) == ("too_long", [])
    assert session.send("Oslo").text == "Oslo is the capital of Norway."


@pytest.mark.parametrize("live", ["ollama"], indirect=True)
def test_ollama_dropping_old_messages_is_noticed(live):
    session = Agent(**live, auto_compact=False).session()
    session.send("x" * 5000 + " Oslo")

    with pytest.raises(ProviderError, match="too long"):
        session.send("y" * 5000 + " Oslo")


@pytest.mark.parametrize("live", ["ollama"], indirect=True)
def test_reply_that_ollama_aborts_is_an_error(live, streaming):
    with pytest.raises(ProviderError, match=r"unfinished|no stop reason"):
        Agent(**live, streaming=streaming).session().send("REPEAT")


@pytest.mark.parametrize("live", ["llama-server"], indirect=True)
def test_llama_server_quirks_of_stop_sequence_and_model_name(live):
    session = Agent(**live | {"model": "misspelt"}, max_retries=0).session()

    events = list(session.stream("FOREVER", request_options={"stop_sequences": ["three"]}))

    assert "answers with scripted" in next(e.text for e in events if e.type == "notice")
    assert events[-1].reply.stop_reason == "stop_sequence"
    assert session.send("Oslo").stop_reason == "end_turn"  # With no retry, so on a new connection.


def test_server_on_any_port_is_recognized_by_its_list_of_models(live):
    reply = Agent(base_url=live["base_url"], model="scripted").session().send("Hello")

    assert reply.messages[-1]["metadata"]["origin"]["profile"] == live["profile"]
