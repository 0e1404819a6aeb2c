import pytest
from jsonschema import validate

from anthropic_plugins.request.schemas import enforceable
from turnkeep import Tool
from turnkeep.testing import tool_use

TEXT = {"type": "string"}


def record(**properties):
    return {"type": "object", "properties": properties, "required": [*properties]}


def link(name):
    return {"$ref": f"#/$defs/{name}"}


@pytest.mark.parametrize(
    "shape",
    [
        {"allOf": [record(a=TEXT), record(b=TEXT)]},
        record(a=TEXT) | {"anyOf": [record(b=TEXT), record(c=TEXT)]},
        record(a=TEXT) | link("other"),
        record(a=TEXT) | {"required": ["a", "b"]},
        record(a=TEXT) | {"patternProperties": {"^b": TEXT}, "additionalProperties": False},
    ],
    ids=["allOf", "anyOf", "$ref", "required", "patternProperties"],
)
def test_schema_is_not_enforced_in_a_form_that_shuts_out_a_right_answer(shape):
    schema = record(value=shape) | {"$defs": {"other": record(b=TEXT)}}
    validate({"value": {"a": "x", "b": "y"}}, schema)

    assert enforceable(schema) is None


@pytest.mark.parametrize("inner", [link("outer"), link("inner"), link("missing"), {"$ref": "#"}])
def test_reference_that_loops_or_dangles_is_not_enforced(inner):
    definitions = {"outer": record(next=link("inner")), "inner": record(next=inner)}

    assert enforceable(record(top=link("outer")) | {"$defs": definitions}) is None


def test_shared_definitions_are_not_walked_once_for_each_path():
    levels = {n: record(left=link(n + 1), right=link(n + 1)) for n in range(60)} | {60: TEXT}
    definitions = {str(n): level for n, level in levels.items()}

    assert enforceable(record(top=link(0)) | {"$defs": definitions})


def test_bound_that_cannot_be_enforced_is_told():
    age = {"type": "integer", "description": "Years.", "minimum": 0, "default": 1}

    narrowed = enforceable(record(age=age))

    told = {"type": "integer", "description": 'Years. {"minimum": 0}'}
    assert narrowed == record(age=told) | {"additionalProperties": False}


def fields(count, shape):
    return {f"f{number}": shape for number in range(count)}


MAYBE = {"anyOf": [TEXT, {"type": "null"}]}


@pytest.mark.parametrize(
    ("make", "limit"),
    [
        (lambda count: record(**fields(count, MAYBE)), 16),
        (lambda count: record(**fields(count, {"type": ["string", "null"]})), 16),
        (lambda count: record(**fields(count, TEXT)) | {"required": []}, 24),
        (lambda n: record(rows={"type": "array", "items": record(**fields(n, MAYBE))}), 16),
        (lambda n: record(a=link("b")) | {"$defs": {"b": record(**fields(n, MAYBE))}}, 16),
    ],
)
def test_schema_is_enforced_up_to_the_api_s_limits(make, limit):
    assert enforceable(make(limit))
    assert enforceable(make(limit + 1)) is None


@pytest.mark.parametrize("shape", [{"allOf": [link("a")]}, {"enum": [[1], [2]]}, {"const": {}}])
def test_form_that_the_api_lacks_is_not_enforced(shape):
    assert enforceable(record(value=shape) | {"$defs": {"a": TEXT}}) is None


def strict_tools(count, schema):
    return [Tool(name=f"t{number}", input_schema=schema, strict=True) for number in range(count)]


@pytest.mark.parametrize(
    ("schema", "kept"), [(record(a=TEXT), 20), (record(**fields(5, MAYBE)), 3)]
)
def test_tools_past_the_limits_go_without_strict(endpoint, make_session, schema, kept):
    endpoint.reply("Ok")

    make_session(tools=strict_tools(21, schema)).send("Hi")

    assert sum("strict" in tool for tool in endpoint.bodies[0]["tools"]) == kept


@pytest.mark.parametrize(("in_tool", "in_output"), [(0, 17), (9, 9)])
def test_output_past_the_limits_takes_the_tool_route_in_one_request(
    endpoint, make_session, in_tool, in_output
):
    answer = fields(in_output, None)
    endpoint.reply(tool_use("final_answer", answer))
    session = make_session(tools=strict_tools(1, record(**fields(in_tool, MAYBE))))

    assert session.send("Hi", output=record(**fields(in_output, MAYBE))).output == answer
    assert len(endpoint.requests) == 1
