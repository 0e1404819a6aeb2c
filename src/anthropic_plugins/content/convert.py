"""Core messages to native ones and back, and checks of native content that was made elsewhere."""

from collections.abc import Mapping
from typing import Any

from anthropic_plugins.content.blocks import is_blank, text_of
from turnkeep.core.interop import checked_calls
from turnkeep.core.messages import Draft, Native
from turnkeep.core.parts import SHAPES, Shapes, as_blocks
from turnkeep.util.jsonio import dumps

_SHOWN_OF_A_RESPONSE = ("model", "stop_sequence", "stop_details")
_MAX_SHOWN_BYTES, _MAX_SHOWN_KEYS, _MAX_SHOWN_CHARS = 4096, 8, 500
RESULT_BLOCKS: Shapes = SHAPES | {
    "search_result": ({"source": str, "title": str, "content": list}, {"citations"}),
    "tool_reference": ({"tool_name": str}, set()),
}
# The one role whose messages may hold a block, and what the block must have.
_BLOCK_RULES: dict[str, tuple[str | None, dict[str, type]]] = {
    "text": (None, {"text": str}),
    "thinking": ("assistant", {"thinking": str}),
    "redacted_thinking": ("assistant", {"data": str}),
    "tool_use": ("assistant", {"id": str, "name": str, "input": dict}),
    "tool_result": ("user", {"tool_use_id": str}),
    "image": ("user", {"source": dict}),
    "document": ("user", {"source": dict}),
}


def to_native(message: Draft) -> Native:
    """Raises ValueError, with the cause and the fix, for a message that is malformed."""
    role, content, metadata = message["role"], message["content"], message["metadata"]
    if not isinstance(metadata, Mapping):
        raise ValueError("its metadata must be a mapping")
    check_content(content)
    if role == "tool":
        if not isinstance(call_id := metadata.get("tool_call_id"), str):
            raise ValueError(
                "a tool message needs tool_call_id, the id of the call that it answers"
            )
        result = {"type": "tool_result", "tool_use_id": call_id, "content": content}
        flag = {"is_error": True} if metadata.get("is_error") else {}
        return {"role": "user", "content": [result | flag]}
    blocks = as_blocks(content or None)
    if role == "assistant":
        # A core message has no signature, so this reasoning is sent only where none is needed.
        if text := metadata.get("reasoning"):
            blocks = [{"type": "thinking", "thinking": text}, *blocks]
        calls = checked_calls(metadata.get("tool_calls") or ())
        blocks = [*blocks, *({"type": "tool_use", **call} for call in calls)]
    return {"role": role, "content": blocks}


def _bounded(value: Any) -> Any:
    """For the view alone: the stored reply keeps all that the endpoint said."""
    if len(dumps(value)) <= _MAX_SHOWN_BYTES:
        return value
    if not isinstance(value, dict):
        return value[:_MAX_SHOWN_CHARS] if isinstance(value, str) else None
    texts = [(key, each) for key, each in value.items() if isinstance(each, str)]
    return {key[:64]: text[:_MAX_SHOWN_CHARS] for key, text in texts[:_MAX_SHOWN_KEYS]}


def from_native(native: Native) -> Draft:
    role, blocks, meta = native["role"], as_blocks(native["content"]), native["_metadata"]
    if role == "assistant":
        response = meta.get("response", {})
        shown = {key: meta[key] for key in ["raw_stop_reason"] if key in meta}
        shown |= {key: _bounded(response[key]) for key in _SHOWN_OF_A_RESPONSE if key in response}
        return {"role": role, "content": text_of(blocks), "metadata": shown}
    if blocks and (result := blocks[0])["type"] == "tool_result":
        metadata = {"tool_call_id": result["tool_use_id"], "is_error": bool(result.get("is_error"))}
        return {"role": "tool", "content": result.get("content") or "", "metadata": metadata}
    return {"role": role, "content": text_of(blocks, "\n\n"), "metadata": {}}


def split_native(native: Native) -> list[Native]:
    """Raises ValueError for a message that no endpoint would take."""
    role, content = native.get("role"), native.get("content")
    if role not in ("user", "assistant", "system"):
        raise ValueError("its role must be user, assistant, system or tool")
    check_content(content)
    if not isinstance(native.get("_metadata"), dict | None):
        raise ValueError("its _metadata must be a mapping")
    blocks = as_blocks(content)
    for block in blocks:
        _check_block(block, role)
    message = {"role": role, "content": content, "_metadata": native.get("_metadata")}
    if role == "assistant":
        return [message | {"content": blocks}]
    if all(map(is_blank, blocks)):
        raise ValueError("it is empty. Give it content, or leave it out")
    results = [{"role": role, "content": [b]} for b in blocks if b["type"] == "tool_result"]
    rest = [block for block in blocks if block["type"] != "tool_result"]
    return [*results, *([message | {"content": rest}] if rest else [])] if results else [message]


def check_content(content: Any) -> None:
    if not isinstance(content, str | list):
        raise ValueError("its content must be a string or a list of blocks")
    for block in as_blocks(content):
        if not isinstance(block, dict) or not isinstance(block.get("type"), str):
            raise ValueError("each block must be a mapping with a type")


def _check_block(block: Native, role: str) -> None:
    kind = block["type"]
    only_in, required = _BLOCK_RULES.get(kind, (None, {}))
    if only_in not in (None, role):
        raise ValueError(f"a {kind} block belongs in a message whose role is {only_in}")
    for key, wanted in required.items():
        if not isinstance(block.get(key), wanted):
            raise ValueError(f"a {kind} block needs {key}, as a {wanted.__name__}")
    if kind == "tool_result":
        if not isinstance(block.get("content"), str | list | None):
            raise ValueError("a tool_result's content must be a string or a list of blocks")
        check_content(block.get("content") or "")
        for inner in as_blocks(block.get("content")):
            _check_block(inner, role)
