"""What the scripted server answers: a message, and the fault to inject into it, if any."""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from turnkeep.util.jsonio import Json

Fault = Literal["cut", "drop", "stall", "error", "bad_frame"]
Cutter = Callable[[str], Sequence[str]]


def text(words: str) -> Json:
    return {"type": "text", "text": words}


def thinking(words: str, signature: str | None = None) -> Json:
    """The server signs it, unless a signature is given."""
    return {"type": "thinking", "thinking": words, "signature": signature}


def redacted_thinking(data: str | None = None) -> Json:
    """The server makes data that it can verify, unless some is given."""
    return {"type": "redacted_thinking", "data": data}


def tool_use(name: str, arguments: Json | str | None = None, *, id: str | None = None) -> Json:
    """Arguments given as a string are streamed as they are, sound or not."""
    call_id = f"toolu_{os.urandom(8).hex()}" if id is None else id
    given = {} if arguments is None else arguments
    return {"type": "tool_use", "id": call_id, "name": name, "input": given}


@dataclass(frozen=True)
class Script:
    """One reply. In a stream, `fault` strikes just before the event that `at` names or numbers.

    `cut` ends the body cleanly, `drop` breaks the connection, `stall` goes silent until the client
    hangs up, `error` sends an overloaded_error event, and `bad_frame` sends one that is not JSON.
    """

    blocks: Sequence[Json | str] | Json = ()
    stop_reason: str | None = None
    usage: Json | None = field(default_factory=lambda: {"input_tokens": 10, "output_tokens": 5})
    fields: Json = field(default_factory=dict)
    """More fields of the message, such as `stop_details`."""
    fault: Fault | None = None
    at: str | int = -1
    header_delay: float = 0
    """Seconds before the headers. The wait ends early if the client hangs up."""
    delta_delay: float = 0
    delta_size: int = 8

    def __post_init__(self) -> None:
        if self.fault not in (None, *get_args(Fault)):
            raise ValueError(f"{self.fault!r} is no fault. Choose from {get_args(Fault)}.")
        if self.delta_size < 1:
            raise ValueError("delta_size is 1 or more.")

    def message(self, model: str) -> Json:
        blocks = [self.blocks] if isinstance(self.blocks, str | dict) else self.blocks
        content = [text(block) if isinstance(block, str) else dict(block) for block in blocks]
        has_calls = any(block["type"] == "tool_use" for block in content)
        return {
            "id": f"msg_{os.urandom(8).hex()}",
            "type": "message",
            "role": "assistant",
            "model": model,
            "content": content,
            "stop_reason": self.stop_reason or ("tool_use" if has_calls else "end_turn"),
            **({"usage": self.usage} if self.usage else {}),
            **self.fields,
        }

    def cut(self, whole: str) -> list[str]:
        return [whole[at : at + self.delta_size] for at in range(0, len(whole), self.delta_size)]


@dataclass(frozen=True)
class Raw:
    """A response, byte for byte. A body that is neither text nor bytes is sent as JSON."""

    body: Any
    status: int = 200
    content_type: str = "application/json"
    headers: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def error(
        cls, status: int, kind: str, message: str, headers: Mapping[str, str] | None = None
    ) -> "Raw":
        body = {"type": "error", "error": {"type": kind, "message": message}}
        return cls(body, status, headers=headers or {})

    @classmethod
    def events(cls, events: Sequence[Json]) -> "Raw":
        return cls(b"".join(map(frame, events)), content_type="text/event-stream")

    def data(self) -> bytes:
        if isinstance(self.body, bytes):
            return self.body
        return (self.body if isinstance(self.body, str) else json.dumps(self.body)).encode()


def frame(event: Json) -> bytes:
    return f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode()


def stream_events(message: Json, cut: Cutter = lambda whole: [whole]) -> Iterator[Json]:
    """The events of a stream that carries the message, with `cut` making its deltas."""
    ending = {key: value for key, value in message.items() if key.startswith("stop_")}
    first, last = {}, {}
    if usage := message.get("usage"):
        first = {"usage": usage | {"output_tokens": 1}}
        last = {"usage": {"output_tokens": usage.get("output_tokens")}}
    yield {
        "type": "message_start",
        "message": message | dict.fromkeys(ending) | {"content": []} | first,
    }
    for index, block in enumerate(message["content"]):
        start, deltas = _opened(block, cut)
        yield {"type": "content_block_start", "index": index, "content_block": start}
        for delta in deltas:
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    yield {"type": "message_delta", "delta": ending, **last}
    yield {"type": "message_stop"}


def _opened(block: Json, cut: Cutter) -> tuple[Json, list[Json]]:
    match block:
        case {"type": "text", "text": words}:
            deltas = [{"type": "text_delta", "text": piece} for piece in cut(words)]
            if cited := block.get("citations"):
                deltas += [{"type": "citations_delta", "citation": each} for each in cited]
            return block | {"text": ""} | ({"citations": []} if cited else {}), deltas
        case {"type": "thinking", "thinking": words}:
            deltas = [{"type": "thinking_delta", "thinking": piece} for piece in cut(words)]
            if signature := block.get("signature"):
                deltas.append({"type": "signature_delta", "signature": signature})
            return block | {"thinking": ""} | ({"signature": ""} if signature else {}), deltas
        case {"type": "tool_use" | "server_tool_use" | "mcp_tool_use", "input": given}:
            if not isinstance(given, str):
                given = json.dumps(given, ensure_ascii=False) if given else ""
            pieces = cut(given) or [""]
            deltas = [{"type": "input_json_delta", "partial_json": piece} for piece in pieces]
            return block | {"input": {}}, deltas
    return block, []
