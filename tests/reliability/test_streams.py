"""Promise 4: whatever is done to a stream, it ends in the whole reply or in a TurnkeepError."""

import json

import pytest
from hypothesis import given, settings
from reliability.damage import AGENT_OPTIONS, SSE, streams, through_a_session, through_the_reducer
from support import needs_recordings, recorded_exchanges

from turnkeep import ProtocolError, Tool
from turnkeep.testing import Raw, Script, stream_events, tool_use


def shortest_recording_with_a_call():
    responses = (exchange["response"] for _, exchange in recorded_exchanges())
    bodies = [each["body"] for each in responses if SSE in (each["content_type"] or "")]
    wanted = ('"stop_reason":"tool_use"', "input_json_delta", "text_delta", "message_stop")
    return min((body for body in bodies if all(each in body for each in wanted)), key=len).encode()


def cut_at_every_byte(endpoint, make_agent, whole, content_type, name):
    """The cuts at which the turn succeeded. At the others, nothing may be stored or run."""
    runs, successes = [], []

    async def tool(**arguments):
        runs.append(arguments)

    endpoint.checks = False
    agent = make_agent(tools=[Tool(tool, name=name)], max_retries=0, max_rounds=1)
    for cut in range(len(whole) + 1):
        session = agent.session()
        endpoint.play(Raw(whole[:cut], content_type=content_type)).requests.clear()
        try:
            session.send("Go")
            successes.append(cut)
        except ProtocolError:
            assert session.native_messages == []
        assert len(runs) == len(successes)
    return successes


@needs_recordings
def test_recorded_stream_cut_at_every_byte_is_never_a_success(endpoint, make_agent):
    whole = shortest_recording_with_a_call()
    name = whole.partition(b'"name":"')[2].partition(b'"')[0].decode()

    successes = cut_at_every_byte(endpoint, make_agent, whole, SSE, name)

    assert successes[-1] == len(whole)
    assert all(whole[:cut].rstrip() == whole.rstrip() for cut in successes)


def test_ordinary_reply_cut_at_every_byte_is_never_a_success(endpoint, make_agent):
    message = Script(["18 °C 🌦", tool_use("save", {"to": "Zürich"})]).message("m")
    whole = json.dumps(message, ensure_ascii=False).encode()

    assert cut_at_every_byte(endpoint, make_agent, whole, "application/json", "save") == [
        len(whole)
    ]


def test_call_with_one_empty_delta_has_an_empty_input_however_it_arrives(
    endpoint, make_session, streaming
):
    session = make_session(tools=[Tool(lambda: "Noon", name="now")], streaming=streaming)
    endpoint.reply(tool_use("now")).reply("It is noon")

    session.send("Time?")

    _, call, result = endpoint.bodies[-1]["messages"]
    assert call["content"] == session.native_messages[1]["content"]
    assert (call["content"][0]["input"], result["content"][0]["content"]) == ({}, "Noon")


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n", b"\r"], ids=repr)
def test_kind_of_line_end_changes_nothing(endpoint, session, line_end):
    script = Script(["One\u2028two\x85three"])
    events = stream_events(script.message("m"), script.cut)
    frames = (f"data: {json.dumps(event, ensure_ascii=False)}\n\n".encode() for event in events)
    body = b"".join(frames).replace(b"\n", line_end)
    endpoint.play(Raw(body, content_type=SSE))

    assert session.send("Hi").text == "One\u2028two\x85three"


@settings(max_examples=1000)
@given(streams)
def test_reducer_lets_out_nothing_but_protocol_errors(events):
    through_the_reducer(events)


def test_damaged_stream_raises_only_our_errors_and_jams_nothing(endpoint, make_agent):
    agent = make_agent(**AGENT_OPTIONS)

    @settings(max_examples=300)
    @given(streams)
    def check(events):
        through_a_session(endpoint, agent, events)

    check()
