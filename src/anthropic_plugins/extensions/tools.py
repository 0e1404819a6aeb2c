"""Tool schemas on the way out; calls, their arguments and previews of those on the way back."""

from collections.abc import Iterable

from anthropic_plugins.content.blocks import client_calls
from anthropic_plugins.endpoints.profiles import profile_of
from anthropic_plugins.request.build import outgoing_of
from anthropic_plugins.request.schemas import betas_for
from turnkeep.core.errors import ConfigError
from turnkeep.core.events import Event, JsonPreview
from turnkeep.core.interop import unreadable
from turnkeep.core.messages import Draft, Native
from turnkeep.core.parts import as_blocks
from turnkeep.core.plugins import Extension, RequestState
from turnkeep.core.request import checked_tool_choice, is_forced
from turnkeep.util.jsonio import Json


class AnthropicToolsExtension(Extension):
    name = "anthropic_tools"
    required_tags = frozenset({"anthropic", "tools"})
    tags = frozenset({"tool_calls"})
    events = frozenset({"content_block_start", "input_json_delta"})

    def prepare(self, state: RequestState) -> None:
        payload, tools = state["request"]["payload"], outgoing_of(state).tools()
        state["features"]["previews"] = {}
        choice = _choice(state)
        is_off = choice is not None and choice["type"] == "none"
        if not tools or (is_off and not profile_of(state["config"]).honours_tool_choice):
            return
        payload["tools"] = [*tools, *payload.get("tools", ())]
        state["request"]["betas"] += sorted(betas_for(outgoing_of(state).declared["tools"]))
        if choice:
            payload["tool_choice"] = choice

    def on_event(self, state: RequestState, event: Native) -> Iterable[Event]:
        previews: dict[int, JsonPreview] = state["features"]["previews"]
        if event["type"] == "content_block_start":
            previews.pop(event["index"], None)
            if (block := event["content_block"])["type"] == "tool_use":
                previews[event["index"]] = JsonPreview(block.get("id"), block.get("name"))
        elif (each := previews.get(event["index"])) and (piece := event["delta"]["partial_json"]):
            return (each.add(piece),)
        return ()

    def finalize(self, state: RequestState) -> None:
        """A repair is made before the reply is stored, so it is the same at every send."""
        reply = state["accumulator"]
        meta = reply["_metadata"]
        for position, text in meta.get("raw_inputs", {}).items():
            # What was cut off stays unread, however sound it may look.
            is_whole = meta["stop_reason"] == "tool_use"
            if is_whole and (repaired := state["tool_interop"].repair(text)) is not None:
                reply["content"][int(position)]["input"] = repaired
                meta.setdefault("repaired_inputs", []).append(position)

    def from_native(self, native: Native, message: Draft) -> None:
        meta = native["_metadata"]
        if native["role"] != "assistant" or meta.get("discarded"):
            return
        blocks = client_calls(as_blocks(native["content"]))
        ids = meta.get("call_ids") or [block["id"] for _, block in blocks]
        calls = []
        for call_id, (at, block) in zip(ids, blocks, strict=True):
            call = {"id": call_id, "name": block.get("name") or "", "input": block["input"]}
            if toolset := block.get("toolset_name"):  # One function serves all its members.
                call |= {"name": toolset, "input": {**block["input"], "action": call["name"]}}
            raw = meta.get("raw_inputs", {}).get(str(at))
            if raw is not None and str(at) not in meta.get("repaired_inputs", ()):
                call["error"] = unreadable(raw)
            calls.append(call)
        if calls:
            message["metadata"]["tool_calls"] = calls


def _choice(state: RequestState) -> Json | None:
    choice = checked_tool_choice(state)
    if is_forced(choice) and state["model"].get("forced_tools") is False:
        raise ConfigError(
            f"{state['model']['id']} cannot be forced to call a tool. "
            "Leave tool_choice at auto, and ask for the tool in the prompt."
        )
    return choice
