"""A session is never stuck, however a refusal is worded, and no content is blamed wrongly."""

import json

import pytest
from reliability.machine import PIXEL
from support import flat, get_weather, results_in, types_in

from turnkeep import ProviderError, Tool
from turnkeep.testing import Raw, Script, ScriptedEndpoint, thinking, tool_use

WORDINGS = ["Nein", "messages.0: Nein", "messages.1: Nein", "messages.2.content.0: Nein"]


def refuse(endpoint, is_bad, words):
    refusal = Raw.error(400, "invalid_request_error", words)
    endpoint.responder = lambda request: refusal if is_bad(request) else Script(["Fine"])


def assert_next_prompt_passes_at_once(endpoint, session, **settings):
    asked = len(endpoint.requests)
    assert session.send("And on", **settings).text == "Fine"
    assert len(endpoint.requests) == asked + 1


@pytest.mark.parametrize("words", WORDINGS)
@pytest.mark.parametrize("bad", [b'"signature"', b'"role":"system"', b'"novel"', b'"image"'])
def test_history_refused_in_any_words_goes_on_and_keeps_its_text(
    endpoint, make_session, bad, words
):
    endpoint.reply(thinking("Hm"), {"type": "novel"}, "One").reply("Two")
    make_session(system="A").send("First", attachments=[PIXEL])
    session = make_session(system="B")
    session.send("Second")
    refuse(endpoint, lambda request: bad in request.data, words)

    assert session.send("Third").text == "Fine"

    sent = endpoint.requests[-1].data
    assert all(text in sent for text in (b"First", b"One", b"Second", b"Two"))
    assert (b'"image"' in sent) == (bad != b'"image"')
    assert len(endpoint.requests) <= 10
    assert_next_prompt_passes_at_once(endpoint, session)


def test_new_image_refused_in_unknown_words_costs_nothing_that_was_taken(endpoint, make_session):
    source = {"type": "url", "url": "https://example.invalid/poison.png"}
    session = make_session(tools=[Tool(lambda: {"type": "image", "source": source}, name="look")])
    endpoint.reply(thinking("Hm"), "One").reply(tool_use("look"))
    session.send("First", attachments=[PIXEL])
    refuse(endpoint, lambda request: b"poison" in request.data, "Nein")

    assert session.send("Look").text == "Fine"
    assert {"image", "thinking"} <= set(types_in(endpoint.bodies[-1]))


@pytest.mark.parametrize("words", ["Could not process image", "Nein"])
@pytest.mark.parametrize("number", [4, 5], ids=["as the API counts", "each message counted"])
def test_either_numbering_finds_the_message_after_a_system_message(
    endpoint, make_session, number, words
):
    endpoint.responder = lambda _: Script(["Fine"])
    make_session(system="A").send("First")
    session = make_session(system="B")
    session.send("Second", attachments=[PIXEL])
    session.send("Poison", attachments=[PIXEL])

    def is_bad(request):
        return any(block["type"] == "image" for block in request.body["messages"][5]["content"])

    refuse(endpoint, is_bad, f"messages.{number}.content.0: {words}")

    assert session.send("Fourth").text == "Fine"
    assert types_in(endpoint.bodies[-1]).count("image") == 1


@pytest.mark.parametrize("words", WORDINGS)
@pytest.mark.parametrize(
    ("prompt", "settings"),
    [("Poison", {}), ("Hi", {"betas": ["Poison-2026-01-01"]})],
    ids=["own prompt", "setting"],
)
def test_refusal_with_another_cause_is_raised_soon_and_blames_nothing(
    endpoint, make_session, prompt, settings, words
):
    session = make_session(tools=[Tool(get_weather, strict=True)])
    endpoint.reply(thinking("Hm"), tool_use("get_weather", {"city": "Lima"})).reply("One")
    session.send("First", attachments=[PIXEL])
    before = endpoint.bodies[-1]
    refuse(endpoint, lambda request: "Poison" in f"{request.data}{request.headers}", words)

    with pytest.raises(ProviderError, match="Nein"):
        session.send(prompt, **settings)

    assert len(endpoint.requests) <= 2 + 8
    assert_next_prompt_passes_at_once(endpoint, session)
    assert flat(endpoint.bodies[-1])[: len(flat(before))] == flat(before)
    assert endpoint.bodies[-1]["tools"][0]["strict"]


def test_last_resort_serves_twice_in_one_turn(endpoint, make_session):
    session = make_session(tools=[get_weather])
    endpoint.reply(thinking("Hm"), "One")
    session.send("First")
    endpoint.fail(400, "invalid_request_error", "Hiccup")
    endpoint.reply(tool_use("get_weather", {"city": "Lima"}))
    endpoint.fail(400, "invalid_request_error", "Hiccup").reply("Fine")

    assert session.send("Second").text == "Fine"
    assert "thinking" in types_in(endpoint.bodies[-1])


@pytest.mark.parametrize("words", ["Schema is too complex for compilation", "Nein"])
def test_strict_is_dropped_after_any_refusal(endpoint, make_session, words):
    endpoint.reply(thinking("Hm"), "One")
    session = make_session(tools=[Tool(get_weather, strict=True)])
    session.send("First")
    refuse(endpoint, lambda request: b'"strict"' in request.data, words)

    assert session.send("Second").text == "Fine"
    assert_next_prompt_passes_at_once(endpoint, session)


@pytest.mark.parametrize("told", ["by its profile", "by its words", "in other words"])
def test_calls_made_elsewhere_get_the_thinking_that_deepseek_wants(endpoint, make_session, told):
    session = make_session(tools=[get_weather])
    endpoint.reply(thinking("Secret"), tool_use("get_weather", {"city": "Lima"})).reply("One")
    session.send("First")
    with ScriptedEndpoint(model="deepseek-v4") as other:
        other.profile, other.checks = "deepseek", told != "in other words"
        refuse(other, lambda request: "thinking" not in types_in(request.body), "Nein")
        there = other.config | ({} if told == "by its profile" else {"profile": "generic"})

        assert session.send("Second", **there).text == "Fine"

        assert (len(other.requests) == 1) == (told == "by its profile")
        assert "Secret" not in json.dumps(other.bodies) and results_in(other.bodies[-1])
        assert_next_prompt_passes_at_once(other, session, **there)
