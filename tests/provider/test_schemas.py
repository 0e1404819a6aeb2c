import pytest
from jsonschema import validate

from anthropic_plugins.schemas import enforceable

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
