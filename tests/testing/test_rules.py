"""The checker that the other tests rely on is itself checked, against what the real API did."""

import base64
import struct

import pytest
from support import needs_recordings, recorded_exchanges

from turnkeep.testing import (
    Refusal,
    check_request,
    redacted_thinking,
    signing,
    text,
    thinking,
    tool_use,
)

CALL = tool_use("f", id="t1")
RESULT = {"type": "tool_result", "tool_use_id": "t1", "content": "ok"}


def user(*blocks):
    return {"role": "user", "content": list(blocks) or "Hi"}


def assistant(*blocks):
    return {"role": "assistant", "content": list(blocks)}


def body(*messages, **fields):
    return {
        "model": "claude-sonnet-5-6",
        "max_tokens": 2000,
        "messages": list(messages or [user()]),
        **fields,
    }


def image(side=1, **changes):
    data = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + struct.pack(">II", side, 1)
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(data).decode()}
    return {"type": "image", "source": source | changes}


def cached(block, ttl):
    return block | {"cache_control": {"type": "ephemeral", "ttl": ttl}}


def manual(budget, model="claude-haiku-4-5", **fields):
    return body(model=model, thinking={"type": "enabled", "budget_tokens": budget}, **fields)


HOUR = {"type": "ephemeral", "ttl": "1h"}
EFFORT = {"role": "system", "content": [], "output_config": {"effort": "low"}}
REMOVAL = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "f"}}
SEARCH = {"type": "server_tool_use", "id": "srvtoolu_1"}
FOUND = {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1"}
SYSTEM = {"role": "system", "content": "Be brief."}
NULLABLE = {"type": ["string", "null"]}


def strict(count=1, **properties):
    schema = {"type": "object", "properties": properties}
    return [{"name": f"t{n}", "input_schema": schema, "strict": True} for n in range(count)]


BROKEN = [
    (body(tools=strict(21)), "Too many strict tools"),
    (body(tools=strict(13, a={}, b={})), "too many optional"),
    (body(tools=strict(17, a=NULLABLE)), "union types"),
    (body(tools=strict(a={"allOf": [{"$ref": "#/$defs/a"}]})), "allOf with"),
    (body(tools=strict(a={"enum": [[1]]})), "enum values"),
    (body(tools=[{"name": "f", "defer_loading": True}]), "At least one tool"),
    (body(tools=[{"type": "mcp_toolset", "mcp_server_name": "a"}]), "not in mcp_servers"),
    (body(billing_policy={}), "billing_policy"),
    (body(user(), SYSTEM, assistant(text("Ok")), user(image(9000))), "messages.2.content.0"),
    (body(user(), assistant(CALL), user()), "without `tool_result`"),
    (body(user(), assistant(CALL), user(text("first"), RESULT)), "without `tool_result`"),
    (body(user(RESULT)), "unexpected `tool_use_id`"),
    (body(user(), assistant(CALL), user(RESULT, RESULT)), "single result"),
    (body(user(), assistant(CALL), user(RESULT), assistant(CALL), user(RESULT)), "must be unique"),
    (body(user(), assistant(tool_use("f", id="a.b:1"))), "should match pattern"),
    (
        body(user(), assistant(CALL), user(RESULT | {"content": "", "is_error": True})),
        "cannot be empty",
    ),
    (body(user(text(" \n"))), "non-whitespace"),
    (body(user(), assistant(), user()), "non-empty content"),
    (body(user(), assistant(text("Sure"))), "prefill"),
    (body(user() | {"_metadata": {}}), "Extra inputs"),
    (body(temperature=1), "Extra inputs"),
    (body(context_management={}), "Extra inputs"),
    (body(user(), SYSTEM, user()), "must be last"),
    (body(user(), SYSTEM, model="claude-haiku-4-5"), "not supported"),
    (
        body(user(), assistant({"type": "server_tool_use", "id": "srvtoolu_1"}), user()),
        "without its result",
    ),
    (body(tools=[{"name": "f"}, {"name": "f"}]), "must be unique"),
    (body(tools=[{"name": "f", "input_schema": {"oneOf": []}}]), "oneOf"),
    (body(tool_choice={"type": "any"}), "tool_choice"),
    (body(thinking={"type": "disabled"}), "thinking.type.disabled"),
    (
        body(model="claude-opus-5", thinking={"type": "disabled"}, output_config={"effort": "max"}),
        "disabled",
    ),
    (
        body(model="claude-haiku-4-5", thinking={"type": "enabled", "budget_tokens": 2000}),
        "greater",
    ),
    (body(user(*[text("x") | {"cache_control": {"type": "ephemeral"}}] * 5)), "maximum of 4"),
    (body(user(cached(text("a"), "5m"), cached(text("b"), "1h"))), "must not come after"),
    (body(user(cached(text("a"), "1h")), cache_control={"type": "ephemeral"}), "another ttl"),
    (body(cache_control=HOUR | {"ttl": "2h"}), "'5m' or '1h'"),
    (body(user(), assistant(cached(thinking("a", "s"), "5m")), user()), "Invalid `signature`"),
    (body(user(), assistant(thinking("a", "")), user()), "Invalid `signature`"),
    (body(user(), assistant(SEARCH | {"id": "toolu_1"})), "srvtoolu_"),
    (body(user(), assistant(CALL | {"input": "{"}), user(RESULT)), "valid dictionary"),
    (body(user(), assistant(CALL), user(RESULT | {"is_error": True, "status": "ok"})), "not both"),
    (
        body(user(), assistant(CALL), user(RESULT | {"is_error": True, "content": [image()]})),
        "must be type `text`",
    ),
    (body(user(), assistant(text("Sure ")), model="claude-haiku-4-5"), "trailing whitespace"),
    (body(user(), assistant({"type": "document"}), user()), "document is not permitted"),
    (body(user(text("a") | {"citations": [{}]})), "citations are not permitted"),
    (body(tools=[{"name": "files.read"}]), "should match pattern"),
    (body(SYSTEM, user()), "must follow a user"),
    (body(user(), SYSTEM | {"content": [REMOVAL]}), "tool_reference_unresolved"),
    (
        body(user(), assistant(SEARCH, FOUND), SYSTEM | {"content": [REMOVAL]}),
        "cannot follow a paused turn",
    ),
    (body(user(), SYSTEM | {"clear_at": "next_user_message"}), "clear_at: Extra"),
    (body(user(), SYSTEM | {"clear_at": "x", "content": [cached(text("a"), "5m")]}), "text only"),
    (body(user(), EFFORT), "output_config: Extra"),
    (
        body(user(), EFFORT, model="claude-opus-5", thinking={"type": "disabled"}),
        "effort cannot change",
    ),
    (body(thinking={"type": "adaptive", "display": "titles"}), "titles: Extra"),
    (body(thinking={"type": "adaptive", "budget_tokens": 1024}), "budget_tokens: Extra"),
    (body(output_config={"efort": "low"}), "efort: Extra"),
    (body(output_config={"task_budget": {}}), "task_budget: Extra"),
    (manual(1000), "1024"),
    (manual(4000, tools=[{"name": "f"}]), "greater than `thinking"),
    (manual(1024, tool_choice={"type": "any"}), "tool_choice"),
    (body(max_tokens=0, stream=True), "greater than 0"),
    (body(max_tokens=0, output_config={"format": {}}), "greater than 0"),
    (body(user(image(8001))), "8000 pixels"),
    (body(user(*[image(2001)] * 21)), "2000 pixels"),
    (body(user(*[image()] * 601)), "too much media"),
    (body(user(image(data="not base64"))), "invalid base64"),
    (body(user(image(data="A" * 11 * 2**20))), "10 MB"),
    (body(user(image(media_type="image/bmp"))), "media_type"),
    ({"model": "claude-sonnet-5-6"}, "Field required"),
]


@pytest.mark.parametrize(("request_body", "words"), BROKEN, ids=[words for _, words in BROKEN])
def test_each_rule_refuses_its_request(request_body, words):
    with pytest.raises(Refusal, match=words):
        check_request(request_body, cautious=True)


@pytest.mark.parametrize(
    ("request_body", "beta"),
    [
        (manual(4000, "claude-opus-4-5", tools=[{"name": "f"}]), "interleaved-thinking-2025-05-14"),
        (body(user(), EFFORT), "mid-conversation-output-config-2026-07-01"),
        (body(context_management={}), "context-management-2025-06-27"),
        (body(user(*[image(2001)] * 20), max_tokens=0), "none"),
    ],
)
def test_a_request_just_inside_a_rule_passes(request_body, beta):
    assert check_request(request_body, betas=[beta], cautious=True) is None


def signed_conversation():
    request = body(system="Be brief.")
    for number in range(3):
        content = [thinking(f"thought {number}"), text("answer")]
        signing.sign(request, content, "secret")
        request["messages"] += [assistant(*content), user()]
    return request


@pytest.mark.parametrize("dropped", [(), (1,), (5,), (1, 3, 5)])
def test_thinking_may_be_left_out_from_either_end(dropped):
    request = signed_conversation()
    for at in dropped:
        del request["messages"][at]["content"][0]

    assert signing.verify(request, "secret", checks_prefix=True) is None


@pytest.mark.parametrize(
    "edit",
    [
        lambda request: request.update(system="Be long."),
        lambda request: request.update(tools=[{"name": "f"}]),
        lambda request: request["messages"][0].update(content="Hello"),
        lambda request: request["messages"][3]["content"].pop(0),
        lambda request: request["messages"][5]["content"][0].update(thinking="edited"),
    ],
)
def test_an_edited_prefix_voids_the_signature(edit):
    request = signed_conversation()
    edit(request)

    with pytest.raises(Refusal, match="Invalid `signature`"):
        signing.verify(request, "secret", checks_prefix=True)


def test_drop_block_forgives_an_edited_prefix_but_not_an_edited_block():
    request = signed_conversation() | {"system": "Be long."}
    request["thinking"] = {"block_binding": {"prefix_mismatch_behavior": "drop_block"}}
    signing.verify(request, "secret", checks_prefix=True)

    request["messages"][1]["content"][0]["thinking"] = "edited"

    with pytest.raises(Refusal, match="Invalid `signature`"):
        signing.verify(request, "secret", checks_prefix=True)


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (list.reverse, "cannot be modified"),
        (lambda content: content.pop(1), "cannot be modified"),
        (lambda content: content[1].update(data=content[1]["data"].replace(":", ":0")), "`data`"),
    ],
)
def test_latest_reply_must_come_back_whole_even_where_the_prefix_is_unchecked(edit, words):
    request, content = body(), [thinking("one"), redacted_thinking(), thinking("two")]
    signing.sign(request, content, "secret")
    request["messages"] += [assistant(*content), user()]
    signing.verify(request, "secret", checks_prefix=False)

    edit(request["messages"][1]["content"])

    with pytest.raises(Refusal, match=words):
        signing.verify(request, "secret", checks_prefix=False)


def test_another_signer_s_thinking_is_refused():
    with pytest.raises(Refusal, match="Invalid `signature`"):
        signing.verify(signed_conversation(), "another", checks_prefix=False)


def verdicts(status):
    for name, exchange in recorded_exchanges():
        request = exchange["request"]
        is_claude = str((request["body"] or {}).get("model")).startswith("claude")
        if is_claude and exchange["response"]["status"] == status:
            try:
                yield name, check_request(request["body"], version="2023-06-01", betas=None)
            except Refusal as refusal:
                yield name, str(refusal)


@needs_recordings
def test_checker_accepts_what_the_api_accepted():
    found = dict(verdicts(200))

    assert len(found) > 400
    assert {name: verdict for name, verdict in found.items() if verdict} == {}


@needs_recordings
def test_checker_refuses_the_recorded_bad_history_and_effort():
    found = " ".join(filter(None, dict(verdicts(400)).values()))

    assert "unexpected `tool_use_id`" in found
    assert "effort level 'xhigh'" in found


@pytest.mark.parametrize(
    ("profile", "request_body", "betas", "words"),
    [
        ("bedrock", body(), ["inline-tools-2026-09-15"], "invalid beta flag"),
        ("bedrock", body(tools=strict()), [], "strict"),
        ("bedrock-mantle", body(tools=strict(), model="claude-haiku-4-5"), [], "strict"),
        ("vertex", body(user(image(data="A" * 6_000_000))), [], "5 MB"),
        ("deepseek", body(user(), assistant(CALL), user(RESULT)), [], "must be passed back"),
    ],
)
def test_other_platform_refuses_what_anthropic_takes(profile, request_body, betas, words):
    check_request(request_body, betas=betas)

    with pytest.raises(Refusal, match=words):
        check_request(request_body, betas=betas, profile=profile)


def test_threshold_compaction_is_refused_beside_a_signed_summary():
    summary = assistant({"type": "compaction", "content": "Gist", "signature": "signed"})
    edits = {"edits": [{"type": "compact_20260112"}]}

    with pytest.raises(Refusal, match="signed compaction"):
        check_request(body(summary, user(), context_management=edits), betas=None)
