"""JSON schemas in the subset that the API can enforce. The host still checks the whole schema."""

import json

from turnkeep.util.jsonio import Json

_KEPT = {
    *("type", "enum", "const", "title", "description", "pattern", "minItems", "maxItems"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid")
_SILENT = {"default", "discriminator", "additionalProperties", "required", "$schema", "$id"}
_BEYOND = {"allOf", "not", "if", "prefixItems", "patternProperties", "dependentSchemas"}


def enforceable(schema: Json) -> Json | None:
    """None for a schema that has no such form: one that is no object, or is open to anything."""
    try:
        is_object = schema.get("type") == "object" and not schema.keys() & {"anyOf", "oneOf"}
        return _narrow(schema) if is_object else None
    except (ValueError, TypeError, AttributeError):
        return None


def _narrow(schema: Json) -> Json:
    """The API wants each object closed and each property required, which every schema allows."""
    if "$ref" in schema:
        return {"$ref": schema["$ref"]}  # It takes nothing beside one.
    if not _can_narrow(schema):
        raise ValueError
    narrowed: Json = {}
    spoken: Json = {}
    for key, value in schema.items():
        if key in _KEPT or (key == "format" and value in _FORMATS):
            narrowed[key] = value
        elif key in ("properties", "$defs", "definitions"):
            narrowed[key] = {name: _narrow(each) for name, each in value.items()}
        elif key in ("anyOf", "oneOf"):
            narrowed["anyOf"] = [*map(_narrow, value)]
        elif key == "items":
            narrowed[key] = _narrow(value)
        elif key not in _SILENT:
            spoken[key] = value  # A bound that cannot be enforced can still be told.
    if "object" in schema.get("type", ()):
        required = [*narrowed.setdefault("properties", {})]
        narrowed |= {"required": required, "additionalProperties": False}
    if spoken:
        narrowed["description"] = f"{schema.get('description', '')} {json.dumps(spoken)}".strip()
    return narrowed


def _can_narrow(schema: Json) -> bool:
    kind = schema.get("type", ())
    if schema.keys() & _BEYOND or ("array" in kind and "items" not in schema):
        return False
    if "object" not in kind:
        return bool(schema.keys() & {"type", "anyOf", "oneOf"})
    is_closed = schema.get("additionalProperties", "properties" not in schema) is False
    return is_closed and set(schema.get("required", ())) <= set(schema.get("properties", ()))
