"""Tools that the client runs and Claude knows by heart. Another model needs them spelled out."""

from turnkeep.util.jsonio import Json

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
_TOOLS: dict[str, tuple[str, Json]] = {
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


def definition(tool: Json) -> Json | None:
    """For a type such as `bash_20250124`."""
    if not (known := _TOOLS.get(str(tool["type"]).rpartition("_")[0])):
        return None
    schema = {"type": "object", "properties": known[1]}
    return {"name": tool.get("name"), "description": known[0], "input_schema": schema}
