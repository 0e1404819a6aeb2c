"""Thinking, as readers see it. The blocks themselves stay in native history, untouched."""

from collections.abc import Iterable

from anthropic_plugins.content.blocks import THINKING_TYPES, as_blocks
from turnkeep.core.events import Event, ReasoningEvent
from turnkeep.core.messages import Draft, Native
from turnkeep.core.plugins import Extension, RequestState
from turnkeep.util.jsonio import clean_text


class AnthropicReasoningExtension(Extension):
    name = "anthropic_reasoning"
    required_tags = frozenset({"anthropic", "reasoning"})
    events = frozenset({"content_block_start", "thinking_delta"})

    def on_event(self, state: RequestState, event: Native) -> Iterable[Event]:
        if event["type"] == "content_block_delta":
            text = event["delta"]["thinking"]
        else:
            block = event["content_block"]
            text = block["type"] == "thinking" and clean_text(block.get("thinking") or "")
        return (ReasoningEvent(text),) if text else ()

    def from_native(self, native: Native, message: Draft) -> None:
        blocks = [b for b in as_blocks(native["content"]) if b["type"] in THINKING_TYPES]
        if not blocks:
            return
        message["metadata"]["reasoning"] = "\n\n".join(
            b["thinking"] for b in blocks if b["type"] == "thinking" and b.get("thinking")
        )
        message["metadata"]["reasoning_details"] = [
            {"redacted": b["type"] == "redacted_thinking", "signed": bool(b.get("signature"))}
            for b in blocks
        ]
