"""The two forms of an answer: a stream of events, or one message. `Reply` drives both alike."""

from turnkeep.util import jsonio
from turnkeep.util.jsonio import Json, dumps

_DELTA_FIELDS = {
    "text": ("text_delta", "text"),
    "thinking": ("thinking_delta", "thinking"),
    "tool_use": ("input_json_delta", "partial_json"),
}


def empty_message(message_id: str, model: str, estimated_tokens: int) -> Json:
    return {
        "id": message_id,
        "type": "message",
        "role": "assistant",
        "model": model,
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
        # An upstream gives its counts at the end. They overwrite these.
        "usage": {"input_tokens": estimated_tokens, "output_tokens": 0},
    }


def event(data: Json) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (data["type"].encode(), dumps(data))


class Events:
    """Appends server-sent events to a list that its owner empties."""

    def __init__(self, message: Json, frames: list[bytes]) -> None:
        self._frames = frames
        self._index = -1
        self._delta_start = b""
        self._kind = ""
        frames.append(event({"type": "message_start", "message": message}))

    @property
    def has_content(self) -> bool:
        return self._index >= 0

    def open(self, block: Json) -> None:
        self._index += 1
        self._kind = block["type"]
        self._add("content_block_start", index=self._index, content_block=block)
        if self._kind not in _DELTA_FIELDS:
            return
        # All of a delta but its text is the same throughout a block, so it is encoded once.
        kind, name = _DELTA_FIELDS[block["type"]]
        delta = {"type": kind, name: ""}
        empty = event({"type": "content_block_delta", "index": self._index, "delta": delta})
        self._delta_start = empty.removesuffix(b'""}}\n\n')

    def write(self, piece: str) -> None:
        if piece:
            self._frames.append(b"%b%b}}\n\n" % (self._delta_start, dumps(piece)))

    def close(self) -> None:
        if self._kind == "thinking":
            # Without this event, Vercel's SDK and opencode leave the block out of later requests.
            delta = {"type": "signature_delta", "signature": ""}
            self._add("content_block_delta", index=self._index, delta=delta)
        self._add("content_block_stop", index=self._index)

    def finish(self, stop_reason: str, stop_sequence: str | None, usage: Json) -> None:
        delta = {"stop_reason": stop_reason, "stop_sequence": stop_sequence}
        self._add("message_delta", delta=delta, usage=usage)
        self._add("message_stop")

    def _add(self, kind: str, **fields: object) -> None:
        self._frames.append(event({"type": kind, **fields}))


class Whole:
    """Fills in a message."""

    def __init__(self, message: Json) -> None:
        self._message = message
        message["content"] = []  # An attempt that failed may have left some.
        self._pieces: list[str] = []

    def open(self, block: Json) -> None:
        self._message["content"].append(dict(block))

    def write(self, piece: str) -> None:
        self._pieces.append(piece)

    def close(self) -> None:
        block, text = self._message["content"][-1], "".join(self._pieces)
        self._pieces.clear()
        if block["type"] == "tool_use":
            block["input"] = jsonio.clean(jsonio.loads(text))
        elif block["type"] in _DELTA_FIELDS:
            block[block["type"]] = text

    def finish(self, stop_reason: str, stop_sequence: str | None, usage: Json) -> None:
        self._message.update(stop_reason=stop_reason, stop_sequence=stop_sequence, usage=usage)
