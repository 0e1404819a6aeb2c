"""`tools` and `tool_choice` as chat completions spells them."""

import re
from collections.abc import Iterator
from typing import Any

from turnkeep.gateway.errors import invalid, shown
from turnkeep.gateway.fields import CACHE, PASSES, Policy, Shape, Unsupported
from turnkeep.util.jsonio import Json, dumps

_NAME = re.compile(r"[A-Za-z0-9_-]{1,128}")
_TOOL = Shape(
    {"name": (str,), "input_schema": (dict,)},
    {
        "type": (str,),
        "description": (str,),
        "strict": (bool,),
        "input_examples": (list,),
        # Arguments always stream as they are made, which either value allows.
        "eager_input_streaming": (bool,),
    },
    CACHE
    | {
        "defer_loading": Unsupported("deferred tools"),
        "allowed_callers": Unsupported("calls made by server tools"),
        "input_examples": Unsupported("input examples outside the description", PASSES),
    },
    idle={"defer_loading": False, "allowed_callers": ["direct"], "input_examples": []},
)
_CHOICE = Shape(
    {"type": (str,)},
    {"name": (str,), "disable_parallel_tool_use": (bool,)},
    {"disable_parallel_tool_use": Unsupported("explicit parallelism options", PASSES)},
)
_MODES = {"auto": "auto", "any": "required", "none": "none"}
_TEXT, _INTEGER = {"type": "string"}, {"type": "integer"}
_EDITS = ["view", "create", "str_replace", "insert"]
_EDIT_FIELDS = {
    **dict.fromkeys(("path", "file_text", "old_str", "new_str", "insert_text"), _TEXT),
    "insert_line": _INTEGER,
    "view_range": {"type": "array", "items": _INTEGER},
}
_HOW_TO_EDIT = (
    "`view` shows a folder, or a file's lines. `create` writes file_text. `str_replace` puts "
    "new_str where old_str stands once. `insert` adds insert_text after insert_line."
)
# Tools that the client runs and Claude knows by heart. Another model needs them spelled out.
_BUILT_IN: dict[str, tuple[str, Json]] = {
    "bash": (
        "Run a command in a shell that keeps its state, or restart that shell.",
        {"command": _TEXT, "restart": {"type": "boolean"}},
    ),
    "text_editor": (
        f"Read and edit the file at path. {_HOW_TO_EDIT}",
        {"command": _TEXT | {"enum": _EDITS}, **_EDIT_FIELDS},
    ),
    "memory": (
        "Files under /memories that outlast this conversation. View that folder before a task. "
        f"{_HOW_TO_EDIT} `delete` removes path. `rename` moves old_path to new_path.",
        {
            "command": _TEXT | {"enum": [*_EDITS, "delete", "rename"]},
            **_EDIT_FIELDS,
            **dict.fromkeys(("old_path", "new_path"), _TEXT),
        },
    ),
    "wait": ("Wait until a running tool call has a result.", {"timeout_seconds": _INTEGER}),
}


def translate(tools: list[Any], choice: Json | None, messages: list[Any], policy: Policy) -> Json:
    if policy.tolerate:
        tools = _in_force(tools, choice or {}, messages, policy)
    functions: dict[str, Json] = {}
    for number, value in enumerate(tools):
        if value is None and policy.tolerate:
            continue
        function = _function(value, f"tools.{number}", policy)
        if function["name"] in functions:
            raise invalid(f"tools.{number}.name", "Tool names must be unique.")
        functions[function["name"]] = {"type": "function", "function": function}
    chosen = {} if choice is None else _choice(choice, functions, policy)
    # Upstreams refuse an empty list, and a choice without tools.
    return {"tools": list(functions.values()), **chosen} if functions else {}


def _in_force(tools: list[Any], choice: Json, messages: list[Any], policy: Policy) -> list[Any]:
    """The tools that Claude would see at the end of the history, with None for each other one.

    A deferred tool waits until the history names it. If only Claude's own search could do that,
    or nothing could, it is sent at once.
    """
    if not all(isinstance(tool, dict) for tool in tools):
        return tools
    loads_all = any(map(_is_search, tools)) or all(tool.get("defer_loading") for tool in tools)
    is_loaded: dict[str, bool] = {}
    defined: dict[str, Json] = {}
    for name, change in _tool_changes(messages):
        is_loaded[name] = change is not False
        if isinstance(change, dict):
            defined[name] = change
    is_loaded[str(choice.get("name"))] = True
    tools = [defined.pop(str(tool.get("name")), tool) for tool in tools] + list(defined.values())
    in_force: list[Any] = []
    for tool in tools:
        is_deferred = bool(tool.get("defer_loading"))
        if is_deferred or _is_search(tool):
            policy.note("defer_loading" if is_deferred else "tool_search_tool")
        is_seen = is_loaded.get(str(tool.get("name")), loads_all or not is_deferred)
        in_force.append(tool if is_seen and not _is_search(tool) else None)
    return in_force


def _is_search(tool: Json) -> bool:
    return str(tool.get("type")).startswith("tool_search_tool")


def _tool_changes(items: Any) -> Iterator[tuple[str, Json | bool]]:
    """In order: a tool's name with its new definition, or with whether it can be called."""
    for item in items if isinstance(items, list) else ():
        match item:
            case {"type": "text"}:
                pass
            case {"type": "tool_use", "name": str(name)} | {"tool_name": str(name)}:
                yield name, True
            case {"type": "tool_addition", "tool": {"definition": {"name": str(name)} as tool}}:
                yield name, dict(tool)
            case {"type": "tool_addition" | "tool_removal" as kind, "tool": {"name": str(name)}}:
                yield name, kind == "tool_addition"
            case (
                {"tool_changes": inner}
                | {"content": {"tool_references": inner}}
                | {"content": inner}
            ):
                yield from _tool_changes(inner)


def _function(value: Any, path: str, policy: Policy) -> Json:
    if isinstance(value, dict) and value.get("type") not in (None, "custom"):
        if not (policy.tolerate and (spelled := _built_in(value))):
            raise invalid(
                f"{path}.type",
                f"server tools and built-in tools ({shown(value['type'])}) are not supported. "
                "Define the tool with a name and an input_schema, and run it in the client.",
            )
        policy.note(value["type"])
        value = spelled
    tool = policy.check(value, path, _TOOL)
    if not _NAME.fullmatch(tool["name"]):
        raise invalid(f"{path}.name", "expected 1 to 128 letters, digits, `_` or `-`.")
    if tool["input_schema"].get("type") != "object":
        policy.mend("input_schema", f"{path}.input_schema.type", 'expected "object".')
        tool["input_schema"] = tool["input_schema"] | {"type": "object"}
    if "input_examples" in tool:
        examples = f"Examples of input: {dumps(tool['input_examples']).decode()}"
        tool["description"] = f"{tool.get('description', '')}\n\n{examples}".lstrip()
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


def _built_in(tool: Json) -> Json | None:
    """For a type such as `bash_20250124`."""
    if not (known := _BUILT_IN.get(str(tool["type"]).rpartition("_")[0])):
        return None
    schema = {"type": "object", "properties": known[1]}
    return {"name": tool.get("name"), "description": known[0], "input_schema": schema}
