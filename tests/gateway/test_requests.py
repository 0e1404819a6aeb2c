"""What reaches the upstream, and what is refused before it does."""

import json

import pytest
from gateway.rig import (
    DONE,
    HEADERS,
    IMAGE,
    WEATHER,
    Script,
    assistant,
    call,
    delta,
    finish,
    request,
    system,
    thinking,
    tool_result,
    tool_use,
    user,
)

IMAGE_PART = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
CACHED = {"cache_control": {"type": "ephemeral"}}
ASKED = [user("Weather?"), assistant(tool_use())]


def after(block):
    return {"messages": [user("Hi"), assistant(block), user("Go on")]}


HINTS = {
    "cache_control": CACHED,
    "system.0.cache_control": {"system": [{"type": "text", "text": "Be brief.", **CACHED}]},
    "tools.0.cache_control": {"tools": [WEATHER | CACHED]},
    "messages.2.content.0.cache_control": {"messages": [*ASKED, user(tool_result(**CACHED))]},
    "thinking": {"thinking": {"type": "disabled"}},
    "output_config.effort": {"output_config": {"effort": "low"}},
    "metadata": {"metadata": {"user_id": "someone"}},
    "temperature": {"temperature": 0},
    "top_p": {"top_p": 1},
    "top_k": {"top_k": 5},
    "stop_sequences": {"stop_sequences": ["END"]},
    "messages.0.content.0": {"messages": [user(IMAGE)]},
    "tool_choice.disable_parallel_tool_use": {
        "tools": [WEATHER],
        "tool_choice": {"type": "auto", "disable_parallel_tool_use": False},
    },
}
REFUSED = [
    (
        "messages.1.content.1",
        "thinking after a tool_use",
        {"messages": [user("Hi"), assistant(tool_use(), thinking()), user(tool_result())]},
    ),
    ("messages.0.content.0", "document", {"messages": [user({"type": "document", "source": {}})]}),
    ("tools.0.type", "server tools", {"tools": [{"type": "web_search_20250305", "name": "s"}]}),
    ("messages.1.content.0", "server tools", after({"type": "server_tool_use"})),
    ("messages.1.content.0", "redacted", after({"type": "redacted_thinking", "data": "x"})),
    (
        "messages.1.content.0.signature",
        "signed",
        after({"type": "thinking", "thinking": "Hm.", "signature": "abc"}),
    ),
    (
        "messages.1.content.0.citations",
        "citations",
        after({"type": "text", "text": "So.", "citations": [{}]}),
    ),
    ("max_token", "Did you mean 'max_tokens'", {"max_token": 5}),
    ("messages.0.name", "unknown field", {"messages": [user("Hi") | {"name": "x"}]}),
    ("tools.0.parameters", "unknown field", {"tools": [WEATHER | {"parameters": {}}]}),
    ("max_tokens", "required", {"max_tokens": None}),
    ("max_tokens", "1 or more", {"max_tokens": 0}),
    ("max_tokens", "an integer", {"max_tokens": True}),
    ("model", "1 to 256", {"model": ""}),
    ("messages", "at least one", {"messages": []}),
    ("messages", "at least one", {"messages": [system("Only this.")]}),
    ("messages.0.content", "empty", {"messages": [user()]}),
    ("messages.0.role", "one of", {"messages": [{"role": "tool", "content": "x"}]}),
    ("messages.1", "prefill", {"messages": [user("Hi"), assistant("Well,")]}),
    (
        "messages.1.content.1",
        "text after a tool_use",
        {"messages": [user("Hi"), assistant(tool_use(), "Done."), user(tool_result())]},
    ),
    (
        "messages.2.content.0",
        "text after a tool_use",
        {"messages": [*ASKED, assistant("Done."), user(tool_result())]},
    ),
    ("messages.2.content.1", "results first", {"messages": [*ASKED, user("Hm", tool_result())]}),
    (
        "messages.3.content.0",
        "results first",
        {"messages": [*ASKED, system("Hm"), user(tool_result())]},
    ),
    ("messages.1.content.0", "no `tool_result`", {"messages": [*ASKED, user("Never mind")]}),
    ("messages.0.content.0.tool_use_id", "unexpected", {"messages": [user(tool_result())]}),
    (
        "messages.2.content.1.tool_use_id",
        "one result for each",
        {"messages": [*ASKED, user(tool_result(), tool_result())]},
    ),
    ("messages.1.content.1.id", "unique", {"messages": [user("Hi"), assistant(*[tool_use()] * 2)]}),
    ("messages.0.content.0", "system content", {"messages": [system([IMAGE]), user("Hi")]}),
    ("tools.1.name", "unique", {"tools": [WEATHER, WEATHER]}),
    ("tool_choice", "Add a tool", {"tool_choice": {"type": "any"}}),
    ("tool_choice.name", "name of a tool", {"tool_choice": {"type": "tool", "name": "other"}}),
]
NEVER = {
    ("tools.0.type", "server tools"),
    ("max_tokens", "required"),
    ("max_tokens", "an integer"),
    ("model", "1 to 256"),
    ("messages", "at least one"),
    ("messages.0.role", "one of"),
    ("tools.1.name", "unique"),
    ("tool_choice", "Add a tool"),
    ("tool_choice.name", "name of a tool"),
}


@pytest.mark.parametrize("path", HINTS)
def test_hint_is_refused_by_name_with_the_way_out(gateway, tolerant, upstream, path):
    message = gateway.refusal(**HINTS[path])

    assert message.startswith(f"{path}: ") and "--tolerate" in message
    assert upstream.bodies == []
    assert tolerant.post(**HINTS[path]).status_code == 200


@pytest.mark.parametrize(
    ("path", "words", "fields"), REFUSED, ids=[f"{r[0]} {r[1]}" for r in REFUSED]
)
def test_breach_of_the_contract_is_refused_and_with_tolerate_refused_or_named(
    gateway, tolerant, upstream, path, words, fields
):
    message = gateway.refusal(**fields)
    assert message.startswith(f"{path}: ") and words in message
    assert upstream.bodies == []

    if (path, words) in NEVER:
        assert tolerant.refusal(**fields) == message
    else:
        response = tolerant.post(**fields)
        assert response.status_code == 200 and response.headers["x-turnkeep-dropped"]


@pytest.mark.parametrize(("version", "status"), [("2023-06-01", 200), ("2099", 400), (None, 400)])
def test_version_header_is_required(gateway, version, status):
    sent = gateway.http.build_request("POST", "/v1/messages?beta=true", json=request())
    del sent.headers["anthropic-version"]
    sent.headers.update({"anthropic-version": version} if version else {})

    assert gateway.http.send(sent).status_code == status


def test_whole_conversation_in_chat_form(gateway, upstream):
    thought = {"type": "thinking", "thinking": "Two cities.", "signature": ""}
    gateway.post(
        system=[{"type": "text", "text": "Be brief."}, {"type": "text", "text": "Use °C."}],
        tools=[WEATHER],
        tool_choice={"type": "auto"},
        messages=[
            {"role": "user", "content": "Weather?"},
            user("In two cities."),
            assistant(thought, "Looking.", tool_use("a"), tool_use("b")),
            user(tool_result("No such city", "b", is_error=True), tool_result(id="a")),
        ],
    )

    function = {"name": "get_weather", "arguments": '{"city":"Paris"}'}
    described = {"name": "get_weather", "description": "Weather in a city."}
    assert upstream.bodies == [
        {
            "model": "scripted",
            "max_tokens": 256,
            "stream": False,
            "tool_choice": "auto",
            "tools": [
                {
                    "type": "function",
                    "function": described | {"parameters": WEATHER["input_schema"]},
                }
            ],
            "messages": [
                {"role": "system", "content": "Be brief.\n\nUse °C."},
                {"role": "user", "content": "Weather?\n\nIn two cities."},
                {
                    "role": "assistant",
                    "content": "Looking.",
                    "reasoning": "Two cities.",
                    "reasoning_content": "Two cities.",
                    "tool_calls": [
                        {"id": i, "type": "function", "function": function} for i in "ab"
                    ],
                },
                {"role": "tool", "tool_call_id": "b", "content": "Error: No such city"},
                {"role": "tool", "tool_call_id": "a", "content": "18 °C"},
            ],
        }
    ]


@pytest.mark.parametrize(
    ("choice", "sent"),
    [
        ({"type": "any"}, "required"),
        ({"type": "none"}, "none"),
        (
            {"type": "tool", "name": "get_weather"},
            {"type": "function", "function": {"name": "get_weather"}},
        ),
    ],
)
def test_tool_choice_is_translated(gateway, upstream, choice, sent):
    gateway.post(tools=[WEATHER], tool_choice=choice)

    assert upstream.bodies[0]["tool_choice"] == sent


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_thinking_comes_back_to_an_upstream_that_demands_it(gateway, upstream, streaming, field):
    def demand_reasoning(body):
        asked = body["messages"][1]
        is_kept = asked.get(field) == "I need a tool." and asked["tool_calls"]
        return upstream.usual if is_kept else Script([b"reasoning is missing"], 400)

    upstream.stream(delta(**{field: "I need a tool."}), call("{}"), finish("tool_calls"), DONE)
    upstream.scripts.append(demand_reasoning)

    first = gateway.message(streaming, tools=[WEATHER])
    history = [user("Hello"), {"role": "assistant", "content": first.content}, user(tool_result())]

    assert gateway.message(streaming, messages=history).content[0].text == "Hello."


def test_blocks_dumped_with_their_null_fields_are_taken_back(gateway, upstream, streaming):
    upstream.stream(delta(reasoning="Hm.", content="So."), call("{}"), finish("tool_calls"))
    dumped = [block.model_dump() for block in gateway.message(streaming).content]

    response = gateway.post(messages=[user("Hi"), assistant(*dumped), user(tool_result())])

    assert response.status_code == 200, response.text


def test_text_after_a_result_reaches_the_upstream_after_it(gateway, upstream):
    gateway.post(messages=[*ASKED, user(tool_result(), "stop and explain")])

    assert upstream.messages[2:] == [
        {"role": "tool", "tool_call_id": "call_1", "content": "18 °C"},
        {"role": "user", "content": "stop and explain"},
    ]


def test_image_in_a_result_is_refused_or_passed_on_and_never_dropped(gateway, tolerant, upstream):
    messages = [*ASKED, user(tool_result([{"type": "text", "text": "A map:"}, IMAGE]), "Well?")]

    assert gateway.refusal(messages=messages).startswith("messages.2.content.0.content.1: images")
    tolerant.post(messages=messages)

    result, following = upstream.messages[2:]
    assert result["content"] == "A map:\n\n[image 1 follows in the next user message]"
    assert following["content"] == [
        {"type": "text", "text": "[image 1, from the result of call call_1]"},
        IMAGE_PART,
        {"type": "text", "text": "Well?"},
    ]


def test_image_url_that_is_not_http_is_never_one_for_the_upstream_to_open(tolerant, upstream):
    image = {"type": "image", "source": {"type": "url", "url": "file:picture.png"}}

    tolerant.post(messages=[user(image)])

    assert upstream.messages[0]["content"].startswith("[An image (file:picture.png) was left out")


def test_system_role_text_is_delivered_and_the_task_stays_intact(gateway, upstream):
    gateway.post(system="Top.", messages=[system("First."), user("Fix it."), system("No writes.")])

    assert upstream.messages == [
        {"role": "system", "content": "Top.\n\nFirst."},
        {"role": "user", "content": "Fix it.\n\n<system>\nNo writes.\n</system>"},
    ]


@pytest.mark.parametrize("is_own_block", [True, False])
def test_billing_line_is_removed_and_nothing_else_varies(gateway, upstream, is_own_block):
    for value in ("1", "2"):
        texts = [f"x-anthropic-billing-header: cch={value};", "Be brief."]
        texts = texts if is_own_block else ["\n".join(texts)]
        response = gateway.post(system=[{"type": "text", "text": text} for text in texts])

    assert upstream.bodies[0] == upstream.bodies[1]
    assert upstream.heads[0][1].items() == upstream.heads[1][1].items()
    assert upstream.messages[0] == {"role": "system", "content": "Be brief."}
    assert response.headers["x-turnkeep-dropped"] == "x-anthropic-billing-header"


def test_tolerate_names_what_it_drops_and_passes_on_the_rest(tolerant, upstream):
    upstream.stream(delta(content="One"), finish(stop_reason="END"))
    schema = {"type": "object"}
    response = tolerant.post(
        **{name: value for hint in HINTS.values() for name, value in hint.items()}
        | {"output_config": {"effort": "low", "format": {"type": "json_schema", "schema": schema}}}
    )

    sent = upstream.bodies[0]
    assert response.headers["x-turnkeep-dropped"] == "cache_control, metadata"
    assert (sent["temperature"], sent["top_p"], sent["top_k"], sent["stop"]) == (0, 1, 5, ["END"])
    assert sent["parallel_tool_calls"] is True
    assert sent["response_format"]["json_schema"]["schema"] == schema
    assert sent["messages"][-1]["content"] == [IMAGE_PART]
    assert "ephemeral" not in json.dumps(sent) and "someone" not in json.dumps(sent)
    assert [response.json()[k] for k in ("stop_reason", "stop_sequence")] == [
        "stop_sequence",
        "END",
    ]


def test_output_format_under_its_older_name_is_passed_on(tolerant, upstream):
    tolerant.post(output_format={"type": "json_schema", "schema": {"type": "object"}})

    assert upstream.bodies[0]["response_format"]["json_schema"]["schema"] == {"type": "object"}


def test_tool_data_named_like_a_hint_is_data(tolerant, upstream):
    asked = tool_use() | {"input": CACHED}
    tolerant.post(messages=[user("Hi"), assistant(asked), user(tool_result())])

    assert json.loads(upstream.messages[1]["tool_calls"][0]["function"]["arguments"]) == CACHED


def test_half_a_surrogate_pair_is_replaced(gateway, upstream):
    gateway.post(messages=[user("ok \ud83d")])

    assert upstream.messages[0]["content"] == "ok \ufffd"


@pytest.mark.parametrize(
    "body",
    [b"", b"[]", b"{", b"\xff\xfe\xfd", b'{"a": NaN}', b"[" * 200 + b"]" * 200, b"[" * 1_000_000],
    ids=["empty", "list", "cut", "binary", "nan", "deep", "very deep"],
)
def test_body_that_is_no_request_is_a_400_in_anthropics_shape(gateway, body):
    response = gateway.http.post("/v1/messages", content=body, headers=HEADERS)

    assert (response.status_code, response.json()["type"]) == (400, "error")
    assert response.json()["request_id"] == response.headers["request-id"]


def test_nesting_in_a_schema_has_a_limit(gateway):
    schema = {"type": "object"}
    for _ in range(130):
        schema = {"type": "object", "not": schema}

    assert "128 levels" in gateway.refusal(tools=[WEATHER | {"input_schema": schema}])


def test_count_tokens_is_marked_as_an_estimate(gateway, upstream):
    def count(text):
        raw = gateway.sdk.messages.with_raw_response
        return raw.count_tokens(model="scripted", messages=[user(text)])

    short, long = count("Hi"), count("word " * 1000)

    assert long.headers["x-turnkeep-token-count"] == "estimate"
    assert 0 < short.parse().input_tokens < 1000 < long.parse().input_tokens < 2000
    assert upstream.bodies == []
