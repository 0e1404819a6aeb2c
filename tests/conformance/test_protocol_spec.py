"""The sentences of the protocol specification that no other test proves."""

import json

import pytest
from support import get_weather, types_in, within_rounds

from turnkeep import ConfigError, ProviderError
from turnkeep.testing import Raw, Script, redacted_thinking, stream_events, text, thinking, tool_use


def core(role, content, **metadata):
    return {"role": role, "content": content, "metadata": metadata}


def test_core_messages_become_a_system_field_and_alternating_native_ones(endpoint, session):
    calls = [{"id": name, "name": "f", "input": {}} for name in "ab"]
    structured = [text("One"), text("Two")]
    session.extend(
        [
            core("system", "First."),
            core("system", "Second."),
            core("user", "Hi"),
            core("assistant", "Checking.", tool_calls=calls),
            core("tool", "Plain", tool_call_id="a"),
            core("tool", structured, tool_call_id="b"),
        ]
    )
    endpoint.reply("Ok")

    session.send("And?")

    results = [
        {"type": "tool_result", "tool_use_id": "a", "content": "Plain"},
        {"type": "tool_result", "tool_use_id": "b", "content": structured},
    ]
    assert endpoint.bodies[0]["system"] == [text("First."), text("Second.")]
    assert endpoint.bodies[0]["messages"] == [
        {"role": "user", "content": [text("Hi")]},
        {"role": "assistant", "content": [text("Checking."), *(tool_use("f", id=i) for i in "ab")]},
        {"role": "user", "content": [*results, text("And?")]},
    ]
    # Joined on the wire, and each still has a native message of its own.
    for message in (each for each in session.messages if each["role"] == "tool"):
        [at] = message["metadata"]["native_indices"]
        [result] = session.native_messages[at]["content"]
        assert result["tool_use_id"] == message["metadata"]["tool_call_id"]


def test_a_tool_message_needs_its_call_s_id(session):
    asked = core("assistant", "", tool_calls=[{"id": "a", "name": "f", "input": {}}])

    with pytest.raises(ConfigError, match="tool_call_id"):
        session.extend([core("user", "Hi"), asked, core("tool", "Whose?")])


def test_a_native_message_of_results_and_text_becomes_tool_and_user_messages(session):
    results = [{"type": "tool_result", "tool_use_id": name, "content": name * 2} for name in "ab"]
    session.extend(
        [
            {"role": "user", "content": "Hi"},
            {"role": "assistant", "content": [tool_use("f", id=name) for name in "ab"]},
            {"role": "user", "content": [*results, text("Go on")]},
        ]
    )

    assert [(message["role"], message["content"]) for message in session.messages[2:]] == [
        ("tool", "aa"),
        ("tool", "bb"),
        ("user", "Go on"),
    ]


def test_a_reply_is_one_core_message_and_its_blocks_go_back_in_order(
    endpoint, make_session, streaming
):
    call = tool_use("get_weather", {"city": "Lima"})
    endpoint.reply(thinking("A"), "One, ", redacted_thinking(), thinking("B"), "two.", call)
    endpoint.reply("Mild.")
    session = make_session(tools=[get_weather], streaming=streaming)

    events = list(session.stream("Hi"))

    native, message = session.native_messages[1], session.messages[1]
    shown = message["metadata"]
    assert (message["content"], shown["reasoning"]) == ("One, two.", "A\n\nB")
    assert shown["tool_calls"] == [{key: call[key] for key in ("id", "name", "input")}]
    assert (shown["usage"]["output_tokens"], shown["native_indices"]) == (5, [1])
    assert [each["redacted"] for each in shown["reasoning_details"]] == [False, True, False]
    assert endpoint.bodies[1]["messages"][1] == {"role": "assistant", "content": native["content"]}
    assert "_metadata" in native
    visible = json.dumps([event.to_dict() for event in events])
    assert native["content"][0]["signature"] not in visible
    assert native["content"][2]["data"] not in visible


def test_deltas_go_to_the_block_of_their_index_and_are_shown_piece_by_piece(endpoint, session):
    message = Script([thinking("abcd", "s"), "1234"]).message("m")
    start, *middle, delta, stop = stream_events(message, lambda whole: [whole[:2], whole[2:]])
    order = [0, 5, 1, 6, 2, 7, 3, 4, 8]  # Both blocks are open at once, and take turns.
    endpoint.play(Raw.events([start, *(middle[at] for at in order), delta, stop]))

    *pieces, _ = within_rounds(session.stream("Hi"))

    assert [(event.type, event.text) for event in pieces] == [
        ("reasoning", "ab"),
        ("text", "12"),
        ("reasoning", "cd"),
        ("text", "34"),
    ]
    assert session.native_messages[1]["content"] == message["content"]


def test_raw_usage_is_kept_privately(endpoint, make_session, streaming):
    usage = {"input_tokens": 7, "output_tokens": 40, "of_the_future": 1}
    endpoint.reply("Hi", usage=usage)
    session = make_session(streaming=streaming)

    reply = session.send("Hi")

    assert session.native_messages[1]["_metadata"]["raw_usage"] == usage
    assert "of_the_future" not in json.dumps(reply.to_dict())


@pytest.mark.parametrize(
    ("raw", "meaning"),
    [
        *((name, name) for name in ("end_turn", "max_tokens", "stop_sequence", "refusal")),
        ("tool_use", "tool_use"),
        ("model_context_window_exceeded", "context_window"),
        pytest.param("novel" * 1000, "other", id="unknown"),
    ],
)
def test_each_stop_reason_has_a_stable_meaning(endpoint, make_session, streaming, raw, meaning):
    block = tool_use("get_weather", {"city": "Lima"}) if raw == "tool_use" else "Well"
    endpoint.reply(block, stop_reason=raw)

    reply = make_session(tools=[get_weather], max_rounds=1, streaming=streaming).send("Hi")

    assert reply.stop_reason == meaning
    assert reply.messages[1]["metadata"]["raw_stop_reason"] == raw[:64]


def test_a_provider_error_is_recorded_as_the_stop_reason_error(endpoint, session):
    endpoint.reply("Half", fault="error")

    with pytest.raises(ProviderError):
        session.send("Hi")

    assert session.all_messages()[-1]["metadata"]["stop_reason"] == "error"


def test_switching_streaming_off_changes_one_field_of_the_request(endpoint, make_agent):
    agent, shown = make_agent(tools=[get_weather], anthropic_reasoning_effort="low"), []
    for streaming in (True, False):
        endpoint.reply(thinking("Hm"), tool_use("get_weather", {"city": "Lima"}, id="a")).reply(
            "Ok"
        )
        reply = agent.session().send("Hi", attachments=[b"Some notes."], streaming=streaming)
        shown.append((reply.text, reply.reasoning, reply.usage.output_tokens))

    assert endpoint.bodies[1] == endpoint.bodies[3] | {"stream": True}
    assert shown[0] == shown[1]


def test_the_server_s_retention_changes_nothing_that_the_client_keeps_or_sends(
    endpoint, make_session
):
    edits = [{"type": "clear_thinking_20251015"}]
    session = make_session(
        request_options={"context_management": {"edits": edits}},
        betas=["context-management-2025-06-27"],
    )
    endpoint.responder = lambda _: Script(
        [thinking("Hm"), "Ok"], fields={"context_management": {"applied_edits": edits}}
    )

    for prompt in ("One", "Two", "Three"):
        session.send(prompt)

    assert types_in(endpoint.bodies[-1]).count("thinking") == 2
