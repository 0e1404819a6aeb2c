import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import get_weather, results_in, types_in, within_rounds

from turnkeep import ProtocolError, ProviderError
from turnkeep.testing import Raw, Script, stream_events, text, thinking, tool_use

words = st.text(max_size=20)
data = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | words,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=3),
    max_leaves=6,
)
extras = st.dictionaries(st.sampled_from(["_private", "future", "zeta"]), data, max_size=2)
blocks = st.builds(
    lambda block, extra: block | extra,
    st.one_of(
        st.builds(text, words),
        st.builds(
            lambda t, c: text(t) | {"citations": c}, words, st.lists(extras, min_size=1, max_size=2)
        ),
        st.builds(thinking, words, words),
        st.builds(
            lambda a, i: tool_use("f", a, id=i), st.dictionaries(words, data, max_size=3), words
        ),
        st.builds(lambda d: {"type": "redacted_thinking", "data": d}, words),
        st.just({"type": "block_of_the_future"}),
    ),
    extras,
)


def cut_anywhere(random):
    """Cuts between UTF-16 units, as a JavaScript server does: inside surrogate pairs too."""

    def cut(whole):
        units = whole.encode("utf-16-le")
        marks = sorted(2 * random.randint(0, len(units) // 2) for _ in range(random.randint(0, 6)))
        spans = zip([0, *marks], [*marks, len(units)], strict=True)
        return [units[a:b].decode("utf-16-le", "surrogatepass") for a, b in spans]

    return cut


@settings(max_examples=150)
@given(content=st.lists(blocks, max_size=5), random=st.randoms(use_true_random=False))
def test_streamed_and_ordinary_give_the_same_native_message(endpoint, make_agent, content, random):
    message = Script(content, "end_turn").message("m")
    endpoint.play(Raw.events(list(stream_events(message, cut_anywhere(random)))), Raw(message))
    agent, seen = make_agent(max_rounds=1, store=None), []
    for streaming in (True, False):
        session = agent.session()
        events = list(session.stream("Go.", streaming=streaming))
        reply = session.native_messages[1]
        meta = {
            k: v
            for k, v in reply["_metadata"].items()
            if k in ("response", "raw_usage", "call_ids")
        }
        shown = [
            "".join(e.text for e in events if e.type == kind) for kind in ("text", "reasoning")
        ]
        seen.append((json.dumps(reply["content"]), meta, shown))

    assert seen[0] == seen[1]
    assert seen[0][0] == json.dumps(content)


def events_of(*content, **options):
    return list(stream_events(Script(content, **options).message("m")))


def stream_text(body):
    return Raw(body, content_type="text/event-stream")


@pytest.mark.parametrize("at", ["content_block_stop", "message_delta", "message_stop"])
@pytest.mark.parametrize("fault", ["cut", "drop", "error", "bad_frame"])
def test_unfinished_stream_is_not_saved_and_runs_no_tool(endpoint, make_session, fault, at):
    ran = []

    def pay() -> None:
        ran.append(True)

    session = make_session(tools=[pay])
    endpoint.reply("The total is 4,200", tool_use("pay"), fault=fault, at=at)

    with pytest.raises(ProviderError):
        session.send("Add up the invoices", max_retries=0)

    assert (session.native_messages, ran, len(endpoint.requests)) == ([], [], 1)


def test_overloaded_event_before_output_is_retried(endpoint, session):
    endpoint.reply("Lost", fault="error", at="content_block_delta").reply("Hello")

    events = list(within_rounds(session.stream("Hi")))

    assert [event.type for event in events] == ["notice", "text", "done"]
    assert events[0].details["category"] == "overloaded"


def test_overloaded_event_after_output_fails_without_repeating_text(endpoint, session):
    endpoint.reply("Hello", fault="error", at="content_block_stop").reply("Hello")

    with pytest.raises(ProviderError) as caught:
        list(session.stream("Hi"))

    assert (caught.value.category, caught.value.retryable, len(endpoint.requests)) == (
        "overloaded",
        True,
        1,
    )


def test_thinking_cut_before_its_signature_is_never_sent(endpoint, session):
    endpoint.reply(thinking("Let me think about it"), fault="cut", at="signature_delta")
    with pytest.raises(ProtocolError):
        session.send("One", max_retries=0)
    endpoint.reply(thinking("Cut by the limit", signature=""), stop_reason="max_tokens").reply("Ok")

    session.send("Two")
    session.send("Three")

    assert "thinking" not in types_in(endpoint.bodies[-1])


def test_second_block_at_an_open_index_overwrites_nothing(endpoint, session):
    events = events_of("Answer", thinking("Thought", "s"))
    del events[3]
    endpoint.play(
        Raw.events([event | ({"index": 0} if "index" in event else {}) for event in events])
    )

    with pytest.raises(ProtocolError, match="second block at index 0"):
        session.send("Hi")

    endpoint.reply("Fine")
    assert session.send("Again").text == "Fine"


def test_missing_message_stop_is_accepted_only_where_the_profile_says(endpoint, make_session):
    endpoint.reply("Whole", fault="cut").reply("Whole", fault="cut")
    with pytest.raises(ProtocolError, match="requires_message_stop"):
        make_session().send("Hi")

    lax = make_session(profile="lax", profiles={"lax": {"requires_message_stop": False}})

    assert (lax.send("Hi").text, len(endpoint.requests)) == ("Whole", 2)


def test_unknown_events_and_unnamed_frames_are_tolerated(endpoint, session):
    frames = [f"data: {json.dumps(event)}\r\n\r\n" for event in events_of("Hello")]
    frames[1:1] = [": comment\n\n", "event: ping\ndata: {}\n\n", "event: novel\ndata: ?\n\n"]
    endpoint.play(stream_text("".join(frames) + "event: data\ndata: [DONE]\n\n"))

    assert session.send("Hi").text == "Hello"


@pytest.mark.parametrize(
    "raw",
    [
        Raw("<html>Sign in</html>", content_type="text/html"),
        Raw({"choices": []}),
        Raw({"content": [{"type": "text", "text": "No reason"}]}),
        Raw({"content": [{"type": "text", "text": 5}], "stop_reason": "end_turn"}),
        Raw('{"content": ' + "[" * 100_000),
        stream_text(b"event: message_start\ndata: \xff\xfe\n\n"),
        Raw.events([{"type": "content_block_delta", "index": 3, "delta": {}}]),
        Raw.events([{"type": ["message_start"]}]),
    ],
)
def test_an_answer_that_is_no_message_is_a_short_protocol_error(endpoint, make_session, raw):
    endpoint.play(raw)

    with pytest.raises(ProtocolError) as caught:
        make_session(max_retries=0).send("Hi")

    assert len(str(caught.value)) < 200


def test_incomplete_block_is_discarded_and_its_index_reused(endpoint, session):
    start, *first, stop = events_of("Half")[:4]
    fallback = {"type": "fallback", "from": {"model": "a"}, "to": {"model": "b"}}
    endpoint.play(
        Raw.events([start, *first, stop | {"incomplete": True}, *events_of(fallback, "Whole")[1:]])
    )

    reply = session.send("Hi")

    assert (reply.text, reply.messages[-1]["metadata"]["model"]) == ("Whole", "b")


@pytest.mark.parametrize(
    ("raw", "core"),
    [("max_tokens",) * 2, ("model_context_window_exceeded", "context_window"), ("novel", "other")],
)
def test_call_in_a_reply_that_ended_early_never_runs(endpoint, make_session, streaming, raw, core):
    session = make_session(tools=[get_weather], streaming=streaming)
    endpoint.reply(tool_use("get_weather", {"city": "Lima"}), stop_reason=raw).reply("Ok")

    reply = session.send("Hi")
    session.send("Go on")

    assert (reply.stop_reason, reply.messages[1]["metadata"]["raw_stop_reason"]) == (core, raw)
    assert "cut off" in results_in(endpoint.bodies[-1])[0]["content"]


@pytest.mark.parametrize("reason", ["refusal", "schema_enforcement_failed"])
def test_discarded_output_is_stored_but_neither_run_nor_sent(endpoint, make_session, reason):
    session = make_session(tools=[get_weather])
    endpoint.reply("Well,", tool_use("get_weather", {"city": "Lima"}), stop_reason=reason).reply(
        "Ok"
    )

    session.send("One")
    session.send("Two")

    assert len(session.native_messages[1]["content"]) == 2
    assert types_in(endpoint.bodies[-1]) == ["text", "text"]


SEARCH = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"q": "x"}}


def test_paused_turn_is_sent_back_unchanged_to_continue(endpoint, session):
    found = {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []}
    endpoint.reply("Searching. ", SEARCH, stop_reason="pause_turn").reply(found, "Found.")

    assert session.send("Look it up").text == "Searching. Found."
    assert endpoint.bodies[1]["messages"][-1]["content"] == [text("Searching. "), SEARCH]


def test_endless_pause_is_bounded_and_the_next_prompt_works(endpoint, make_session):
    session = make_session(max_rounds=3)
    for number in range(3):
        endpoint.reply(SEARCH | {"id": f"srvtoolu_{number}"}, stop_reason="pause_turn")
    endpoint.reply("Fine")

    assert session.send("Look it up").stop_reason == "other"
    assert session.send("Never mind").text == "Fine"


def test_silence_longer_than_the_timeout_fails(endpoint, make_session):
    endpoint.reply("Hello", fault="stall", at="message_delta")

    with pytest.raises(ProviderError, match="silent") as caught:
        make_session(timeout=0.5, max_retries=0).send("Hi")

    assert caught.value.category == "timeout"


def test_timeout_limits_silence_and_not_the_whole_reply(endpoint, make_session):
    endpoint.reply("x" * 30, delta_size=1, delta_delay=0.05)

    assert make_session(timeout=1).send("Hi").text == "x" * 30


def test_keep_alive_comments_do_not_add_up_to_one_large_event(endpoint, session):
    whole = Raw.events(events_of("Hello")).body
    endpoint.play(stream_text(b": keep-alive\n\n" * 300_000 + whole))

    assert session.send("Hi").text == "Hello"
