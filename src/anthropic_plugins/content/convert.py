"""Core messages to native ones, and back."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from anthropic_plugins.content.blocks import as_blocks, text_of
from anthropic_plugins.content.shapes import check_content
from turnkeep.core.messages import Draft, Native
from turnkeep.util.jsonio import dumps, loads

_SHOWN_OF_A_RESPONSE = ("model", "stop_sequence", "stop_details")
_MAX_SHOWN_BYTES, _MAX_SHOWN_KEYS, _MAX_SHOWN_CHARS = 4096, 8, 500


def to_native(message: Draft) -> Native:
    """Raises ValueError, with the cause and the fix, for a message that is malformed."""
    role, content, metadata = message["role"], message["content"], message["metadata"]
    if not isinstance(metadata, Mapping):
        raise ValueError("its metadata must be a mapping")
    check_content(content)
    if role == "tool":
        if not isinstance(metadata.get("tool_call_id"), str):
            raise ValueError(
                "a tool message needs tool_call_id, the id of the call that it answers"
            )
        result = {
            "type": "tool_result",
            "tool_use_id": metadata["tool_call_id"],
            "content": content,
        }
        return {
            "role": "user",
            "content": [result | ({"is_error": True} if metadata.get("is_error") else {})],
        }
    blocks = as_blocks(content or None)
    if role == "assistant":
        # A core message has no signature, so this reasoning is sent only where none is needed.
        thought = (
            [{"type": "thinking", "thinking": text}] if (text := metadata.get("reasoning")) else []
        )
        blocks = [*thought, *blocks, *_call_blocks(metadata.get("tool_calls") or ())]
    return {"role": role, "content": blocks}


def _call_blocks(calls: Any) -> list[Native]:
    if not isinstance(calls, list | tuple):
        raise ValueError("its tool_calls must be a list of calls")
    return [_call_block(call) for call in calls]


def _call_block(call: Any) -> Native:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or "id" not in call or "name" not in function:
        raise ValueError("each of its tool_calls must be a mapping with an id, a name and an input")
    arguments = function.get("input", function.get("arguments", {}))
    with suppress(ValueError):
        arguments = loads(arguments.strip() or "{}") if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict):
        raise ValueError("a tool call's arguments must be a mapping, or the JSON text of one")
    return {"type": "tool_use", "id": call["id"], "name": function["name"], "input": arguments}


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
        metadata = {
            "tool_call_id": result["tool_use_id"],
            "is_error": bool(result.get("is_error")),
        }
        return {"role": "tool", "content": result.get("content") or "", "metadata": metadata}
    return {"role": role, "content": text_of(blocks, "\n\n"), "metadata": {}}
