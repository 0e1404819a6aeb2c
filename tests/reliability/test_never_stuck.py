"""Promise 3, in cases beyond those of tests/provider: the next prompt is always accepted."""

import json

import pytest
from support import flat, get_weather, results_in

from turnkeep import ProviderError, Tool, TurnkeepError
from turnkeep.testing import Raw, Script, thinking, tool_use


def refusing(is_bad):
    """An endpoint that, like the API, names only the first block that it will not take."""

    def respond(request):
        for i, message in enumerate(request.body["messages"]):
            for j, block in enumerate(message["content"]):
                if is_bad(block):
                    return Raw.error(400, "invalid_request_error", f"messages.{i}.content.{j}: No")
        return Script(["Fine"])

    return respond


@pytest.mark.parametrize("count", [1, 12])
@pytest.mark.parametrize("where", ["reply", "result"])
def test_many_blocks_that_are_refused_one_at_a_time_do_not_jam_the_session(
    endpoint, make_session, where, count
):
    session = make_session(tools=[get_weather])
    for _ in range(count):
        if where == "reply":
            endpoint.reply({"type": "novel", "data": "Poison"}, "Hello")
        else:
            endpoint.reply(tool_use("get_weather", {"city": "Poison"})).reply("Hello")
        session.send("Hi")
    endpoint.responder = refusing(lambda b: b["type"] != "tool_use" and "Poison" in json.dumps(b))

    assert session.send("Go on").text == "Fine"

    asked = len(endpoint.requests)
    make_session(tools=[get_weather]).send("And on")
    assert len(endpoint.requests) == asked + 1
    assert json.dumps(session.native_messages).count("Poison") >= count


def test_own_block_refused_with_no_path_does_not_jam_the_session(endpoint, session):
    endpoint.reply({"type": "novel"}, "Hello")
    session.send("Hi")
    refusal = Raw.error(400, "invalid_request_error", "Unsupported content type")
    endpoint.responder = lambda request: refusal if b"novel" in request.data else Script(["Fine"])

    assert session.send("Go on").text == "Fine"


@pytest.mark.parametrize(
    "settings",
    [
        {"anthropic_reasoning_budget_tokens": 20_000},
        {"anthropic_reasoning_mode": "manual", "context_window": 4000},
        {"tool_choice": "get_weather"},
        {"request_options": {"tool_choice": {"type": "none"}}},
        {"anthropic_context_editing": "both", "max_cost": 5.0, "prompt_cache_ttl": "1h"},
    ],
    ids="+".join,
)
def test_settings_of_the_conversation_do_not_stand_in_the_way_of_its_summary(
    endpoint, make_session, settings
):
    session = make_session(model="claude-sonnet-4-6", tools=[get_weather], **settings)
    endpoint.reply("One").fail(400, "invalid_request_error", "prompt is too long")
    endpoint.responder = lambda _: Script(["Fine"])
    session.send("Hi")

    assert session.send("More").text == "Fine"
    assert b"summary of the conversation" in endpoint.requests[-1].data


def test_content_that_was_left_out_does_not_come_back_in_a_summary_request(endpoint, make_session):
    session = make_session(tools=[Tool(lambda: "Poison", name="read")])
    endpoint.reply(tool_use("read"))
    endpoint.responder = refusing(lambda block: "Poison" in json.dumps(block))
    with pytest.raises(ProviderError):
        session.send("Read it")
    session.send("Never mind")

    assert session.compact() == "Fine"


def test_cancelled_prompt_that_the_endpoint_refuses_does_not_jam_the_session(endpoint, session):
    endpoint.reply("Late", header_delay=600)
    with session.stream("Poison"):
        endpoint.wait_for_request()
    endpoint.responder = refusing(lambda block: block.get("text") == "Poison")

    assert session.send("Hi").text == "Fine"


def test_a_400_that_repeats_is_shown_each_time_and_changes_nothing(endpoint, session):
    endpoint.reply(thinking("Hm"), "Hello")
    session.send("Hi")
    before = session.native_messages
    endpoint.responder = lambda _: Raw.error(400, "invalid_request_error", "Spend limit reached")

    for _ in range(2):
        with pytest.raises(ProviderError, match="Spend limit reached"):
            session.send("More")

    assert session.native_messages == before


def test_result_whose_call_was_never_stored_is_refused_and_never_sent(endpoint, session):
    orphan = {"type": "tool_result", "tool_use_id": "t1", "content": "42"}
    endpoint.reply(tool_use("get_weather", id="t1"), fault="cut").reply("Fine")
    with pytest.raises(ProviderError):
        session.send("Hi")

    with pytest.raises(TurnkeepError, match="t1"):
        session.extend([{"role": "user", "content": [orphan]}])
    with pytest.raises(TurnkeepError, match="resume"):
        session.resume({"t1": "42"})

    assert session.send("Again").text == "Fine"
    assert results_in(endpoint.bodies[-1]) == []


HALF = "ok \ud83d"


@pytest.mark.parametrize("durable", [True, False], ids=["stored", "in memory"])
@pytest.mark.parametrize("option", ["idempotency_key", "request_id"])
def test_half_a_surrogate_pair_in_an_id_jams_nothing(endpoint, make_agent, option, durable):
    session = make_agent().session("s" if durable else None)
    endpoint.responder = lambda _: Script(["Fine"])

    try:
        session.send("Hi", **{option: HALF})
    except TurnkeepError as error:
        assert option in str(error)

    assert session.send("Again").text == "Fine"
    assert session.native_messages[-1]["role"] == "assistant"


def test_half_a_surrogate_pair_anywhere_in_a_turn_is_replaced(endpoint, make_session, streaming):
    def fail() -> None:
        raise ValueError(HALF)

    def make():
        return make_session(system=HALF, tools=[fail, get_weather], streaming=streaming)

    calls = tool_use("fail"), tool_use("get_weather", {"city": HALF}, id=HALF)
    endpoint.reply(HALF, *calls).reply(HALF).reply("Fine")

    assert make().send(HALF).text == "ok \ufffd"
    assert make().send("Again").text == "Fine"


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


def broken_rows():
    yield "one"
    raise OSError("The disk went away")


def raise_unprintable():
    raise Unprintable


def circular():
    rows = []
    rows.append(rows)
    return rows


@pytest.mark.parametrize("tool", [broken_rows, raise_unprintable, circular])
def test_tool_whose_outcome_cannot_be_written_down_gets_an_error_result(
    endpoint, make_session, tool
):
    endpoint.reply(tool_use(tool.__name__)).reply("Fine")

    assert make_session(tools=[tool]).send("Go").text == "Fine"
    assert [result["is_error"] for result in results_in(endpoint.bodies[-1])] == [True]


@pytest.mark.parametrize(
    "blocks",
    [[], [""], ["\n\n"], [" ", "\t"], [thinking("Only this")], [thinking(""), "\u3000"]],
    ids=repr,
)
@pytest.mark.parametrize("stop_reason", ["end_turn", "max_tokens", "tool_use", "new_reason"])
def test_reply_that_says_nothing_leaves_a_history_that_can_be_sent(
    endpoint, session, blocks, stop_reason
):
    endpoint.reply(*blocks, stop_reason=stop_reason).reply("Fine")
    session.send("Hi")

    assert session.send("Again").text == "Fine"
    assert all(block.get("text", "x").strip() for _, block in flat(endpoint.bodies[-1]))


@pytest.mark.parametrize("edit", ["compact", "remove"])
def test_edit_after_a_failed_turn_leaves_that_turn_to_resume(endpoint, make_session, edit):
    endpoint.responder = lambda _: Script(["Ok"])
    session = make_session(max_retries=0)
    for _ in range(4):
        session.send("Earlier " * 40, attachments=[b"notes"])
    endpoint.fail(500)
    with pytest.raises(ProviderError):
        session.send("The question")

    if edit == "compact":
        assert session.compact()
    else:
        session.assets.remove(session.assets.list()[0]["id"])

    assert make_session().resume().messages[0]["content"] == "The question"
