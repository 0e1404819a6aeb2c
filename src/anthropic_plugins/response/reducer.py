"""Events in; partials and one native message out. No socket, clock or SDK type.

An ordinary response is fed as a `message_start` that holds the whole message, so it takes the
same path. Deltas collect in lists and are joined once.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from turnkeep.core.errors import ProtocolError
from turnkeep.core.events import Emit, TextEvent
from turnkeep.core.messages import Native
from turnkeep.core.plugins import Extension
from turnkeep.util.jsonio import Json, clean_text, hold_half_pair, loads

EVENT_TYPES = frozenset(
    {
        "message_start",
        "content_block_start",
        "content_block_delta",
        "content_block_stop",
        "message_delta",
        "message_stop",
    }
)
CALL_TYPES = ("tool_use", "server_tool_use", "mcp_tool_use")

Observers = Mapping[str, Sequence[Extension]]
"""By type of event or delta, the extensions that say what a reader should see of one."""

# The deltas that append, with the key that holds the piece.
_PIECE_KEYS = {
    "text_delta": "text",
    "thinking_delta": "thinking",
    "input_json_delta": "partial_json",
}
_GROWS_BY = {
    "text": "text_delta",
    "thinking": "thinking_delta",
    **dict.fromkeys(CALL_TYPES, "input_json_delta"),
}
_TEXT_KEYS = {
    "text": ("text",),
    "thinking": ("thinking", "signature"),
    **dict.fromkeys(CALL_TYPES, ("id", "name")),
}
_INPUT_COUNTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(slots=True)
class _Block:
    index: int
    native: Native
    grows_by: str | None
    pieces: list[str] = field(default_factory=list)
    half_pair: str = ""

    def mend(self, piece: str) -> str:
        piece, self.half_pair = hold_half_pair(self.half_pair + piece)
        return piece

    def assemble(self) -> tuple[Native, str | None]:
        """The block, and the text of a call's arguments if that is not a JSON object."""
        native, joined = dict(self.native), "".join(self.pieces) + self.half_pair
        if self.grows_by != "input_json_delta":
            if joined and self.grows_by:
                key = _PIECE_KEYS[self.grows_by]
                native[key] = (native.get(key) or "") + joined
            return native, None
        given = native.setdefault("input", {})
        try:
            arguments = loads(joined) if joined else given
        except ValueError:
            arguments = None
        if isinstance(arguments, dict):
            return native | {"input": arguments}, None
        text = joined or (given if isinstance(given, str) else json.dumps(given))
        return native | {"input": {}}, text


class Reducer:
    def __init__(
        self, emit: Emit | None = None, observers: Observers | None = None, state: Any = None
    ) -> None:
        self.fields: Json = {}
        """All that the message says of itself, such as `stop_reason` and `model`."""
        self.usage: Json | None = None
        self.stopped = False
        self._emit = emit
        self._observers = observers or {}
        self._state = state
        self._started = False
        self._blocks: list[_Block] = []
        self._open: dict[int, _Block] = {}

    @property
    def has_open_blocks(self) -> bool:
        return bool(self._open)

    @property
    def has_started(self) -> bool:
        return self._started

    @property
    def output_size(self) -> int:
        """In characters."""
        return sum(sum(map(len, block.pieces)) for block in self._blocks) or int(self.has_output)

    @property
    def has_output(self) -> bool:
        """Whether sending again could repeat something that was seen or done."""
        return any(
            any(block.pieces)
            or block.native["type"] not in ("text", "thinking")
            or block.native.get(block.native["type"])
            for block in self._blocks
        )

    def feed(self, event: Native) -> bool:
        """Returns whether the message is complete."""
        try:
            kind = event["type"]
            if kind != "content_block_delta":
                if kind not in EVENT_TYPES:
                    return self.stopped
                self._on_lifecycle(kind, event)
            else:
                block, delta = self._open[event["index"]], event["delta"]
                kind = delta["type"]
                if kind == block.grows_by:
                    piece = delta[_PIECE_KEYS[kind]]
                    if block.half_pair or (not piece.isascii() and _SURROGATE.search(piece)):
                        piece = delta[_PIECE_KEYS[kind]] = block.mend(piece)
                    block.pieces.append(piece)
                    if kind == "text_delta" and piece and self._emit:
                        self._emit(TextEvent(piece, block.index))
                elif self._on_other_delta(block, kind, delta):
                    return self.feed(event)
        except (KeyError, TypeError, AttributeError, ValueError):
            name = event.get("type") if str(event.get("type")) in EVENT_TYPES else "untyped"
            raise ProtocolError(
                f"The endpoint sent a malformed or misplaced {name} event."
            ) from None
        if kind in self._observers and self._emit:
            for observer in self._observers[kind]:
                for shown in observer.on_event(self._state, event):
                    self._emit(shown)
        return self.stopped

    def listen(self, emit: Emit, observers: Observers) -> None:
        """Emit what has arrived, and from now on what arrives."""
        again = Reducer(emit, observers, self._state)
        again._started = True
        for block in self._blocks:
            place = {"index": block.index}
            again.feed({"type": "content_block_start", **place, "content_block": block.native})
            if block.grows_by and any(block.pieces):
                delta = {"type": block.grows_by, _PIECE_KEYS[block.grows_by]: "".join(block.pieces)}
                again.feed({"type": "content_block_delta", **place, "delta": delta})
            if self._open.get(block.index) is not block:
                again.feed({"type": "content_block_stop", **place})
        self._emit, self._observers = emit, observers

    def content(self) -> tuple[list[Native], dict[int, str]]:
        """The blocks so far, and by position the arguments that could not be read."""
        blocks = self._blocks
        if len({block.index for block in blocks}) == len(blocks):
            blocks = sorted(blocks, key=lambda block: block.index)
        assembled = [block.assemble() for block in blocks]
        unreadable = {at: text for at, (_, text) in enumerate(assembled) if text is not None}
        return [native for native, _ in assembled], unreadable

    def _on_lifecycle(self, kind: Any, event: Native) -> None:
        if kind == "message_start":
            self._start_message(event["message"])
        elif not self._started:
            raise ValueError
        elif kind == "content_block_start":
            self._start_block(event["index"], event["content_block"])
        elif kind == "content_block_stop":
            self._stop_block(event["index"], event.get("incomplete"))
        elif kind == "message_delta":
            beside = {k: v for k, v in event.items() if k not in ("type", "delta")}
            self._update({**beside, **(event.get("delta") or {})})
        elif kind == "message_stop":
            self.stopped = True

    def _start_message(self, message: Native) -> None:
        if self._blocks or (self._started and message.get("id") != self.fields.get("id")):
            raise ProtocolError("The endpoint began a second message inside the first.")
        self._started = True
        self._update({k: v for k, v in message.items() if k not in ("type", "role", "content")})
        content = message.get("content") or []
        blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
        for index, block in enumerate(blocks):
            self.feed({"type": "content_block_start", "index": index, "content_block": block})
            self.feed({"type": "content_block_stop", "index": index})

    def _start_block(self, index: int, native: Native) -> None:
        if index in self._open:
            raise ProtocolError(f"The endpoint began a second block at index {index}.")
        kind = native["type"]
        # Later code relies on these being text.
        texts = [kind, *(native[k] for k in _TEXT_KEYS.get(kind, ()) if native.get(k) is not None)]
        if not isinstance(index, int) or not all(isinstance(text, str) for text in texts):
            raise TypeError
        self._open[index] = block = _Block(index, dict(native), _GROWS_BY.get(kind))
        self._blocks.append(block)
        if kind == "fallback":
            self.fields["model"] = native["to"]["model"]
        elif kind == "text" and native.get("text") and self._emit:
            self._emit(TextEvent(clean_text(native["text"]), index))

    def _stop_block(self, index: int, incomplete: object) -> None:
        block = self._open.pop(index, None)
        if block is None and all(each.index != index for each in self._blocks):
            raise KeyError
        if block and incomplete:
            self._blocks = [each for each in self._blocks if each is not block]
            self.fields.setdefault("incomplete_content", []).append(block.assemble()[0])

    def _on_other_delta(self, block: _Block, kind: str, delta: Native) -> bool:
        """Returns whether the delta showed how a block of an unknown type grows."""
        native = block.native
        if kind in _PIECE_KEYS:
            if block.grows_by or not isinstance(native.get(_PIECE_KEYS[kind]) or "", str):
                raise ValueError
            block.grows_by = kind
            return True
        if kind in EVENT_TYPES:
            raise ValueError
        if kind == "signature_delta":
            native["signature"] = clean_text(delta["signature"])
        elif kind == "citations_delta":
            native["citations"] = native.get("citations") or []
            native["citations"].append(delta["citation"])
        elif kind == "compaction_delta":
            native.update({key: value for key, value in delta.items() if key != "type"})
        else:
            # How it applies is unknown, so it is kept beside the message.
            self.fields.setdefault("unknown_deltas", []).append({"index": block.index, **delta})
        return False

    def _update(self, fields: Json) -> None:
        # Counts are cumulative, and a null in a later event means "no news", not "none".
        known = {name: value for name, value in fields.items() if value is not None}
        if isinstance(usage := known.pop("usage", None), dict):
            news = {name: count for name, count in usage.items() if count is not None}
            # No prompt is empty, so zeros all round mean "not given" too.
            if self.usage and not any(news.get(name) for name in _INPUT_COUNTS):
                news = {
                    k: v for k, v in news.items() if k not in (*_INPUT_COUNTS, "cache_creation")
                }
            self.usage = (self.usage or {}) | news
        self.fields |= known
