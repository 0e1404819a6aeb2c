import dataclasses
import json
from typing import TypedDict

import pydantic
import pytest
from support import get_weather, needs_recordings, recorded_exchanges, results_in

from turnkeep import ConfigError, OutputError, Tool
from turnkeep.testing import Raw, Script, tool_use


@dataclasses.dataclass
class City:
    name: str


class Checked(pydantic.BaseModel):
    name: str = pydantic.Field(min_length=2)


class Row(TypedDict):
    name: str


class Tree(pydantic.BaseModel):
    children: list["Tree"]


SCHEMA = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
LIMA = {"name": "Lima"}
KINDS = [
    (City, LIMA, City("Lima")),
    (Checked, LIMA, Checked(name="Lima")),
    (Row, LIMA, LIMA),
    (SCHEMA, LIMA, LIMA),
    (list[City], [LIMA], [City("Lima")]),
    (list[Row], [LIMA], [LIMA]),
]


@pytest.mark.parametrize(("kind", "written", "value"), KINDS)
def test_model_that_can_is_held_to_the_schema(endpoint, session, kind, written, value):
    endpoint.reply(json.dumps(written))

    assert session.send("Capital?", output=kind).output == value
    assert endpoint.bodies[0]["output_config"]["format"]["type"] == "json_schema"
    assert 'minLength":' not in json.dumps(endpoint.bodies[0]).replace('minLength\\"', "")


@pytest.mark.parametrize(("kind", "written", "value"), KINDS)
def test_other_models_answer_through_a_tool(endpoint, make_session, kind, written, value):
    session = make_session(profile="generic")
    endpoint.reply(
        tool_use("final_answer", {"value": written} if isinstance(written, list) else written)
    )
    endpoint.reply("Plain")

    reply = session.send("Capital?", output=kind)

    assert (reply.output, reply.stop_reason, len(endpoint.requests)) == (value, "end_turn", 1)
    assert session.resume(output=kind).output == value
    assert session.send("Next").text == "Plain"


def test_schema_that_the_api_cannot_enforce_takes_the_tool_route(endpoint, session):
    endpoint.reply("One").reply(tool_use("final_answer", {"value": {"children": []}})).reply("Two")

    session.send("Hi")
    assert session.send("Tree?", output=Tree).output == Tree(children=[])
    session.send("Bye")

    assert not any("output_config" in body for body in endpoint.bodies)


def test_invalid_answer_is_retried_with_the_reason_after_tool_rounds(endpoint, make_session):
    session = make_session(tools=[get_weather])
    endpoint.reply(tool_use("get_weather", {"city": "Lima"})).reply('{"name": "L"}').reply(
        json.dumps(LIMA)
    )

    reply = session.send("Capital?", output=Checked)

    assert (reply.output.name, reply.usage.output_tokens, reply.messages[0]["content"]) == (
        "Lima",
        15,
        "Capital?",
    )
    assert b"at least 2 characters" in endpoint.requests[-1].data


def test_retries_are_bounded_and_the_session_goes_on(endpoint, make_session):
    session = make_session(profile="generic", output_retries=1)
    endpoint.reply(tool_use("final_answer", {})).reply("Lima, I think").reply("Fine")

    with pytest.raises(OutputError) as caught:
        session.send("Capital?", output=City)

    assert caught.value.reply.text == "Lima, I think"
    assert "name: Field required" in results_in(endpoint.bodies[1])[0]["content"]
    assert session.send("Next").text == "Fine"


@pytest.mark.parametrize("reason", ["max_tokens", "refusal"])
def test_reply_that_ended_early_is_no_output_however_valid_it_looks(endpoint, session, reason):
    endpoint.reply("12", stop_reason=reason)

    with pytest.raises(OutputError, match=reason):
        session.send("How many?", output=int)


def test_failed_enforcement_is_tried_again(endpoint, session):
    endpoint.reply('{"na', stop_reason="schema_enforcement_failed").reply(json.dumps(LIMA))

    assert session.send("Capital?", output=City).output == City("Lima")


@pytest.mark.parametrize("kind", [object(), {"type": "novel"}, {"$schema": 5}, {"name": "string"}])
def test_unusable_output_type_is_refused_at_once(session, kind):
    with pytest.raises(ConfigError, match="output"):
        session.send("Hi", output=kind)


@pytest.mark.parametrize(("profile", "is_strict"), [("anthropic", True), ("generic", None)])
def test_strict_tool_is_strict_only_where_that_exists(endpoint, make_session, profile, is_strict):
    endpoint.reply("Ok")

    make_session(tools=[Tool(get_weather, strict=True)], profile=profile).send("Hi")

    assert endpoint.bodies[0]["tools"][0].get("strict") is is_strict


@needs_recordings
def test_recorded_native_output_has_our_shape_and_gives_the_value(endpoint, make_session):
    recorded = [
        each for name, each in recorded_exchanges() if "test_strict_true_tool_native_output" in name
    ]
    asked = recorded[0]["request"]["body"]
    [tool] = asked["tools"]
    endpoint.play(*(Raw(each["response"]["body"]) for each in recorded))
    look_up = Tool(
        lambda city: "France", name=tool["name"], input_schema=tool["input_schema"], strict=True
    )

    reply = make_session(tools=[look_up]).send(
        "Paris?", output=asked["output_config"]["format"]["schema"]
    )

    assert endpoint.bodies[0]["output_config"] == asked["output_config"]
    assert endpoint.bodies[0]["tools"] == [{key: value for key, value in tool.items() if value}]
    assert reply.output == {"city": "Paris", "country": "France", "population": 2161000}


def test_reader_is_told_that_an_invalid_answer_is_void(endpoint, session):
    endpoint.reply('"x"').reply("1")

    events = [each for each in session.stream("Go", output=int) if each.type in ("text", "discard")]

    assert [getattr(each, "text", "discard") for each in events] == ['"x"', "discard", "1"]


def test_refused_schema_takes_the_tool_route_whatever_the_wording(endpoint, make_agent):
    def respond(request):
        if "format" in request.body.get("output_config", {}):
            return Raw.error(400, "invalid_request_error", "Nein")
        return Script([tool_use("final_answer", {"value": 1})])

    endpoint.responder = respond
    agent = make_agent()

    assert [agent.session().send("Go", output=int).output for _ in range(2)] == [1, 1]
    assert len(endpoint.requests) == 3


def test_pattern_that_backtracks_freezes_nothing(endpoint, session):
    endpoint.reply(f'"{"a" * 80}!"').reply('"a b"')

    assert session.send("Go", output={"type": "string", "pattern": r"^(\w+\s?)*$"}).output == "a b"


def test_schema_that_only_refers_to_itself_is_refused(session):
    with pytest.raises(ConfigError, match="any answer"):
        session.send("Go", output={"$ref": "#"})
