"""An MCP tool's name and schema, in a form that the Messages API takes.

One tool that it does not take would make it refuse every request.
"""

import hashlib
import json
import re
from typing import Any

from turnkeep.util.jsonio import Json, clean

# What older editions of the API, and most compatible endpoints, allow.
_NAME_LENGTH = 64
_PROPERTY_NAME = re.compile(r"[a-zA-Z0-9_.-]{1,64}")
_COMBINATORS = ("allOf", "anyOf", "oneOf")
_MAX_BRANCHES = 500
_MAX_SCHEMA_CHARACTERS = 200_000


def tool_name(server: str, tool: str) -> str:
    """It depends on these two alone, so no other tool or server can change it."""
    wanted = f"mcp__{server}__{tool}"
    legal = re.sub(r"[^a-zA-Z0-9_-]", "_", wanted)
    if legal == wanted and len(legal) <= _NAME_LENGTH and "__" not in f"{server}_":
        return legal
    digest = hashlib.sha256(json.dumps([server, tool]).encode()).hexdigest()[:8]
    return f"{legal[: _NAME_LENGTH - len(digest) - 1]}_{digest}"


def input_schema(given: Any) -> Json:
    """With no combinator at its root, and in one order. Raises ValueError if it cannot be used."""
    from jsonschema import Draft202012Validator

    if not isinstance(given := given or {}, dict) or "object" not in str(
        given.get("type") or "object"
    ):
        raise ValueError("its input schema is not that of an object")
    if len(json.dumps(given)) > _MAX_SCHEMA_CHARACTERS:
        raise ValueError(f"its input schema is over {_MAX_SCHEMA_CHARACTERS:,} characters")
    # Go writes an empty `required` as null, and PHP an empty `properties` as a list.
    kept = {key: value for key, value in given.items() if value not in (None, [])}
    root = _ordered(clean(kept))
    root.pop("$schema", None)
    if error := next(
        Draft202012Validator(Draft202012Validator.META_SCHEMA).iter_errors(root), None
    ):
        raise ValueError(f"its input schema is not valid at {error.json_path}")
    schema = {**root, "type": "object"}
    if choices := {key: schema.pop(key) for key in (*_COMBINATORS, "$ref") if key in schema}:
        properties, required = _Flattener(root).flatten(root)
        # The server still enforces what the flat schema cannot say, so the model is told of it.
        rule = f"{root.get('description', '')} The input must match: {json.dumps(choices)}"
        schema |= {"properties": properties, "required": sorted(required)}
        schema["description"] = rule.strip()
    for name in schema.setdefault("properties", {}):
        if not _PROPERTY_NAME.fullmatch(name):
            raise ValueError(f"the API does not take an argument named {name!r}")
    return schema


def _ordered(value: Any) -> Any:
    """A server may list keys in another order at each start, which would miss the prompt cache."""
    if isinstance(value, list):
        return [_ordered(item) for item in value]
    if not isinstance(value, dict):
        return value
    ordered = {key: _ordered(value[key]) for key in sorted(value)}
    if isinstance(ordered.get("required"), list):
        ordered["required"].sort(key=str)
    return ordered


class _Flattener:
    def __init__(self, root: Json) -> None:
        self._root = root
        self._branches = 0

    def flatten(self, schema: Any) -> tuple[Json, set[str]]:
        """The properties of all branches, and those that are needed whichever is chosen."""
        self._branches += 1
        if self._branches > _MAX_BRANCHES:
            raise ValueError("its input schema has too many alternatives")
        if not isinstance(schema, dict):
            return {}, set()
        properties, required = dict(schema.get("properties", {})), set(schema.get("required", ()))
        groups = {key: schema[key] for key in _COMBINATORS if key in schema}
        if "$ref" in schema:
            groups["$ref"] = [self._target(schema["$ref"])]
        for key, branches in groups.items():
            flat = [self.flatten(branch) for branch in branches]
            needed = [names for _, names in flat]
            required |= set.union(*needed) if key == "allOf" else set.intersection(*needed)
            for name in sorted({name for each, _ in flat for name in each} - properties.keys()):
                shapes = [each[name] for each, _ in flat if name in each]
                is_one = all(shape == shapes[0] for shape in shapes)
                properties[name] = shapes[0] if is_one else {"anyOf": shapes}
        return properties, required

    def _target(self, reference: str) -> Any:
        match reference.split("/"):
            case ["#", "$defs" | "definitions" as key, name] if name in self._root.get(key, ()):
                return self._root[key][name]
        raise ValueError(f"its input schema refers to {reference}, which is not in it")
