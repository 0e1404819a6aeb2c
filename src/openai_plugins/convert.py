"""Core messages to stored ones, and back.

A reply's `content` is the response's output items, as they arrived. That of a prompt or a result
is text or `turnkeep.core.parts`, which take the API's form on their way out.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from turnkeep.core import parts
from turnkeep.core.events import ReasoningEvent, TextEvent
from turnkeep.core.fitter import Fitter
from turnkeep.core.interop import checked_calls, unreadable
from turnkeep.core.messages import Draft, Native
from turnkeep.util.jsonio import Json, as_mapping, clean, dumps, loads, mappings_in

SHOWN: dict[str, type[TextEvent | ReasoningEvent]] = {
    "message": TextEvent,
    "reasoning": ReasoningEvent,
}
_TEXTS = ("text", "input_text", "output_text")
PARTS: parts.Shapes = parts.SHAPES | {
    "input_text": ({"text": str}, set()),
    "input_image": ({"image_url": str}, {"detail"}),
    "input_file": ({"file_data": str}, {"filename", "detail"}),
}


def to_native(message: Draft) -> Native:
    """Raises ValueError for a message that is malformed."""
    role, content, metadata = message["role"], message["content"], message["metadata"]
    if role == "assistant":
        items = [said(text)] if (text := _text_in(content, "")) else []
        items += [
            {
                "type": "function_call",
                "call_id": call["id"],
                "name": call["name"],
                "arguments": dumps(call["input"]).decode(),
            }
            for call in checked_calls(metadata.get("tool_calls") or ())
        ]
        return {"role": role, "content": items}
    native: Native = {"role": role}
    if role == "tool":
        if not isinstance(call_id := metadata.get("tool_call_id"), str):
            raise ValueError("a tool message needs tool_call_id, the id of the call it answers")
        native |= {"tool_call_id": call_id, "is_error": bool(metadata.get("is_error"))}
    fitter = Fitter(message)
    native["content"] = fitter.added_to(content if role == "tool" else _parts(content or None))
    return native | {"_metadata": fitter.metadata(media_in(native))}


def from_native(native: Native) -> Draft:
    role, content, meta = native["role"], native["content"], native["_metadata"]
    if role == "assistant":
        return _reply_view(content, meta)
    metadata: Json = {key: native[key] for key in ("tool_call_id", "is_error") if key in native}
    shown = content if role == "tool" else _text_in(content, "\n\n")
    message: Draft = {"role": role, "content": shown, "metadata": metadata}
    assets = meta.get("assets") or [*map(parts.describe, media_in(native))]
    parts.show_assets(assets, meta, message)
    return message


def _reply_view(items: list[Native], meta: Json) -> Draft:
    metadata = {key: meta[key] for key in ("raw_stop_reason",) if key in meta}
    if model := meta.get("response", {}).get("model"):
        metadata["model"] = str(model)[:512]
    if thoughts := [text_of(item) for item in items if item["type"] == "reasoning"]:
        metadata["reasoning"] = "\n\n".join(filter(None, thoughts))
    calls = []
    for at, item in enumerate(calls_in(items, meta)):
        given = arguments_of(item, meta, at)
        call = {"id": item.get("call_id") or "", "name": item["name"], "input": given or {}}
        calls.append(call | ({"error": unreadable(item["arguments"])} if given is None else {}))
    if calls:
        metadata["tool_calls"] = calls
    text = "".join(text_of(item) for item in items if item["type"] == "message")
    return {"role": "assistant", "content": text, "metadata": metadata}


def split_native(native: Native) -> list[Native]:
    """Raises ValueError for a message that no endpoint would take."""
    role, content = native.get("role"), native.get("content")
    if role == "assistant":
        items = [
            said(each["text"]) if each["type"] in _TEXTS else checked_item(each)
            for each in _parts(content)
        ]
        return [{"role": role, "content": items, "_metadata": as_mapping(native.get("_metadata"))}]
    if role not in ("user", "system", "developer", "tool"):
        raise ValueError("its role must be user, assistant, system or tool")
    if role == "tool":
        return [native]
    if not parts.is_content(content := _parts(content), PARTS):
        raise ValueError("its content must be text, images or documents")
    if all(each["type"] in _TEXTS and not each["text"].strip() for each in content):
        raise ValueError("it is empty. Give it content, or leave it out")
    return [{"role": "user" if role == "user" else "system", "content": content}]


def checked_item(item: Native) -> Native:
    """Later code relies on these being text."""
    keys = ("type", "name", "arguments") if item["type"] == "function_call" else ("type",)
    texts = [*map(item.get, keys), item.get("call_id") or "", item.get("id") or ""]
    if not all(isinstance(each, str) for each in texts):
        raise ValueError(f"an item needs {', '.join(keys)}, as text")
    return item


def said(text: str) -> Native:
    content = [{"type": "output_text", "text": text}]
    return {"type": "message", "role": "assistant", "content": content}


def text_of(item: Native) -> str:
    """What a reader is shown of an output item."""
    if item["type"] == "function_call":
        return str(item["arguments"])
    if item["type"] == "reasoning":
        return _joined(item.get("summary"), "\n\n") or _joined(item.get("content"), "\n\n")
    return _joined(item.get("content"), "") if item["type"] == "message" else ""


def calls_in(items: list[Native], meta: Json) -> list[Native]:
    return [] if meta.get("discarded") else [i for i in items if i["type"] == "function_call"]


def arguments_of(call: Native, meta: Json, position: int) -> Json | None:
    """None if they cannot be read, and were not repaired when the reply arrived."""
    with suppress(ValueError):
        if isinstance(given := loads(call["arguments"]), dict):
            return dict(clean(given))
    repaired: Json | None = meta.get("repaired_inputs", {}).get(str(position))
    return repaired


def media_in(native: Native) -> Iterator[Native]:
    return filter(parts.is_media, parts.as_blocks(native["content"]))


def _parts(content: Any) -> list[Native]:
    given = parts.as_blocks(content)
    if not isinstance(given, list) or not all("type" in as_mapping(each) for each in given):
        raise ValueError("its content must be a string, or a list of mappings with a type")
    return given


def _text_in(content: Any, separator: str) -> str:
    return separator.join(each["text"] for each in _parts(content) if each["type"] in _TEXTS)


def _joined(content: Any, separator: str) -> str:
    if isinstance(content, str):
        return content
    texts = (each.get("text") or each.get("refusal") for each in mappings_in(content))
    return separator.join(text for text in texts if isinstance(text, str))
