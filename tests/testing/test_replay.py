import pytest
from support import get_weather

from turnkeep import Agent, ProviderError
from turnkeep.testing import (
    ScriptedEndpoint,
    ScriptedResponses,
    redacted_thinking,
    thinking,
    tool_use,
)

KINDS = pytest.mark.parametrize("kind", [ScriptedEndpoint, ScriptedResponses])


def record(kind=ScriptedEndpoint):
    with kind(signer="real") as real, Agent(**real.config, tools=[get_weather]) as agent:
        session = agent.session()
        calls = [tool_use("get_weather", given) for given in ({"city": "Lima"}, {"context": 1})]
        real.reply(thinking("Look it up."), "Checking.", *calls).reply("Mild.")
        session.send("Lima?", instructions="It is Monday.")
        real.reply("Half of an answer", fault="cut").reply("Long", stop_reason="max_tokens")
        with pytest.raises(ProviderError):
            session.send("More.", max_retries=0)
        session.resume()
        return session


def played(endpoint, replay, tools):
    with Agent(**endpoint.config, system="Another prompt.", tools=tools) as agent:
        session = agent.session()
        return session, [session.send(prompt) for prompt in replay.prompts]


@KINDS
@pytest.mark.parametrize("source", [ScriptedEndpoint, ScriptedResponses])
def test_a_conversation_plays_back_from_and_to_either_provider(source, kind):
    with kind() as endpoint:
        replay = endpoint.replay(record(source))
        session, replies = played(endpoint, replay, [get_weather])

    assert (endpoint.refusals, replay.differences(session)) == ([], [])
    assert (replies[0].reasoning, replies[1].stop_reason) == ("Look it up.", "max_tokens")


def test_a_tool_that_now_answers_otherwise_is_a_difference(endpoint):
    def get_weather(city: str) -> str:
        return "Snow"

    replay = endpoint.replay(record())
    session, _ = played(endpoint, replay, [get_weather])

    assert {"-tool: 18 °C in Lima", "+tool: Snow"} < {*replay.differences(session)}


def test_results_and_errors_come_from_the_record_on_request(endpoint):
    replay = endpoint.replay(record())
    session, _ = played(endpoint, replay, replay.tools)

    assert replay.differences(session) == []
    assert [m["metadata"]["is_error"] for m in session.messages if m["role"] == "tool"] == [0, 1]


def test_blocks_come_back_as_stored_with_signatures_that_hold(endpoint, make_session):
    odd = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"q": 1}}
    found = {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []}
    endpoint.reply(redacted_thinking(), odd, found, "So.", tool_use("get_weather", '{"city": '))
    endpoint.reply("Done.")
    (recorded := make_session(tools=[get_weather])).send("Go.")

    replay = endpoint.replay(recorded)
    session, _ = played(endpoint, replay, [get_weather])

    before, after = (each.native_messages[1]["content"] for each in (recorded, session))
    assert before[0] != after[0] and before[1:] == after[1:]
    assert replay.differences(session) == []
