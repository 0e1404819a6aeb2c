"""JSON schemas in the subset that the API can enforce. The host still checks the whole schema."""

import json
from collections.abc import Iterable, Iterator
from graphlib import TopologicalSorter
from typing import Any

from turnkeep.core.errors import ProviderError
from turnkeep.util.jsonio import Json

_TOOL_BETAS = {
    "bash_20241022": "computer-use-2024-10-22",
    "text_editor_20241022": "computer-use-2024-10-22",
    "computer_20241022": "computer-use-2024-10-22",
    "computer_20250124": "computer-use-2025-01-24",
    "computer_20251124": "computer-use-2025-11-24",
}
_MAX_STRICT_TOOLS, _MAX_OPTIONAL, _MAX_UNIONS = 20, 24, 16
_KEPT = ("type", "enum", "const", "required", "title", "$ref")
_NESTED_MAPS = ("properties", "$defs", "definitions")
_NESTED_LISTS = {"anyOf": "anyOf", "oneOf": "anyOf", "allOf": "allOf"}
_FORMATS = {
    *("date-time", "time", "date", "duration"),
    *("email", "hostname", "uri", "ipv4", "ipv6", "uuid"),
}
_SILENT = ("description", "default", "discriminator", "additionalProperties", "$schema", "$id")
_COMBINING = {"$ref", *_NESTED_LISTS}


def enforceable(schema: Json) -> Json | None:
    """None for a schema that has no such form: recursive, too large, or open to anything."""
    try:
        graph = {each: _references(_target(each, schema)) for each in _references(schema)}
        TopologicalSorter(graph).prepare()  # It raises at a cycle.
        narrowed = _narrow(schema)
        return narrowed if is_within_limits([narrowed]) else None
    except (ValueError, KeyError, TypeError, AttributeError):
        return None


def is_within_limits(schemas: Iterable[Json]) -> bool:
    """Whether one request may hold all these enforceable schemas."""
    objects = [each for schema in schemas for each in _objects(schema)]
    parameters = [each for owner in objects for each in owner["properties"].values()]
    required = sum(len(set(owner.get("required", ()))) for owner in objects)
    unions = sum("anyOf" in each or isinstance(each.get("type"), list) for each in parameters)
    return len(parameters) - required <= _MAX_OPTIONAL and unions <= _MAX_UNIONS


def wire_tools(tools: Iterable[Json], can_enforce: bool) -> list[Json]:
    """The first strict tools stay so, while the limits last. A later tool changes none before."""
    wired: list[Json] = []
    enforced: list[Json] = []
    for tool in tools:
        if "type" in (native := tool.get("native", {})):  # Its schema is the API's.
            kept = ("name", "strict") if can_enforce else ("name",)
            own = {} if "_toolset_" in str(native["type"]) else tool  # A toolset has no name.
            wired.append({key: own[key] for key in kept if key in own} | native)
            continue
        tool = {key: value for key, value in tool.items() if key != "native"} | native
        has_room = can_enforce and len(enforced) < _MAX_STRICT_TOOLS
        schema = enforceable(tool["input_schema"]) if has_room and tool.get("strict") else None
        if schema and is_within_limits([*enforced, schema]):
            enforced.append(schema)
            wired.append(tool | {"input_schema": schema})
        else:
            wired.append({key: value for key, value in tool.items() if key != "strict"})
    return wired


def betas_for(tools: Iterable[Json]) -> set[str]:
    types = (str(tool.get("native", {}).get("type")) for tool in tools)
    return {_TOOL_BETAS[each] for each in types if each in _TOOL_BETAS}


def check_room_for_output(payload: Json) -> None:
    """Refuse, as the API would, an answer's schema that the strict tools leave no room for."""
    tools = [tool for tool in payload.get("tools", ()) if "input_schema" in tool]
    strict = [tool["input_schema"] for tool in tools if tool.get("strict")]
    output = payload.get("output_config", {}).get("format", {}).get("schema")
    if strict and output and not is_within_limits([*strict, output]):
        raise ProviderError(
            "The strict tools and the output's schema have too many optional or union parameters "
            "for one request.",
            category="invalid_request",
        )


def _objects(schema: Json) -> Iterator[Json]:
    """A definition counts once, however often it is referred to."""
    if "properties" in schema:
        yield schema
    nested = [each for key in _NESTED_MAPS for each in schema.get(key, {}).values()]
    nested += [each for key in _NESTED_LISTS for each in schema.get(key, ())]
    for each in [*nested, schema["items"]] if "items" in schema else nested:
        yield from _objects(each)


def _narrow(schema: Json) -> Json:
    if not _can_narrow(schema):
        raise ValueError("the API's subset would refuse values that the schema allows")
    narrowed: Json = {}
    spoken: Json = {}
    for key, value in schema.items():
        if _is_enforced(key, value):
            narrowed[key] = value
        elif key in _NESTED_MAPS:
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
    if any("$ref" in each for each in schema.get("allOf", ())):
        return False
    if any(
        isinstance(each, list | dict) for each in (*schema.get("enum", ()), schema.get("const"))
    ):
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
