"""The endpoint's own ways of keeping a conversation inside its window: compaction and editing."""

from collections.abc import Iterable
from typing import Literal

from anthropic_plugins.request.build import outgoing_of
from anthropic_plugins.request.options import ON_DEMAND_COMPACTION, THRESHOLD_COMPACTION, want_beta
from anthropic_plugins.request.recovery import in_force
from turnkeep.core.events import Event, NoticeEvent
from turnkeep.core.messages import Draft, Native
from turnkeep.core.parts import as_blocks
from turnkeep.core.plugins import Extension, Model, RequestState
from turnkeep.core.settings import Config, Setting
from turnkeep.util.jsonio import Json

_EDITING_BETA = "context-management-2025-06-27"
_MIN_TRIGGER = 50_000


class AnthropicWindowExtension(Extension):
    name = "anthropic_window"
    required_tags = frozenset({"anthropic", "context_editing"})
    events = frozenset({"content_block_start"})
    settings = (
        Setting(
            "anthropic_context_editing",
            Literal["off", "tool_results", "thinking", "both"],
            "What the endpoint clears from old turns as a conversation grows.",
            "off",
            label="Context editing",
            icon="scissors",
        ),
    )

    def get_tags(self, config: Config, model: Model) -> Iterable[str]:
        if "compaction.summarize" in model["tags"]:
            yield "summarizes"  # Its signed summary rules the other kind out.
        elif (
            "context_management.compact_20260112" in model["tags"]
            and _trigger(config, model) >= _MIN_TRIGGER
        ):
            yield "compacts_itself"

    def prepare(self, state: RequestState) -> None:
        request, features = state["request"], state["features"]
        payload, blocks = request["payload"], outgoing_of(state).compactions
        if features.get("summarize"):
            payload["compaction"] = {"type": "summarize"}
        is_signed = any(block.get("signature") for block in blocks)
        if features.get("summarize") or is_signed:
            want_beta(request, ON_DEMAND_COMPACTION)
        if has_own_summary := any(not block.get("signature") for block in blocks):
            want_beta(request, THRESHOLD_COMPACTION)
        if features.get("summarize"):
            return
        if edits := _clearing(state):
            want_beta(request, _EDITING_BETA)
        trigger = _trigger(state["config"], state["model"])
        # Asked for only once it may be needed, so that a short conversation depends on no beta.
        is_long = has_own_summary or features.get("context_tokens", 0) > trigger // 2
        if (
            "compacts_itself" in state["capabilities"]
            and state["config"]["auto_compact"]
            and is_long
            and not (is_signed or in_force(state, "plainest"))
        ):
            features["threshold_compaction"] = True
            when = {"type": "input_tokens", "value": trigger}
            edits.append({"type": "compact_20260112", "trigger": when})
            want_beta(request, THRESHOLD_COMPACTION)
        if edits:
            payload["context_management"] = {"edits": edits}

    def on_event(self, state: RequestState, event: Native) -> Iterable[Event]:
        if event["content_block"]["type"] != "compaction":
            return ()
        return (NoticeEvent("compaction", "The endpoint is summarizing the earlier turns."),)

    def from_native(self, native: Native, message: Draft) -> None:
        for block in as_blocks(native["content"]):
            if block["type"] == "compaction" and isinstance(block.get("content"), str):
                message["metadata"]["summary"] = block["content"]


def _trigger(config: Config, model: Model) -> int:
    return int((model["max_input_tokens"] or 0) * config["compact_at"])


def _clearing(state: RequestState) -> list[Json]:
    policy, edits = state["config"]["anthropic_context_editing"], []
    thinks = state["request"]["payload"].get("thinking", {}).get("type") in ("adaptive", "enabled")
    if policy in ("thinking", "both") and thinks:
        edits.append({"type": "clear_thinking_20251015"})  # The API wants this one first.
    if policy in ("tool_results", "both"):
        edits.append({"type": "clear_tool_uses_20250919"})
    return edits
