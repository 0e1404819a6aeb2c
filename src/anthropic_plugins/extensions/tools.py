"""Tool schemas on the way out; calls, their arguments and previews of those on the way back."""

from collections.abc import Iterable
from contextlib import suppress

from anthropic_plugins.content.blocks import as_blocks, client_calls
from anthropic_plugins.endpoints.profiles import profile_of
from anthropic_plugins.request.build import outgoing_of
from turnkeep.core.errors import ConfigError, suggest
from turnkeep.core.events import Event, ToolInputEvent
from turnkeep.core.messages import Draft, Native
from turnkeep.core.plugins import Extension, RequestState
from turnkeep.util.jsonio import Json, clean_text
from turnkeep.util.text import one_line

# Up to this length a preview is always exact. Past it, it is renewed once the text has grown by
# an eighth, which keeps a reader that looks at every delta linear.
_EXACT_PREVIEW = 2048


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
        if choice:
            payload["tool_choice"] = choice

    def on_event(self, state: RequestState, event: Native) -> Iterable[Event]:
        previews: dict[int, _Preview] = state["features"]["previews"]
        if event["type"] == "content_block_start":
            previews.pop(event["index"], None)
            if (block := event["content_block"])["type"] == "tool_use":
                previews[event["index"]] = _Preview(block)
        elif (each := previews.get(event["index"])) and (piece := event["delta"]["partial_json"]):
            each.pieces.append(piece)
            each.length += len(piece)
            return (ToolInputEvent(each.call_id, each.name, piece, each, each.length),)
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
            raw = meta.get("raw_inputs", {}).get(str(at))
            if raw is not None and str(at) not in meta.get("repaired_inputs", ()):
                problem = "The arguments are not a valid JSON object, so the call did not run"
                call["error"] = f"{problem}: {one_line(raw, 200)}"
            calls.append(call)
        if calls:
            message["metadata"]["tool_calls"] = calls


def _choice(state: RequestState) -> Json | None:
    given = state["tool_choice"]
    if given is None:
        return None
    if isinstance(given, dict):
        choice = {"type": "auto", **given}
    elif given in ("auto", "any", "none"):
        choice = {"type": given}
    else:
        choice = {"type": "tool", "name": given}
    if choice["type"] in ("any", "tool"):
        names = [tool["name"] for tool in state["history"].tools]
        if not names or choice.get("name", names[0]) not in names:
            name = str(choice.get("name", "any"))
            raise ConfigError(
                f"tool_choice is {name!r}, but there is no such tool. {suggest(name, names)}"
            )
        if state["model"].get("forced_tools") is False:
            raise ConfigError(
                f"{state['model']['id']} cannot be forced to call a tool. "
                "Leave tool_choice at auto, and ask for the tool in the prompt."
            )
    return choice


class _Preview:
    """A call's arguments as they arrive. Called with a length, it parses that much of them."""

    def __init__(self, block: Native) -> None:
        self.call_id = clean_text(block.get("id") or "")
        self.name = clean_text(block.get("name") or "")
        self.pieces: list[str] = []
        self.length = self._parsed_length = 0
        self._parsed: Json = {}

    def __call__(self, length: int) -> Json:
        import jiter

        if length <= _EXACT_PREVIEW or length > self._parsed_length * 9 // 8:
            self._parsed_length = length
            with suppress(ValueError):
                text = "".join(self.pieces[:length])[:length].encode()  # No piece is empty.
                parsed = jiter.from_json(text, partial_mode="trailing-strings")
                if isinstance(parsed, dict):
                    self._parsed = parsed
        return self._parsed
