"""The rules on the schemas that the API is asked to enforce."""

from collections.abc import Iterator
from typing import Any

from turnkeep.testing.blocks import all_blocks
from turnkeep.util.jsonio import Json


def enforced_schemas(body: Json) -> tuple[list[Json], list[Json]]:
    """Those of strict tools, and that of the answer."""
    added = [block.get("tool", {}).get("definition", {}) for _, block in all_blocks(body)]
    tools = {tool["name"]: tool for tool in (*body.get("tools", ()), *added) if tool.get("strict")}
    output = body.get("output_config", {}).get("format")
    return [tool["input_schema"] for tool in tools.values()], [output["schema"]] if output else []


def schema_problems(body: Json) -> Iterator[str]:
    strict, output = enforced_schemas(body)
    if len(strict) > 20:
        yield f"Too many strict tools ({len(strict)}). The maximum is 20."
    optional = unions = 0
    for node in (node for schema in (*strict, *output) for node in _nodes(schema)):
        if any("$ref" in each for each in node.get("allOf", ())):
            yield "Invalid schema: allOf with $ref is not supported"
        if any(isinstance(each, list | dict) for each in node.get("enum", ())):
            yield "Invalid schema: enum values must be strings, numbers, booleans or null"
        for name, parameter in node.get("properties", {}).items():
            optional += name not in node.get("required", ())
            unions += "anyOf" in parameter or isinstance(parameter.get("type"), list)
    if optional > 24:
        yield f"Schemas contain too many optional parameters ({optional}). The maximum is 24."
    if unions > 16:
        yield f"Schemas contain too many parameters with union types ({unions}). The maximum is 16."


def _nodes(node: Any) -> Iterator[Json]:
    if isinstance(node, dict):
        yield node
        for key in ("properties", "$defs", "definitions"):
            for each in node.get(key, {}).values():
                yield from _nodes(each)
        for each in (node.get("items"), *node.get("anyOf", ()), *node.get("allOf", ())):
            yield from _nodes(each)
