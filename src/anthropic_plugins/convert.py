"""Core messages to native ones, and back."""

from anthropic_plugins.blocks import as_blocks, text_of
from turnkeep.core.jsonio import Json, loads
from turnkeep.core.messages import Message, Native

_SHOWN_OF_A_REPLY = ("stop_reason", "raw_stop_reason", "origin", "continues", "discarded")
_SHOWN_OF_A_RESPONSE = ("model", "stop_sequence", "stop_details")


def to_native(message: Message) -> Native:
    role, content, metadata = message["role"], message["content"], message["metadata"]
    if role == "tool":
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
        blocks = [*thought, *blocks, *map(_call_block, metadata.get("tool_calls") or ())]
    return {"role": role, "content": blocks}


def _call_block(call: Json) -> Native:
    function = call.get("function", call)
    arguments = function.get("input", function.get("arguments", {}))
    arguments = loads(arguments) if isinstance(arguments, str) else arguments
    return {"type": "tool_use", "id": call["id"], "name": function["name"], "input": arguments}


def from_native(native: Native) -> Message:
    role, blocks, meta = native["role"], as_blocks(native["content"]), native["_metadata"]
    if role == "assistant":
        response = meta.get("response", {})
        shown = {key: meta[key] for key in _SHOWN_OF_A_REPLY if key in meta}
        shown |= {key: response[key] for key in _SHOWN_OF_A_RESPONSE if key in response}
        return {"role": role, "content": text_of(blocks), "metadata": shown}
    if blocks and (result := blocks[0])["type"] == "tool_result":
        metadata = {
            "tool_call_id": result["tool_use_id"],
            "name": meta.get("name"),
            "is_error": bool(result.get("is_error")),
        }
        return {"role": "tool", "content": result.get("content") or "", "metadata": metadata}
    return {"role": role, "content": text_of(blocks, "\n\n"), "metadata": {}}
