"""Blocks that chat completions has no form for, as text that a model can read."""

from typing import Any

from turnkeep.gateway.fields import shown
from turnkeep.util.jsonio import Json, dumps

BREAK = "\n\n"
# These say how Claude's API handled a request, and nothing to a model.
_SILENT = ("fallback", "compaction", "mcp_tool_listing", "thinking")
_UNREADABLE = ("type", "cache_control", "caller", "citations", "signature")


def stand_ins(block: Json) -> list[Any]:
    """The blocks to read in its place."""
    match block:
        case {"type": "document" | "search_result"}:
            return _document(block)
        case {"type": "redacted_thinking"}:
            return []
        case {"type": kind} if kind in _SILENT:
            return []
        case {"type": "tool_reference", "tool_name": name}:
            return [note(f"The tool {name} can now be called.")]
        case {"type": "tool_addition", "tool": {"name": name} | {"definition": {"name": name}}}:
            return [note(f"The tool {name} can now be called.")]
        case {"type": "tool_removal", "tool": {"name": name}}:
            return [note(f"The tool {name} can no longer be called.")]
        case {"type": "image" | "container_upload"}:
            return [
                left_out(block.get("source", block), "An image" if "source" in block else "A file")
            ]
    return [note(f"{shown(block['type'])}: {dumps(_readable(block)).decode()}")]


def note(words: str) -> Json:
    return text(f"[{words}]")


def text(words: str) -> Json:
    return {"type": "text", "text": words}


def left_out(source: Any, what: str) -> Json:
    source = source if isinstance(source, dict) else {}
    name = source.get("url") or source.get("file_id") or source.get("media_type") or "no source"
    return note(f"{what} ({shown(name, 300)}) was left out, because this model cannot be given it.")


def _document(block: Json) -> list[Any]:
    source = block.get("source")
    about = [block.get("title"), block.get("context"), source]
    opening = "\n".join(["<document>", *(each for each in about if each and isinstance(each, str))])
    match source if isinstance(source, dict) else block:
        case {"type": "text", "data": str(words)} | {"content": str(words)}:
            return [text(f"{opening}\n\n{words}\n</document>")]
        case {"content": list(inner)}:
            return [text(opening), *inner, text("</document>")]
    return [text(f"{opening}\n{left_out(source, 'Its content')['text']}\n</document>")]


def _readable(value: Any) -> Any:
    """Without what is encrypted or binary."""
    match value:
        case list():
            return [_readable(item) for item in value]
        case {"type": "base64"}:
            return left_out(value, "A file")["text"]
        case dict():
            return {
                name: item if name == "input" else _readable(item)
                for name, item in value.items()
                if item is not None and name not in _UNREADABLE and not name.startswith("encrypted")
            }
    return value
