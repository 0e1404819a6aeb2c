"""JSON schemas in the subset that the API can enforce. The host still checks the whole schema."""

import json
from typing import Any

from turnkeep.core.jsonio import Json

_KEPT = ("type", "enum", "const", "required", "title", "$ref")
_NESTED_LISTS = {"anyOf": "anyOf", "oneOf": "anyOf", "allOf": "allOf"}
_FORMATS = {
    "date-time",
    "time",
    "date",
    "duration",
    "email",
    "hostname",
    "uri",
    "ipv4",
    "ipv6",
    "uuid",
}
_SILENT = ("default", "discriminator", "additionalProperties", "$schema", "$id")


class _Unenforceable(Exception):
    pass


def enforceable(schema: Json) -> Json | None:
    """None for a schema that has no such form: it is recursive, or allows any key or value."""
    try:
        _refuse_cycles(schema, schema, ())
        return _narrow(schema)
    except (_Unenforceable, KeyError, TypeError, AttributeError):
        return None


def wire_tool(tool: Json, can_enforce: bool) -> Json:
    if "strict" not in tool:
        return tool
    if can_enforce and (schema := enforceable(tool["input_schema"])):
        return tool | {"input_schema": schema}
    return {key: value for key, value in tool.items() if key != "strict"}


def _narrow(schema: Json) -> Json:
    narrowed: Json = {}
    spoken: Json = {}
    for key, value in schema.items():
        if (
            key in _KEPT
            or (key == "format" and value in _FORMATS)
            or (key == "minItems" and value <= 1)
        ):
            narrowed[key] = value
        elif key in ("properties", "$defs", "definitions"):
            narrowed[key] = {name: _narrow(each) for name, each in value.items()}
        elif key in _NESTED_LISTS:
            narrowed[_NESTED_LISTS[key]] = [_narrow(each) for each in value]
        elif key == "items":
            narrowed[key] = _narrow(value)
        elif key != "description" and key not in _SILENT:
            spoken[key] = value  # A bound that cannot be enforced can still be told.
    if "object" in narrowed.get("type", ()):
        if schema.get("additionalProperties", "properties" not in schema) is not False:
            raise _Unenforceable
        narrowed["additionalProperties"] = False
    if (
        not narrowed.keys() & {"type", "enum", "const", "$ref", "anyOf", "allOf"}
        or "prefixItems" in schema
    ):
        raise _Unenforceable
    if words := " ".join(
        filter(None, (schema.get("description"), json.dumps(spoken) if spoken else None))
    ):
        narrowed["description"] = words
    return narrowed


def _refuse_cycles(node: Any, root: Json, path: tuple[str, ...]) -> None:
    if isinstance(node, dict) and isinstance(reference := node.get("$ref"), str):
        if reference in path:
            raise _Unenforceable
        _, section, name = reference.split("/", 2) if reference.count("/") == 2 else ("", "", "")
        _refuse_cycles(root[section][name], root, (*path, reference))
    for child in (
        node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
    ):
        _refuse_cycles(child, root, path)
