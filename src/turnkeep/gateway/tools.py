"""`tools` and `tool_choice` as chat completions spells them."""

import re
from typing import Any

from turnkeep.core.jsonio import Json
from turnkeep.gateway.errors import invalid
from turnkeep.gateway.fields import CACHE, PASSES, Policy, Shape, Unsupported, shown

_NAME = re.compile(r"[A-Za-z0-9_-]{1,128}")
_TOOL = Shape(
    {"name": (str,), "input_schema": (dict,)},
    # Arguments always stream as they are made, which either value of the last field allows.
    {"type": (str,), "description": (str,), "strict": (bool,), "eager_input_streaming": (bool,)},
    CACHE
    | {
        "defer_loading": Unsupported("deferred tools"),
        "allowed_callers": Unsupported("calls made by server tools"),
        "input_examples": Unsupported("input examples outside the description"),
    },
    idle={"defer_loading": False, "allowed_callers": ["direct"], "input_examples": []},
)
_CHOICE = Shape(
    {"type": (str,)},
    {"name": (str,), "disable_parallel_tool_use": (bool,)},
    {"disable_parallel_tool_use": Unsupported("explicit parallelism options", PASSES)},
)
_MODES = {"auto": "auto", "any": "required", "none": "none"}


def translate(tools: list[Any], choice: Json | None, policy: Policy) -> Json:
    functions: dict[str, Json] = {}
    for number, value in enumerate(tools):
        function = _function(value, f"tools.{number}", policy)
        if function["name"] in functions:
            raise invalid(f"tools.{number}.name", "Tool names must be unique.")
        functions[function["name"]] = {"type": "function", "function": function}
    chosen = {} if choice is None else _choice(choice, functions, policy)
    # Upstreams refuse an empty list, and a choice without tools.
    return {"tools": list(functions.values()), **chosen} if functions else {}


def _function(value: Any, path: str, policy: Policy) -> Json:
    if isinstance(value, dict) and value.get("type") not in (None, "custom"):
        raise invalid(
            f"{path}.type",
            f"server tools and built-in tools ({shown(value['type'])}) are not supported. "
            "Define the tool with a name and an input_schema, and run it in the client.",
        )
    tool = policy.check(value, path, _TOOL)
    if not _NAME.fullmatch(tool["name"]):
        raise invalid(f"{path}.name", "expected 1 to 128 letters, digits, `_` or `-`.")
    if tool["input_schema"].get("type") != "object":
        raise invalid(f"{path}.input_schema.type", 'expected "object".')
    described = {name: tool[name] for name in ("name", "description", "strict") if name in tool}
    return described | {"parameters": tool["input_schema"]}


def _choice(value: Json, functions: dict[str, Json], policy: Policy) -> Json:
    choice = policy.check(value, "tool_choice", _CHOICE)
    chat: Json = {}
    if choice["type"] == "tool":
        if choice.get("name") not in functions:
            raise invalid("tool_choice.name", "expected the name of a tool in `tools`.")
        chat["tool_choice"] = {"type": "function", "function": {"name": choice["name"]}}
    elif choice["type"] not in _MODES:
        raise invalid("tool_choice.type", "expected auto, any, tool or none.")
    elif "name" in choice:
        raise invalid("tool_choice.name", 'a name goes with the type "tool" alone.')
    elif choice["type"] == "any" and not functions:
        raise invalid("tool_choice", "a call is demanded, but `tools` is empty. Add a tool.")
    else:
        chat["tool_choice"] = _MODES[choice["type"]]
    if "disable_parallel_tool_use" in choice:
        chat["parallel_tool_calls"] = not choice["disable_parallel_tool_use"]
    return chat
