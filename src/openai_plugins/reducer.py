"""Events in; what a reader sees and the output items out. No socket, clock or SDK type.

Deltas are only shown. What is stored is each item as the endpoint gave it once it was done.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from openai_plugins.convert import SHOWN, checked_item, said, text_of
from turnkeep.core.errors import ProtocolError
from turnkeep.core.events import Emit, Event, JsonPreview
from turnkeep.core.messages import Native
from turnkeep.util.jsonio import Json, as_mapping, clean, hold_half_pair

# The deltas that are shown, with the type of item that each belongs to.
_DELTAS = {
    "response.output_text.delta": "message",
    "response.refusal.delta": "message",
    "response.reasoning_summary_text.delta": "reasoning",
    "response.reasoning_text.delta": "reasoning",
    "response.function_call_arguments.delta": "function_call",
}
_ENDS = ("response.completed", "response.incomplete", "response.failed")
_ADDED, _DONE = "response.output_item.added", "response.output_item.done"
EVENT_TYPES = frozenset({*_DELTAS, *_ENDS, _ADDED, _DONE})


@dataclass(slots=True)
class _Block:
    item: Native
    position: int
    index: Any
    is_done: bool = False
    pieces: list[str] = field(default_factory=list)
    part: Any = None
    half_pair: str = ""
    preview: JsonPreview | None = None

    def event(self, piece: str) -> Event:
        if shown := SHOWN.get(self.item["type"]):
            return shown(piece, self.position)
        self.preview = self.preview or JsonPreview(self.item.get("call_id"), self.item.get("name"))
        return self.preview.add(piece)


class Reducer:
    def __init__(self, emit: Emit | None, observe: Callable[[Json], None] | None = None) -> None:
        self.has_started = False
        self.response: Json | None = None
        """Set by the last event."""
        self._emit, self._observe = emit, observe
        self._blocks: list[_Block] = []
        self._open: dict[tuple[str, Any], _Block] = {}

    @property
    def output_size(self) -> int:
        """In characters."""
        return sum(sum(map(len, block.pieces)) for block in self._blocks)

    def feed(self, event: Json) -> bool:
        """Returns whether the response is over."""
        self.has_started = True
        try:
            kind = event["type"]
            if owner := _DELTAS.get(kind):
                self._on_delta(owner, event)
            elif kind == _ADDED:
                self._begin(event["item"], event.get("output_index"))
            elif kind == _DONE:
                self._finish(event["item"], event.get("output_index"))
            elif kind in _ENDS:
                self._end(kind.removeprefix("response."), event["response"])
        except (KeyError, TypeError, AttributeError, ValueError):
            name = event["type"] if str(event.get("type")) in EVENT_TYPES else "untyped"
            raise ProtocolError(f"The endpoint sent a malformed {name} event.") from None
        if self._observe:
            self._observe(event)
        return self.response is not None

    def feed_whole(self, response: Any) -> None:
        """An ordinary reply is the last event of a stream, alone."""
        if not as_mapping(response).keys() & {"output", "error"}:
            raise ProtocolError("The endpoint's answer is not a response. Check base_url.")
        self.feed({"type": "response.completed", "response": response})

    def listen(self, emit: Emit, observe: Callable[[Json], None] | None) -> None:
        """Emit what has arrived, and from now on what arrives."""
        self._emit, self._observe = emit, observe
        for block in self._blocks:
            if block.pieces:
                block.preview = None
                emit(block.event("".join(block.pieces)))

    def items(self) -> list[Native]:
        if any(block.pieces and not block.is_done for block in self._blocks):
            raise ProtocolError("The reply ended with an item still open, so it is unfinished.")
        return [block.item for block in self._blocks if block.is_done]

    def partial_items(self) -> list[Native]:
        """What was shown of a reply that broke off. Its calls are left out: they will never run."""
        items = []
        for block in self._blocks:
            if (text := "".join(block.pieces)) and block.item["type"] == "message":
                items.append(said(text))
            elif text and block.item["type"] == "reasoning":
                summary = [{"type": "summary_text", "text": text}]
                items.append({"type": "reasoning", "summary": summary})
        return items

    def _begin(self, item: Native, index: Any) -> _Block:
        self._blocks.append(block := _Block(item, len(self._blocks), index))
        self._open[item["type"], index] = block
        return block

    def _on_delta(self, owner: str, event: Json) -> None:
        piece, index = event["delta"], event.get("output_index")
        block = self._open.get((owner, index)) or self._begin({"type": owner}, index)
        if block.half_pair or not piece.isascii():
            piece, block.half_pair = hold_half_pair(block.half_pair + piece)
        if owner == "reasoning":
            part = event.get("summary_index"), event.get("content_index")
            piece = f"\n\n{piece}" if block.pieces and part != block.part else piece
            block.part = part
        if piece:
            self._show(block, piece)

    def _show(self, block: _Block, piece: str) -> None:
        block.pieces.append(piece)
        if self._emit:
            self._emit(block.event(piece))

    def _finish(self, given: Native, index: Any) -> None:
        item = checked_item(clean(given))
        # llama-server gives no index, and ends all the items at once.
        begun = [b for b in self._blocks if not b.is_done and b.item["type"] == item["type"]]
        begun.sort(key=lambda block: (_id(block.item) != _id(item), block.index != index))
        block = begun[0] if begun else self._begin(item, index)
        block.item, block.is_done = item, True
        shown, text = "".join(block.pieces), text_of(item)
        if len(text) > len(shown) and text.startswith(shown):
            self._show(block, text[len(shown) :])

    def _end(self, status: str, response: Json) -> None:
        """The last event repeats the items, which count only where the stream left one out."""
        output, done = response.get("output") or [], [b.item for b in self._blocks if b.is_done]
        if len(output) > len(done):
            ids = {_id(item) for item in done}
            for index, item in enumerate(output):
                if _id(item) not in ids:
                    self._finish(item, index)
        indices = {block.index for block in self._blocks}
        if len(indices) == len(self._blocks) and all(type(each) is int for each in indices):
            self._blocks.sort(key=lambda block: block.index)
        echoes = ("output", "instructions", "tools", "text")
        told = {k: v for k, v in response.items() if k not in echoes and v is not None}
        self.response = {"status": status} | clean(told)


def _id(item: Native) -> Any:
    return item.get("id") or item.get("call_id")
