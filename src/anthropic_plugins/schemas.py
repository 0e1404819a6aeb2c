"""JSON schemas in the subset that the API can enforce. The host still checks the whole schema."""

import json
from graphlib import TopologicalSorter
from typing import Any

from turnkeep.core.jsonio import Json

_KEPT = ("type", "enum", "const", "required", "title", "$ref")
_NESTED_LISTS = {"anyOf": "anyOf", "oneOf": "anyOf", "allOf": "allOf"}
_FORMATS = {
    *("date-time", "time", "date", "duration"),
    *("email", "hostname", "uri", "ipv4", "ipv6", "uuid"),
}
_SILENT = ("description", "default", "discriminator", "additionalProperties", "$schema", "$id")
_COMBINING = {"$ref", *_NESTED_LISTS}


def enforceable(schema: Json) -> Json | None:
    """None for a schema that has no such form: it is recursive, or allows any key or value."""
    try:
        graph = {each: _references(_target(each, schema)) for each in _references(schema)}
        TopologicalSorter(graph).prepare()  # It raises at a cycle.
        return _narrow(schema)
    except (ValueError, KeyError, TypeError, AttributeError):
        return None


def wire_tool(tool: Json, can_enforce: bool) -> Json:
    if "strict" not in tool:
        return tool
    if can_enforce and (schema := enforceable(tool["input_schema"])):
        return tool | {"input_schema": schema}
    return {key: value for key, value in tool.items() if key != "strict"}


def _narrow(schema: Json) -> Json:
    if not _can_narrow(schema):
        raise ValueError("the API's subset would refuse values that the schema allows")
    narrowed: Json = {}
    spoken: Json = {}
    for key, value in schema.items():
        if _is_enforced(key, value):
            narrowed[key] = value
        elif key in ("properties", "$defs", "definitions"):
            narrowed[key] = {name: _narrow(each) for name, each in value.items()}
        elif key in _NESTED_LISTS:
            narrowed[_NESTED_LISTS[key]] = [_narrow(each) for each in value]
        elif key == "items":
            narrowed[key] = _narrow(value)
        elif key not in _SILENT:
            spoken[key] = value  # A bound that cannot be enforced can still be told.
    if "object" in schema.get("type", ()):
        narrowed["additionalProperties"] = False
    told = schema.get("description"), json.dumps(spoken) if spoken else None
    if any(told):
        narrowed["description"] = " ".join(filter(None, told))
    return narrowed


def _can_narrow(schema: Json) -> bool:
    """The API closes every object, so all of an object's keys must be listed in one place."""
    if schema.keys() & {"prefixItems", "patternProperties"} or len(schema.get("allOf", ())) > 1:
        return False
    if "object" not in schema.get("type", ()):
        return bool(schema.keys() & {"type", "enum", "const", *_COMBINING})
    return (
        schema.get("additionalProperties", "properties" not in schema) is False
        and set(schema.get("required", ())) <= set(schema.get("properties", ()))
        and not schema.keys() & _COMBINING
    )


def _is_enforced(key: str, value: Any) -> bool:
    if key == "format":
        return value in _FORMATS
    return key in _KEPT or (key == "minItems" and value <= 1)


def _references(node: Any) -> set[str]:
    if isinstance(node, dict):
        own = {node["$ref"]} if isinstance(node.get("$ref"), str) else set()
        return own.union(*map(_references, node.values()))
    return set().union(*map(_references, node)) if isinstance(node, list) else set()


def _target(reference: str, root: Json) -> Any:
    section, name = reference.removeprefix("#/").split("/")
    return root[section][name]
