"""What a client gets for each thing that an upstream may say."""

import json
import threading

import anthropic
import pytest
from gateway.rig import (
    DONE,
    DROP,
    HOLD,
    UPSTREAM_KEY,
    WEATHER,
    assistant,
    blocks,
    call,
    delta,
    finish,
    more,
    tool_result,
    tool_use,
    user,
)
from support import needs_recordings, recorded_exchanges

PARIS = '{"city": "Paris"}'
RECORDED = dict(recorded_exchanges("endpoints/recordings", "/chat/completions"))


def kinds(events):
    return [event["type"] for event in events]


def assert_fails(gateway, streaming, words, **fields):
    if streaming:
        events = gateway.events(**fields)
        assert not {"message_delta", "message_stop"} & set(kinds(events))
        body = events[-1]
    else:
        response = gateway.post(**fields)
        assert response.status_code == 500
        body = response.json()
    assert (body["type"], body["error"]["type"]) == ("error", "api_error")
    assert words in body["error"]["message"]


def test_call_that_arrives_in_one_chunk_keeps_its_arguments(gateway, upstream, streaming):
    upstream.stream(delta(content="Let me see."), call(PARIS), finish("tool_calls"), DONE)

    message = gateway.message(streaming)

    assert blocks(message) == assistant("Let me see.", tool_use())["content"]
    assert message.stop_reason == "tool_use"


def test_change_of_type_closes_the_block_and_opens_the_next_index(gateway, upstream):
    upstream.stream(
        delta(content=""), delta(reasoning_content="Hm."), delta(content="So."), finish(), DONE
    )

    events = gateway.events()

    thinking = {"type": "thinking", "thinking": "", "signature": ""}
    assert [
        (e["type"], e.get("index"), e.get("content_block") or e.get("delta")) for e in events
    ] == [
        ("message_start", None, None),
        ("content_block_start", 0, thinking),
        ("content_block_delta", 0, {"type": "thinking_delta", "thinking": "Hm."}),
        ("content_block_delta", 0, {"type": "signature_delta", "signature": ""}),
        ("content_block_stop", 0, None),
        ("content_block_start", 1, {"type": "text", "text": ""}),
        ("content_block_delta", 1, {"type": "text_delta", "text": "So."}),
        ("content_block_stop", 1, None),
        ("message_delta", None, {"stop_reason": "end_turn", "stop_sequence": None}),
        ("message_stop", None, None),
    ]


def test_ordinary_response_takes_the_same_translation(gateway, upstream, streaming):
    called = {"id": "call_1", "function": {"name": "get_weather", "arguments": PARIS}}
    said = {
        "reasoning": "Hm.",
        "reasoning_content": "Hm.",
        "content": "So.",
        "tool_calls": [called],
    }
    usage = {"prompt_tokens": 100, "completion_tokens": 7}
    usage["prompt_tokens_details"] = {"cached_tokens": 60}
    upstream.answer({"choices": [{"message": said, "finish_reason": "stop"}], "usage": usage})

    message = gateway.message(streaming)

    thought = {"type": "thinking", "thinking": "Hm.", "signature": ""}
    assert blocks(message) == assistant(thought, "So.", tool_use())["content"]
    assert message.stop_reason == "tool_use"
    assert message.usage.to_dict(exclude_none=True) == {
        "input_tokens": 40,
        "cache_read_input_tokens": 60,
        "output_tokens": 7,
    }


def test_header_says_that_thinking_is_unsigned(gateway, start, upstream, streaming):
    renamed = start(upstream=upstream.url, vendor="acme").post(stream=streaming).headers

    assert gateway.post(stream=streaming).headers["x-turnkeep-thinking-signature"] == "unavailable"
    assert renamed["x-acme-thinking-signature"] == "unavailable"
    assert "x-turnkeep-thinking-signature" not in renamed


def test_text_and_arguments_arrive_while_they_are_generated(gateway, upstream):
    gates = [threading.Event(), threading.Event()]
    upstream.stream(
        delta(content="So."), gates[0], call('{"city": "Pa'), gates[1], more('ris"}'), finish()
    )

    pieces = []
    with gateway.listen() as events:
        for event in events:
            if event["type"] == "content_block_delta":
                pieces.append(event["delta"].get("text") or event["delta"]["partial_json"])
                if gates:
                    gates.pop(0).set()

    assert pieces == ["So.", '{"city": "Pa', 'ris"}']


def test_call_cut_by_length_is_never_tool_use(gateway, upstream, streaming):
    upstream.stream(call('{"city": "Pa'), finish("length"), finish("tool_calls"), DONE)

    message = gateway.message(streaming)

    assert message.stop_reason == "max_tokens"
    assert streaming or message.content == []


@pytest.mark.parametrize(
    "arguments",
    ['{"city": "Pa', "{city: 1}", "[1]", '"text"', "{}{}", '{"a": NaN}', '{"a":' * 5000],
    ids=lambda text: text[:12],
)
def test_invalid_arguments_are_an_error(gateway, upstream, streaming, arguments):
    upstream.stream(call(arguments), finish("tool_calls"), DONE)

    assert_fails(gateway, streaming, "not a JSON object")


def test_malformed_progress_is_never_shown(gateway, upstream):
    upstream.stream(call('{"city": '), more("oops, "), more('"b": 1}'), finish("tool_calls"))

    events = gateway.events()

    assert kinds(events)[-3:] == ["content_block_start", "content_block_delta", "error"]
    assert "oops" not in json.dumps(events)


@pytest.mark.parametrize(
    ("steps", "words"),
    [
        ([DROP], "broke the connection"),
        ([], "without a finish reason"),
        ([DONE], "without a finish reason"),
        ([finish("abort"), DONE], "not a success"),
        ([finish("tool_calls"), DONE], "sent none"),
        ([call("{}", name=None), finish("tool_calls")], "without a name"),
        ([b"data: {broken\n\n", finish(), DONE], "not a chat completion"),
        ([delta(content=5), finish(), DONE], "not a chat completion"),
        ([finish(), {"error": {"message": "Out of memory"}}, DONE], "Out of memory"),
        ([b'event: error\ndata: {"message": "Crashed"}\n\n', finish()], "Crashed"),
    ],
)
def test_failure_is_a_native_error_and_never_a_message_stop(
    gateway, upstream, streaming, steps, words
):
    upstream.stream(delta(content="The total"), delta(content=" is"), *steps)

    assert_fails(gateway, streaming, words)


def test_error_event_keeps_its_kind_for_the_sdk(gateway, upstream):
    upstream.stream(delta(content="So"), {"error": {"code": 503, "message": "Busy"}})

    with pytest.raises(anthropic.APIStatusError) as caught:
        gateway.message(streaming=True)

    assert caught.value.type == "overloaded_error"


def test_text_after_a_whole_call_is_kept_and_comes_first(gateway, upstream, streaming):
    upstream.stream(call(PARIS), delta(content="Asking."), finish("tool_calls"))

    assert blocks(gateway.message(streaming)) == assistant("Asking.", tool_use())["content"]


def test_text_after_a_streamed_call_is_an_error_and_blank_lines_are_not(gateway, upstream):
    for text in ("\n", "Asking."):
        upstream.stream(call("{"), more(PARIS[1:]), delta(content=text), finish("tool_calls"))

    assert blocks(gateway.message(streaming=True)) == [tool_use()]
    assert_fails(gateway, True, "text after a tool call")


@pytest.mark.parametrize(
    "steps",
    [
        [call('{"n"', id="a"), call('{"n"', id="b", index=1), more(":2}", 1), more(":1}")],
        [call('{"n":1}', id="a"), call('{"n":2}', id="b")],
        [call('{"n":1}', id="", index=None), call('{"n":2}', id="", index=None)],
        [call('{"n":1}', id="call_0"), call('{"n":2}', id="call_0", index=1)],
        [call('{"n"', id="a"), call(":1}", id="a"), call({"n": 2}, id="b", index=1)],
    ],
    ids=["interleaved", "one index", "no index or id", "one id", "repeated name, and an object"],
)
def test_parallel_calls_stay_apart(gateway, upstream, streaming, steps):
    upstream.stream(*steps, finish("tool_calls"))

    calls = gateway.message(streaming).content

    assert [(c.name, c.input) for c in calls] == [("get_weather", {"n": n}) for n in (1, 2)]
    assert len({c.id for c in calls} - {""}) == 2


def test_thinking_after_a_streamed_call_is_an_error_as_it_could_not_come_back(gateway, upstream):
    upstream.stream(call("{"), more("}"), delta(reasoning="Hm."), finish("tool_calls"))

    assert_fails(gateway, True, "thinking after a tool call")


def test_text_after_a_streamed_call_follows_it_with_tolerate(tolerant, upstream):
    upstream.stream(call("{"), more(PARIS[1:]), delta(content="Asking."), finish("tool_calls"))

    assert blocks(tolerant.message(streaming=True)) == assistant(tool_use(), "Asking.")["content"]


@pytest.mark.parametrize(
    ("pieces", "value"),
    [
        (['{"city": "a\nb"}'], {"city": "a\nb"}),
        (['{\n"city": "a\\"', '\nb\t"\n}'], {"city": 'a"\nb\t'}),
        ([json.dumps(PARIS)], {"city": "Paris"}),
        (["null"], {}),
        (["{city: 1}"], {"INVALID_JSON": "{city: 1}"}),
    ],
)
def test_arguments_are_repaired_or_handed_on_with_tolerate(
    tolerant, upstream, streaming, pieces, value
):
    upstream.stream(call(pieces[0]), *map(more, pieces[1:]), finish("tool_calls"))

    assert tolerant.message(streaming).content[0].input == value


def test_half_of_a_command_that_was_shown_cannot_be_run(tolerant, upstream):
    upstream.stream(call('{"command": "rm -r build'), finish("tool_calls"))

    handed_on = tolerant.message(streaming=True).content[0].input

    assert handed_on == {"command": None, "INVALID_JSON": '{"command": "rm -r build'}


@pytest.mark.parametrize("usage", [None, {"prompt_tokens": 0, "completion_tokens": 0}])
def test_missing_usage_is_estimated_and_marked(gateway, upstream, usage):
    for _ in range(2):
        upstream.stream(delta(content="word " * 100), finish() | {"usage": usage})
    messages = [user("word " * 1000)]

    response, events = gateway.post(messages=messages), gateway.events(messages=messages)

    counts = response.json()["usage"]
    assert 1000 < counts["input_tokens"] < 2000 and 100 < counts["output_tokens"] < 200
    assert counts["estimated"] and response.headers["x-turnkeep-token-count"] == "estimate"
    assert events[0]["message"]["usage"]["input_tokens"] == counts["input_tokens"]
    assert events[-2]["usage"] == counts


def test_call_without_arguments_has_an_empty_input(gateway, upstream, streaming):
    upstream.stream(call(""), finish("tool_calls"))

    assert gateway.message(streaming).content[0].input == {}


def test_ids_are_legal_unique_in_the_history_and_restored_for_the_upstream(gateway, upstream):
    upstream.stream(call("{}", id="functions.get:0"), call("{}", index=1), finish("tool_calls"))
    history = [user("Hi"), assistant(tool_use()), user(tool_result())]

    calls = blocks(gateway.message(False, messages=history))
    results = user(*(tool_result(id=each["id"]) for each in calls))
    gateway.message(False, messages=[*history, assistant(*calls), results])

    assert calls[0]["id"].replace("-", "_").isidentifier() and calls[1]["id"] != "call_1"
    assert upstream.messages[3]["tool_calls"][0]["id"] == "functions.get:0"
    assert upstream.messages[4]["tool_call_id"] == "functions.get:0"


def test_call_against_tool_choice_none_is_an_error(gateway, upstream, streaming):
    upstream.stream(call(PARIS), finish("tool_calls"))

    assert_fails(gateway, streaming, "is none", tools=[WEATHER], tool_choice={"type": "none"})


@pytest.mark.parametrize("steps", [[finish("content_filter")], [delta(refusal="No."), finish()]])
def test_refusal_is_reported(gateway, upstream, steps):
    upstream.stream(*steps)

    assert gateway.message(False).stop_reason == "refusal"


def test_characters_cut_between_reads_or_chunks_are_joined(gateway, upstream, streaming):
    raw = ': comment\r\n\r\ndata:{"choices":[{"delta":{"content":"東\u2028"}}]}\r\n\r\n'.encode()
    halves = delta(content="\ud83d"), delta(content="\ude00"), delta(content="\ud83d")
    upstream.stream(*(bytes([byte]) for byte in raw), *halves, finish())

    assert gateway.message(streaming).content[0].text == "東\u2028😀\ufffd"


def test_upstream_that_stays_open_after_done_is_not_waited_for(gateway, upstream):
    upstream.stream(delta(content="So."), finish(), DONE, HOLD)

    assert kinds(gateway.events())[-1] == "message_stop"


@pytest.mark.parametrize(
    "error",
    [
        {"error": {"message": "Too much.", "code": "context_length_exceeded"}},
        {"error": {"message": "request exceeds the available context size (8192 tokens)"}},
        {"object": "error", "message": "This model's maximum context length is 4096 tokens."},
    ],
)
def test_context_overflow_says_that_the_prompt_is_too_long(gateway, upstream, streaming, error):
    upstream.answer(error, 400)

    assert gateway.refusal(stream=streaming).startswith("prompt is too long")


@pytest.mark.parametrize(
    ("theirs", "ours", "kind"),
    [
        (422, 400, "invalid_request_error"),
        (402, 402, "billing_error"),
        (404, 404, "not_found_error"),
        (429, 429, "rate_limit_error"),
        (502, 500, "api_error"),
        (503, 529, "overloaded_error"),
        (504, 504, "timeout_error"),
    ],
)
def test_upstream_error_has_anthropics_shape_and_no_key(gateway, upstream, theirs, ours, kind):
    upstream.answer(f"<p>No luck for {UPSTREAM_KEY}".encode(), theirs, **{"retry-after": "7"})

    response = gateway.post(stream=True)

    assert (response.status_code, response.headers["retry-after"]) == (ours, "7")
    assert response.json() == {
        "type": "error",
        "error": {
            "type": kind,
            "message": f"The upstream answered {theirs}: <p>No luck for [redacted]",
        },
        "request_id": response.headers["request-id"],
    }


@pytest.mark.parametrize("status", [401, 403, 307])
def test_operators_mistake_is_not_blamed_on_the_client_or_followed(gateway, upstream, status):
    upstream.answer({"error": f"Bad key {UPSTREAM_KEY[:12]}***"}, status, location=upstream.url)

    response = gateway.post()

    assert (response.status_code, response.headers["x-should-retry"]) == (500, "false")
    assert UPSTREAM_KEY[:12] not in response.text
    assert len(upstream.bodies) == 1


@needs_recordings
@pytest.mark.parametrize("name", RECORDED)
def test_recorded_stream_of_a_real_server(gateway, upstream, name):
    body = RECORDED[name]["response"]["body"]
    chunks = [json.loads(line[6:]) for line in body.splitlines() if line.startswith("data: {")]
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    upstream.stream(body.encode())
    if not choices[-1]["finish_reason"]:
        return assert_fails(gateway, True, "without a finish reason")

    message = gateway.message(streaming=True)

    def said(*names):
        return "".join(c["delta"].get(name) or "" for c in choices for name in names)

    def shown(kind):
        return "".join(block.get(kind, "") for block in blocks(message))

    reasons = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
    usage = message.usage
    assert shown("text") == said("content")
    assert shown("thinking") == said("reasoning", "reasoning_content")
    assert message.stop_reason == reasons[choices[-1]["finish_reason"]]
    assert (
        usage.input_tokens + (usage.cache_read_input_tokens or 0)
        == (chunks[-1]["usage"]["prompt_tokens"])
    )
    if message.stop_reason == "tool_use":
        assert [b["input"]["city"] for b in blocks(message) if "input" in b] == ["London", "Madrid"]
    return None
