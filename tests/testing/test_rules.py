"""The checker that the other tests rely on is itself checked, against what the real API did."""

import pytest
from support import needs_recordings, recorded_exchanges

from turnkeep.testing import Refusal, check_request, signing, text, thinking, tool_use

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


SYSTEM = {"role": "system", "content": "Be brief."}
BROKEN = [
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
]


@pytest.mark.parametrize(("request_body", "words"), BROKEN, ids=[words for _, words in BROKEN])
def test_each_rule_refuses_its_request(request_body, words):
    with pytest.raises(Refusal, match=words):
        check_request(request_body, cautious=True)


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
