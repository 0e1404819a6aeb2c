"""What goes back on the wire: the stored blocks, but for the documented repairs."""

import json

import pytest
from support import assert_append_only, flat, get_weather, results_in, types_in

from turnkeep import ProviderError
from turnkeep.testing import Raw, Script, ScriptedEndpoint, text, thinking, tool_use


def weather(city, **options):
    return tool_use("get_weather", {"city": city}, **options)


@pytest.fixture
def other():
    with ScriptedEndpoint(model="other", checks=False, signer="other") as server:
        yield server


def test_unknown_blocks_keys_and_their_order_survive_a_restart(endpoint, make_session, streaming):
    endpoint.checks = False
    content = [
        {"zeta": 1, "type": "novel", "_alpha": [None, 2**70]},
        {"type": "redacted_thinking", "data": "opaque"},
        tool_use("get_weather", {"_id": 1, "_metadata": {"b": 1, "a": 2}})
        | {"caller": {"type": "direct"}},
    ]
    endpoint.reply(*content).reply("One").reply("Two")

    make_session(tools=[get_weather], streaming=streaming).send("Hi")
    make_session(tools=[get_weather], streaming=streaming).send("Again")

    assert json.dumps(endpoint.bodies[-1]["messages"][1]) == json.dumps(
        {"role": "assistant", "content": content}
    )
    assert_append_only(endpoint.bodies)


def test_blank_text_never_reaches_the_wire(endpoint, make_session):
    session = make_session(tools=[get_weather])
    endpoint.reply(thinking("Hm"), "\n\n", weather("Lima")).reply().reply("Ok")

    session.send("Hi")
    session.send("Hello?")

    assert types_in(endpoint.bodies[-1]) == ["text", "thinking", "tool_use", "tool_result", "text"]
    assert session.native_messages[1]["content"][1] == text("\n\n")


@pytest.mark.parametrize("call_id", ["call_0", ""])
def test_repeated_or_empty_call_ids_are_unique_on_the_wire(endpoint, make_session, call_id):
    session = make_session(tools=[get_weather])
    endpoint.reply(weather("Lima", id=call_id), weather("Oslo", id=call_id))
    endpoint.reply(weather("Rome", id=call_id)).reply("Ok")

    session.send("Hi")

    body = endpoint.bodies[-1]
    cities = {b["id"]: b["input"]["city"] for _, b in flat(body) if b["type"] == "tool_use"}
    assert {r["tool_use_id"]: r["content"][9:] for r in results_in(body)} == cities
    assert list(cities.values()) == ["Lima", "Oslo", "Rome"]
    assert_append_only(endpoint.bodies)


def test_foreign_ids_and_thinking_are_repaired_and_switching_back_loses_nothing(
    endpoint, other, make_session
):
    session = make_session(tools=[get_weather])
    foreign = {**other.config, "profile": "generic"}
    calls = weather("Lima", id="fn.read:3"), weather("Oslo", id="fn:read.3")
    other.reply(thinking("Own token"), thinking("Unsigned", ""), *calls).reply("One").reply("Four")
    endpoint.reply(thinking("Claude's"), "Two").reply("Three")

    session.send("1", **foreign)
    session.send("2")
    session.send("3")
    session.send("4", **foreign)

    assert "thinking" not in types_in(endpoint.bodies[0])
    assert_append_only(endpoint.bodies)
    assert_append_only(other.bodies)
    assert b"fn.read:3" in other.requests[-1].data
    assert b"Claude's" not in other.requests[-1].data


def test_system_fragments_keep_their_order_and_their_source_stays_off_the_wire(
    endpoint, make_session
):
    fragments = ["First.", " ", {"text": "Second.", "source": "AGENTS.md"}]
    endpoint.reply("Ok").reply("Ok")

    (session := make_session(system=fragments)).send("Hi")
    session.send("Hi", profile="llama-server")

    assert [body["system"] for body in endpoint.bodies] == [
        [text("First."), text("Second.")],
        "First.\n\nSecond.",
    ]
    assert session.system[1]["source"] == "AGENTS.md"


def test_text_after_results_is_its_own_message_where_the_server_reorders(endpoint, make_session):
    session = make_session(tools=[get_weather], profile="llama-server", max_rounds=1)
    endpoint.reply(weather("Lima")).reply("Ok")

    session.send("Hi")
    session.send("Stop and explain")

    last_two = endpoint.bodies[-1]["messages"][-2:]
    assert [[b["type"] for b in m["content"]] for m in last_two] == [["tool_result"], ["text"]]


def test_changed_system_and_tools_are_appended_where_the_model_takes_them(endpoint, make_session):
    def now() -> str:
        return "noon"

    endpoint.responder = lambda _: Script([thinking("Hm"), "Ok"])

    make_session(system="Be brief.", tools=[get_weather]).send("1")
    make_session(system="Be thorough.", tools=[now]).send("2")
    make_session(tools=[now]).send("3")

    assert_append_only(endpoint.bodies)
    said = [block for role, block in flat(endpoint.bodies[-1]) if role == "system"]
    assert [block["type"] for block in said] == ["text", "text", "tool_removal", "tool_addition"]
    assert types_in(endpoint.bodies[-1]).count("thinking") == 2


def test_change_followed_by_an_empty_reply_leaves_no_user_after_a_system_message(
    endpoint, make_session
):
    endpoint.reply("Ok").reply().reply("Ok")

    make_session(system="A").send("1")
    make_session(system="B").send("2")
    make_session(system="B").send("3")

    assert_append_only(endpoint.bodies)


def test_rejected_prefix_is_recovered_from_once_and_never_again(endpoint, make_session):
    endpoint.responder = lambda _: Script([thinking("Hm"), "Ok"])
    make_session(system="A", model="claude-next").send("1")

    events = list(make_session(system="B", model="claude-next").stream("2"))
    make_session(system="B", model="claude-next").send("3")
    make_session(system="C", model="claude-next").send("4")

    assert "recovery" in [event.kind for event in events if event.type == "notice"]
    assert len(endpoint.refusals) == 1
    assert [types_in(body).count("thinking") for body in endpoint.bodies] == [0, 1, 0, 1, 0]
    endpoint.refusals.clear()


def test_refused_system_role_falls_back_to_replacing_the_prompt(endpoint, make_session):
    endpoint.reply(thinking("Hm"), "Ok").fail(
        400, "invalid_request_error", 'Unexpected role "system"'
    )
    endpoint.reply("Ok").reply("Ok")

    make_session(system="A").send("1")
    make_session(system="B").send("2")
    make_session(system="B").send("3")

    assert endpoint.bodies[-1]["system"] == "B"
    assert_append_only(endpoint.bodies[-2:])


def test_tool_result_that_the_endpoint_rejects_does_not_jam_the_session(endpoint, make_session):
    session = make_session(tools=[get_weather])
    refusal = Raw.error(400, "invalid_request_error", "Could not process this")
    endpoint.reply(weather("Poison"))
    endpoint.responder = lambda request: refusal if b"in Poison" in request.data else Script(["Ok"])

    with pytest.raises(ProviderError):
        session.send("1")

    assert [session.send(prompt).text for prompt in "23"] == ["Ok", "Ok"]
    assert session.messages[2]["content"] == "18 °C in Poison"
    assert_append_only(endpoint.bodies[-2:])


def test_recovery_that_does_not_help_changes_nothing(endpoint, make_session):
    session = make_session(tools=[get_weather], max_rounds=1)
    endpoint.reply(weather("Lima")).fail(400, "invalid_request_error", "Bad setting")
    endpoint.play(*[Raw.error(400, "invalid_request_error", "Something else")] * 2).reply("Ok")
    session.send("1")

    with pytest.raises(ProviderError, match="Bad setting"):
        session.send("2")
    session.send("3")

    assert results_in(endpoint.bodies[-1])[0]["content"] == "18 °C in Lima"


def test_endpoint_with_no_room_for_the_default_max_tokens_is_asked_for_fewer(
    endpoint, make_session
):
    refusal = Raw.error(400, "invalid_request_error", "max_tokens exceeds the context length")
    endpoint.responder = lambda request: (
        refusal if request.body["max_tokens"] > 3000 else Script(["Ok"])
    )
    session = make_session(profile="generic")

    session.send("One")
    session.send("Two")

    assert [body["max_tokens"] for body in endpoint.bodies] == [8192, 4096, 2048, 2048]


def test_passing_refusal_is_not_blamed_on_an_earlier_result(endpoint, make_session):
    session = make_session(tools=[get_weather], max_rounds=1)
    endpoint.reply(weather("Lima")).fail(400, "invalid_request_error", "Hiccup").reply("Ok")

    session.send("1")
    session.send("2")

    assert results_in(endpoint.bodies[-1])[0]["content"] == "18 °C in Lima"
