"""What each upstream sends and takes, by its documents, its source or reports of its users."""

import json
import re

import pytest
from gateway.rig import (
    DONE,
    IMAGE,
    WEATHER,
    assistant,
    blocks,
    call,
    delta,
    finish,
    more,
    named,
    thinking,
    tool_result,
    tool_use,
    user,
    whole,
)

PARIS = '{"city": "Paris"}'
COUNTS = {"prompt_tokens": 100, "completion_tokens": 7}
CACHED = COUNTS | {"prompt_tokens_details": {"cached_tokens": 0}}
SIGNED = {"google": {"thought_signature": "c2ln/+=="}}
THOUGHT = {"google": {"thought": True}}
HISTORY = [user("Hi", IMAGE), assistant(thinking(), tool_use()), user(tool_result(), "Go on")]


def whole_call(**fields):
    function = {"name": "get_weather", "arguments": PARIS}
    return delta(tool_calls=[{"id": "call_1", "function": function, **fields}])


def usage(counts=COUNTS, choices=()):
    return {"choices": list(choices), "usage": counts}


def detail(**fields):
    return {"type": "reasoning.text", "index": 0, "format": "anthropic-claude-v1", **fields}


IN_PIECES = [call(None), more(PARIS[:5]), more(PARIS[5:])]
REPLIES = {
    "vLLM": [
        delta(role="assistant", content=""),
        delta(reasoning="Hm."),
        delta(content="So."),
        *IN_PIECES,
        finish("tool_calls", stop_reason=128008),
        usage(),
    ],
    "vLLM with no reasoning parser": [
        delta(content="<think>"),
        delta(content="Hm.</think>\n\nSo."),
        *IN_PIECES,
        finish(),
        usage(),
    ],
    "SGLang": [
        delta(reasoning_content="Hm.", content=None, tool_calls=None),
        delta(content="So."),
        call(""),
        call(PARIS, name=None, id=None),
        finish("tool_calls", matched_stop=151645),
        usage(COUNTS | {"prompt_tokens_details": None}),
    ],
    "llama.cpp": [
        delta(content=None),
        delta(reasoning_content="Hm."),
        delta(content="So."),
        call("{"),
        more(PARIS[1:]),
        finish("tool_calls"),
        usage(CACHED) | {"timings": {"cache_n": 0}},
    ],
    "Ollama": [
        delta(content="", reasoning="Hm."),
        delta(content="So."),
        whole_call(index=0),
        finish("tool_calls"),
        usage(),
    ],
    "LM Studio": [
        delta(reasoning_content="Hm."),
        delta(content="So."),
        call("", id="365174485"),
        more(PARIS),
        finish("tool_calls"),
        usage() | {"stats": {}},
    ],
    "OpenRouter": [
        b": OPENROUTER PROCESSING\n\n",
        delta(reasoning="Hm.", reasoning_details=[detail(text="Hm.")]),
        delta(content="So.", reasoning_details=[]),
        *IN_PIECES,
        finish("tool_calls", native_finish_reason="tool_use"),
        usage(CACHED | {"cost": 0.1}, delta(content="")["choices"]),
    ],
    "DeepSeek": [
        delta(content=None, reasoning_content="Hm."),
        b": keep-alive\n\n",
        delta(content="So.", reasoning_content=None),
        *IN_PIECES,
        finish("tool_calls") | {"usage": COUNTS | {"prompt_cache_hit_tokens": 0}},
    ],
    "Mistral": [
        delta(content=[{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}]),
        delta(content=[{"type": "thinking", "thinking": []}, {"type": "text", "text": "So"}]),
        delta(content="."),
        whole_call(index=0),
        finish("tool_calls") | {"usage": COUNTS},
    ],
    "Gemini": [
        delta(content="<thought>Hm.", extra_content=THOUGHT),
        delta(content="</thought>So."),
        whole_call(id="", extra_content=SIGNED),
        finish("stop")
        | {"usage": {"prompt_tokens": 100, "completion_tokens": 2, "total_tokens": 107}},
    ],
    "Gemini with no tags": [
        delta(content="Hm.", extra_content=THOUGHT),
        delta(content="So."),
        whole_call(),
        finish("stop"),
        usage(),
    ],
}
TOO_LONG = "prompt is too long"
ERRORS = {
    "vLLM": (
        400,
        {
            "error": {
                "message": "This model's maximum context length is 900 tokens. However, "
                "you requested 1256 tokens (1000 in the messages, 256 in the completion)."
            }
        },
        400,
        TOO_LONG,
    ),
    "vLLM in a stream": (
        200,
        {"object": "error", "message": "Engine died", "code": 500},
        500,
        "Engine died",
    ),
    "SGLang": (
        400,
        {
            "object": "error",
            "message": "The input (1000 tokens) is longer than "
            "the model's context length (900 tokens).",
        },
        400,
        TOO_LONG,
    ),
    "llama.cpp": (
        503,
        {"error": {"code": 503, "message": "Loading model", "type": "unavailable_error"}},
        529,
        "Loading model",
    ),
    "Ollama": (
        404,
        {"error": {"message": "model 'x' not found", "type": "api_error"}},
        404,
        "not found",
    ),
    "LM Studio": (
        400,
        {
            "error": "The number of tokens to keep from the initial prompt "
            "is greater than the context length"
        },
        400,
        TOO_LONG,
    ),
    "LM Studio in a stream": (
        200,
        {"error": {"message": "Context size has been exceeded."}},
        400,
        TOO_LONG,
    ),
    "OpenRouter": (
        400,
        {
            "error": {
                "message": "Provider returned error",
                "metadata": {"raw": "Prompt exceeds max length"},
            }
        },
        400,
        TOO_LONG,
    ),
    "OpenRouter in a choice": (
        200,
        finish("error", error={"code": 429, "message": "Slow down"}),
        429,
        "Slow down",
    ),
    "DeepSeek": (200, finish("insufficient_system_resource"), 529, "capacity"),
    "Mistral": (
        422,
        {"object": "error", "message": {"detail": [{"msg": "Field required"}]}},
        400,
        "Field required",
    ),
    "Gemini": (
        400,
        [
            {
                "error": {
                    "code": 400,
                    "message": "The input token count (9) exceeds "
                    "the maximum number of tokens allowed (8).",
                }
            }
        ],
        400,
        TOO_LONG,
    ),
    "Gemini's broken call": (
        200,
        finish("function_call_filter: MALFORMED_FUNCTION_CALL"),
        500,
        "not a success",
    ),
}
# The refusal, and a pattern in the request that brings it on.
REFUSALS = {
    "Ollama, a model that cannot think": (400, '"x" does not support thinking', "reasoning_effort"),
    "llama.cpp, a model that cannot see": (500, "image input is not supported", "image_url"),
    "OpenRouter, likewise": (404, "No endpoints found that support image input", "image_url"),
    "a proxy with a small limit": (413, "Request Entity Too Large", "image_url"),
    "an image refused in other words": (400, "Bad request", "image_url"),
    "Mistral, reasoning": (
        422,
        "extra_forbidden: messages, 1, assistant, reasoning_content",
        '"reasoning(_content)?"',
    ),
    "Mistral, ids": (
        400,
        "Tool call id was call_1 but must be a-z, A-Z, 0-9, with a length of 9.",
        "call_1",
    ),
    "Mistral, roles": (
        400,
        "Unexpected role 'user' after role 'tool'",
        r'u00b0C"}, {"role": "user"',
    ),
    "Gemini, a foreign call": (
        400,
        "Function call is missing a thought_signature",
        "^(?!.*thought_signature)",
    ),
    "Gemini, top_k": (400, 'Unknown name "top_k": Cannot find field.', "top_k"),
    "LM Studio, a named tool": (400, "Invalid tool_choice type: 'object'.", '"tool_choice": {'),
    "DeepSeek, max_tokens": (
        400,
        "Invalid max_tokens value, the valid range of max_tokens is [1, 8]",
        "max_tokens",
    ),
    "OpenAI, max_tokens": (
        400,
        "'max_tokens' is not supported. Use 'max_completion_tokens'.",
        '"max_tokens"',
    ),
}


@pytest.mark.parametrize("server", REPLIES)
def test_reply_in_each_dialect_is_the_same_message(tolerant, upstream, streaming, server):
    upstream.stream(*REPLIES[server], DONE)

    message = tolerant.message(streaming)

    thought, text, called = blocks(message)
    assert [thought, text["text"], called | {"id": "call_1"}] == [thinking(), "So.", tool_use()]
    assert message.stop_reason == "tool_use"
    assert (message.usage.input_tokens, message.usage.output_tokens) == (100, 7)


@pytest.mark.parametrize("server", ERRORS)
def test_error_in_each_dialect_keeps_its_kind(tolerant, upstream, server):
    status, body, ours, words = ERRORS[server]
    upstream.stream(body) if status == 200 else upstream.answer(body, status)

    response = tolerant.post()

    assert response.status_code == ours and words in response.json()["error"]["message"]


@pytest.mark.parametrize("case", REFUSALS)
def test_refusal_that_would_come_again_each_turn_is_mended(tolerant, upstream, streaming, case):
    status, words, cause = REFUSALS[case]

    def judge(body):
        is_refused = re.search(cause, json.dumps(body))
        return whole({"error": {"message": words}}, status) if is_refused else upstream.usual

    upstream.scripts.extend([judge] * 5)
    response = tolerant.post(
        messages=HISTORY,
        tools=[WEATHER],
        tool_choice={"type": "tool", "name": "get_weather"},
        thinking={"type": "adaptive"},
        top_k=5,
        stream=streaming,
    )

    assert response.status_code == 200 and named(response)
    assert len(upstream.bodies) == (4 if "other words" in case else 2)


def test_deepseek_gets_empty_reasoning_for_a_call_that_had_none(tolerant, upstream):
    upstream.answer(
        {"error": "The `reasoning_content` in the thinking mode must be passed back"}, 400
    )

    tolerant.post(messages=[user("Hi"), assistant(tool_use()), user(tool_result())])

    assert upstream.messages[1]["reasoning_content"] == ""


def test_refusal_that_nothing_mends_is_reported_and_strict_mode_changes_nothing(
    gateway, tolerant, upstream
):
    upstream.scripts.extend([whole({"error": "No reasoning_content, no image"}, 400)] * 9)

    gateway.refusal(messages=[user("Hi"), assistant(thinking()), user("Go on")])
    assert len(upstream.bodies) == 1
    assert "no image" in tolerant.refusal(messages=HISTORY)


OFF, HARD = {"thinking": {"type": "disabled"}}, {"output_config": {"effort": "max"}}


@pytest.mark.parametrize(
    ("dialect", "asked", "sent"),
    [
        ("ollama", OFF | HARD, {"reasoning_effort": "none"}),
        ("ollama", HARD, {"reasoning_effort": "high"}),
        (
            "gemini",
            {"thinking": {"type": "enabled", "budget_tokens": 1024}},
            {"reasoning_effort": "low"},
        ),
        (
            "vllm",
            OFF,
            {"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": False}},
        ),
        ("openrouter", HARD, {"reasoning": {"effort": "xhigh"}}),
        ("deepseek", OFF, {"thinking": {"type": "disabled"}}),
        ("deepseek", HARD, {"thinking": {"type": "enabled"}, "reasoning_effort": "max"}),
        ("mistral", {"thinking": {"type": "adaptive"}}, {"reasoning_effort": "high"}),
    ],
)
def test_reasoning_control_takes_the_upstreams_form(
    configure, start, upstream, dialect, asked, sent
):
    configure(f'[gateway.upstreams.a]\nurl = "{upstream.url}"\ndialect = "{dialect}"')

    start(tolerate=True).post(**asked)

    assert dict(list(upstream.bodies[0].items())[4:]) == sent


def test_mistral_is_known_by_its_listing_and_needs_no_refusal(start, upstream):
    upstream.lists(owned_by="mistralai")

    start(upstream=upstream.url, tolerate=True).post(messages=HISTORY)

    _, asked, result, between, _ = upstream.messages
    assert set(asked) == {"role", "content", "tool_calls"} and between["role"] == "assistant"
    assert (
        len(result["tool_call_id"]) == 9 and result["tool_call_id"] == asked["tool_calls"][0]["id"]
    )


def sent_back(client, upstream, streaming):
    reply = blocks(client.message(streaming))
    results = [tool_result(id=block["id"]) for block in reply if "id" in block]
    assert all(re.fullmatch(r"[\w-]+", each["tool_use_id"], re.A) for each in results)
    client.message(streaming, messages=[user("Hi"), assistant(*reply), user(*results)])
    assert upstream.messages[2]["tool_call_id"] == "call_1"
    return upstream.messages[1]


def test_geminis_signature_comes_back_on_its_call(gateway, upstream, streaming):
    upstream.stream(whole_call(extra_content=SIGNED), whole_call(id="call_2"), finish())

    first, second = sent_back(gateway, upstream, streaming)["tool_calls"]

    assert first["extra_content"] == SIGNED and "extra_content" not in second


@pytest.mark.parametrize("is_late", [False, True])
def test_reasoning_details_come_back_whole(tolerant, upstream, streaming, is_late):
    sealed = {"type": "reasoning.encrypted", "data": "opaque", "id": "call_1"}
    thoughts = [
        delta(reasoning=word, reasoning_details=[detail(text=word)]) for word in ("H", "m.")
    ]
    ends = delta(reasoning_details=[detail(signature="sig"), sealed])
    upstream.stream(*thoughts, *([*IN_PIECES, ends] if is_late else [ends, *IN_PIECES]), finish())

    said = sent_back(tolerant, upstream, streaming)

    assert said["reasoning_details"] == [detail(text="Hm.", signature="sig"), sealed]
