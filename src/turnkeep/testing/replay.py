"""A stored conversation as a test: its prompts, its replies as scripts, and its tools' results."""

import difflib
import json
import re
from typing import TYPE_CHECKING, Any

from turnkeep.core.messages import OUTPUT_TOOL, Message, Native, as_text
from turnkeep.core.records import TOOL_NAME
from turnkeep.testing.script import Script, thinking, tool_use
from turnkeep.tools.tool import Tool, ToolContext, ToolError
from turnkeep.util.jsonio import Json

if TYPE_CHECKING:
    from turnkeep import Session

_SIGNED = {"thinking": "signature", "redacted_thinking": "data"}


class Replay:
    """Get one from `ScriptedEndpoint.replay`. It keeps no hold on the session."""

    def __init__(self, session: "Session", *, as_stored: bool) -> None:
        """With `as_stored`, a reply in the Messages format keeps its blocks."""
        messages, natives = _whole(session), session.native_messages
        self._outline = _outline(messages)
        self.prompts = [as_text(each["content"]) for each in messages if _is_prompt(each)]
        self.scripts = [
            _script(each, natives[each["metadata"]["native_indices"][0]], as_stored)
            for each in messages
            if each["role"] == "assistant"
        ]
        self._results = {m["metadata"]["tool_call_id"]: m for m in messages if m["role"] == "tool"}
        calls = [call for each in messages for call in each["metadata"].get("tool_calls", ())]
        self.tools = [
            Tool(self._recorded, name=name, input_schema={"type": "object"})
            for name in sorted({call["name"] for call in calls} - {OUTPUT_TOOL})
            if re.match(TOOL_NAME, name)
        ]
        """Stand-ins that run nothing, and answer each call with its recorded result."""

    def differences(self, session: "Session") -> list[str]:
        """Where a session departs from the record, as the lines of a diff."""
        outline = _outline(_whole(session))
        return [*difflib.unified_diff(self._outline, outline, "recorded", "replayed", lineterm="")]

    async def _recorded(self, context: ToolContext[Any], **_: Any) -> str:
        if (result := self._results.get(context.call_id)) is None:
            raise ToolError("The record has no result for this call.")
        if result["metadata"].get("is_error"):
            raise ToolError(as_text(result["content"]))
        return as_text(result["content"])


def _whole(session: "Session") -> list[Message]:
    """Without replies that broke off, and without instructions, which may hold the time."""
    return [m for m in session.messages if m["role"] != "system" and "partial" not in m["metadata"]]


def _is_prompt(message: Message) -> bool:
    return message["role"] == "user" and not message["metadata"].keys() & {"nudge", "steering"}


def _outline(messages: list[Message]) -> list[str]:
    lines = []
    for message in messages:
        metadata = message["metadata"]
        who = "tool error" if metadata.get("is_error") else message["role"]
        if "steering" not in metadata:
            lines += [f"{who}: {line}" for line in as_text(message["content"]).splitlines()]
        for call in metadata.get("tool_calls", ()):
            lines.append(f"call: {call['name']} {json.dumps(call['input'], ensure_ascii=False)}")
    return lines


def _script(message: Message, native: Native, as_stored: bool) -> Script:
    """It has the endpoint's own small usage, so that no summary is asked for in its place."""
    metadata, stored = message["metadata"], native["_metadata"]
    if as_stored and "provider" not in stored and isinstance(native["content"], list):
        ids, raw = iter(stored.get("call_ids", ())), stored.get("raw_inputs", {})
        blocks = [_unsigned(block) for block in native["content"]]
        for at, block in enumerate(blocks):
            if block["type"] == "tool_use":
                block.update(id=next(ids, block["id"]), input=raw.get(str(at), block["input"]))
        return Script(blocks, metadata.get("raw_stop_reason"))
    thought, said = metadata.get("reasoning"), message["content"]
    calls = [tool_use(c["name"], c["input"], id=c["id"]) for c in metadata.get("tool_calls", ())]
    parts = [*([thinking(thought)] if thought else []), *([said] if said else []), *calls]
    reason = metadata.get("stop_reason")
    return Script(parts, reason if reason in ("max_tokens", "refusal") else None)


def _unsigned(block: Json) -> Json:
    """The endpoint signs it anew, for the conversation that it is now part of."""
    return block | {key: None} if (key := _SIGNED.get(block["type"])) else block
