"""The content blocks that a request may hold, and text for those that chat completions lacks."""

from collections.abc import Iterator
from typing import Any

from turnkeep.gateway.call_ids import is_carrier
from turnkeep.gateway.errors import ApiError, invalid, shown
from turnkeep.gateway.fields import CACHE, CONTENT, PASSES, Policy, Shape, Unsupported, expect
from turnkeep.gateway.pdfs import is_pdf
from turnkeep.util.jsonio import Json, dumps

_TYPE = {"type": (str,)}
_TOOLSET = {"toolset_name": Unsupported("toolsets")}
_SHAPES = {
    "text": Shape(
        _TYPE | {"text": (str,)},
        unsupported=CACHE
        | {"citations": Unsupported("citations"), "parsed_output": Unsupported("parsed outputs")},
        idle={"citations": []},
    ),
    "thinking": Shape(_TYPE | {"thinking": (str,)}, {"signature": (str,)}, CACHE),
    "tool_use": Shape(
        _TYPE | {"id": (str,), "name": (str,), "input": (dict,)},
        unsupported=CACHE | _TOOLSET | {"caller": Unsupported("calls made by server tools")},
        idle={"caller": {"type": "direct"}},
    ),
    "tool_result": Shape(
        _TYPE | {"tool_use_id": (str,)},
        {"content": CONTENT, "is_error": (bool,), "status": (str,)},
        CACHE | _TOOLSET,
    ),
    "image": Shape(_TYPE | {"source": (dict,)}, unsupported=CACHE),
}
_ALLOWED = {
    "system": ("text",),
    "user": ("text", "tool_result", "image"),
    "assistant": ("text", "thinking", "tool_use"),
    "tool_result": ("text", "image"),
}
_IMAGES = Unsupported("images", PASSES)
_IMAGE_TYPES = ("image/jpeg", "image/png", "image/gif", "image/webp")
_UNSIGNED_ONLY = "Leave the block out: only thinking with an empty signature can come back."
_OR_TOLERATE = "Or start the gateway with --tolerate."
_REFUSED = {
    "document": "document blocks are not supported. Send the document's text in a text block.",
    "redacted_thinking": f"redacted_thinking cannot be read by this model. {_UNSIGNED_ONLY}",
}
BREAK = "\n\n"
# These say how Claude's API handled a request, and nothing to a model.
_SILENT = ("fallback", "compaction", "mcp_tool_listing", "thinking", "redacted_thinking")
_UNREADABLE = ("type", "cache_control", "caller", "citations", "signature")


def read(
    content: Any, path: str, holder: str, policy: Policy, takes_files: bool = False
) -> Iterator[tuple[str, Json]]:
    """Each checked block of a string or a list, with its path."""
    if isinstance(content, str):
        yield path, text(content)
        return
    for number, value in enumerate(content):
        place = f"{path}.{number}"
        expect(value, place, (dict,))
        kind = value.get("type")
        expect(kind, f"{place}.type", (str,))
        if kind == "image" and kind in _ALLOWED[holder]:
            policy.admit(_IMAGES, place)
        if kind in _ALLOWED[holder] and (kind != "image" or _image_url(value.get("source"))):
            block = policy.check(value, place, _SHAPES[kind])
            if block.get("signature"):
                problem = f"signed thinking cannot be verified here. {_UNSIGNED_ONLY}"
                policy.mend("signature", f"{place}.signature", problem)
            yield place, block
        elif not policy.tolerate:
            raise _misplaced(kind, place, holder)
        elif (takes_files and is_pdf(value)) or (holder == "assistant" and is_carrier(value)):
            yield place, value
        else:
            policy.note(kind)
            for inner, block in read(stand_ins(value), place, holder, policy):
                # An assistant's text blocks are joined as they are.
                is_joined = holder == "assistant" and block["type"] == "text"
                yield inner, text(f"\n{block['text']}\n") if is_joined else block


def media_part(block: Json) -> Json:
    if block["type"] == "image":
        return {"type": "image_url", "image_url": {"url": _image_url(block["source"])}}
    data = f"data:application/pdf;base64,{block['source']['data']}"
    return {"type": "file", "file": {"filename": "document.pdf", "file_data": data}}


def _image_url(source: Any) -> str | None:
    match source:
        case {"type": "base64", "media_type": kind, "data": str(data)} if kind in _IMAGE_TYPES:
            return f"data:{kind};base64,{data}"
        # Some upstreams would read a file: URL from their own disk.
        case {"type": "url", "url": str(url)} if url.lower().startswith(("http://", "https://")):
            return url
    return None


def _misplaced(kind: str, path: str, holder: str) -> ApiError:
    if kind in _REFUSED:
        return invalid(path, f"{_REFUSED[kind]} {_OR_TOLERATE}")
    if kind.endswith(("_tool_use", "_tool_result")):
        return Unsupported(f"blocks of server tools ({shown(kind)})", PASSES).error(path)
    allowed = ", ".join(each for each in _ALLOWED[holder] if each != "image")
    problem = f"{shown(kind)} blocks are not supported in {holder} content. Send only: {allowed}."
    return invalid(path, problem)


def stand_ins(block: Json) -> list[Any]:
    """The blocks to read in its place."""
    match block:
        case {"type": "document" | "search_result"}:
            return _document(block)
        case {"type": kind} if kind in _SILENT:
            return []
        case {"type": "tool_reference", "tool_name": name}:
            return [note(f"The tool {name} can now be called.")]
        case {"type": "tool_addition", "tool": {"name": name} | {"definition": {"name": name}}}:
            return [note(f"The tool {name} can now be called.")]
        case {"type": "tool_removal", "tool": {"name": name}}:
            return [note(f"The tool {name} can no longer be called.")]
        case {"type": "image" | "container_upload"}:
            what = "An image" if "source" in block else "A file"
            return [left_out(block.get("source", block), what)]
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
