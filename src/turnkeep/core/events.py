"""What a turn tells its readers while it runs. Narrow an `Event` by its `type`."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Generic, Literal

from turnkeep.core.messages import Out, Reply
from turnkeep.core.usage import Usage
from turnkeep.util.jsonio import Json, clean_text

NoticeKind = Literal[
    "retry",
    "recovery",
    "compaction",
    "limit",
    "setting",
    "setup",
    "cache",
    "model",
    "attachment",
    "media",
    "server_tool",
    "refusal",
    "fallback",
    "progress",
    "steering",
]

# Up to this length a preview is always exact. Past it, it is renewed once the text has grown by
# an eighth, which keeps a reader that looks at every delta linear.
_EXACT_PREVIEW = 2048


@dataclass(slots=True)
class _Event:
    type: ClassVar[str]
    round: int = field(default=0, kw_only=True, compare=False)
    """Counted from 1 within the turn. It is 0 before the first request."""

    def to_dict(self) -> Json:
        shown = {each.name: getattr(self, each.name) for each in fields(self) if each.repr}
        nested = {k: v.to_dict() for k, v in shown.items() if isinstance(v, _Event | Reply | Usage)}
        return {"type": self.type, **shown, **nested}


@dataclass(slots=True)
class RoundStartEvent(_Event):
    """A request to the model begins."""

    type: ClassVar[Literal["round_start"]] = "round_start"


@dataclass(slots=True)
class TextEvent(_Event):
    """The next piece of the model's answer."""

    type: ClassVar[Literal["text"]] = "text"
    text: str
    block: int = field(default=0, compare=False)
    """The place of its block within the reply."""


@dataclass(slots=True)
class ReasoningEvent(_Event):
    """The next piece of the model's thinking."""

    type: ClassVar[Literal["reasoning"]] = "reasoning"
    text: str
    block: int = field(default=0, compare=False)


@dataclass(slots=True)
class ToolInputEvent(_Event):
    """The next piece of a call's arguments, as JSON text."""

    type: ClassVar[Literal["tool_input"]] = "tool_input"
    call_id: str
    name: str
    text: str
    preview: Callable[[int], Any] = field(repr=False, compare=False)
    """Parses the first so many characters of the arguments."""
    length: int = field(repr=False, compare=False)

    @property
    def input(self) -> Json:
        """The arguments so far, for display. They are parsed only when asked for."""
        return parsed if isinstance(parsed := self.preview(self.length), dict) else {}

    def to_dict(self) -> Json:
        return {**_Event.to_dict(self), "input": self.input}


@dataclass(slots=True)
class OutputEvent(_Event):
    """The structured answer so far, as plain data."""

    type: ClassVar[Literal["output"]] = "output"
    value: Any


@dataclass(slots=True)
class RoundEndEvent(_Event):
    """The reply is stored. Its calls follow."""

    type: ClassVar[Literal["round_end"]] = "round_end"
    usage: Usage
    stop_reason: str


@dataclass(slots=True)
class ToolCallEvent(_Event):
    """A call, complete and stored."""

    type: ClassVar[Literal["tool_call"]] = "tool_call"
    call_id: str
    name: str
    input: Json


@dataclass(slots=True)
class ApprovalEvent(_Event):
    """A call waits for a decision."""

    type: ClassVar[Literal["approval"]] = "approval"
    call_id: str
    name: str
    input: Json


@dataclass(slots=True)
class ProgressEvent(_Event):
    """What a running tool gave to `context.emit`."""

    type: ClassVar[Literal["progress"]] = "progress"
    call_id: str
    data: Any


@dataclass(slots=True)
class SubagentEvent(_Event):
    """An event of the sub-agent that this call runs."""

    type: ClassVar[Literal["subagent"]] = "subagent"
    call_id: str
    event: "Event"


@dataclass(slots=True)
class ToolResultEvent(_Event):
    """A call's result, stored."""

    type: ClassVar[Literal["tool_result"]] = "tool_result"
    call_id: str
    name: str
    input: Json
    content: Any
    is_error: bool
    denied: bool = False


@dataclass(slots=True)
class NoticeEvent(_Event):
    """Something that turnkeep did or saw and a person should know. By `kind`:

    - `retry`: a request failed, and is tried again.
    - `recovery`: the request is changed so that the endpoint takes it.
    - `compaction`: old turns are being summarized, or that failed.
    - `limit`: the turn stopped at a limit.
    - `setting`: this model or endpoint cannot meet a setting.
    - `setup`: a new system prompt or new tools replace the old prefix.
    - `cache`: the request missed the prompt cache.
    - `model`: the server answers with another model than was named.
    - `attachment`: one was shrunk, or its encoding was guessed.
    - `media`: stored media is left out, since the endpoint cannot take it.
    - `server_tool`: a server tool's call started or ended.
    - `refusal`, `fallback`: the model declined, or another took over.
    - `steering`: steered words, in `details["text"]`, go to the model now.
    - `progress`: the local model is being fetched or loaded.
    """

    type: ClassVar[Literal["notice"]] = "notice"
    kind: NoticeKind
    text: str
    details: Json = field(default_factory=dict)


@dataclass(slots=True)
class DiscardEvent(_Event):
    """What this round has streamed is void."""

    type: ClassVar[Literal["discard"]] = "discard"


@dataclass(slots=True)
class DoneEvent(_Event, Generic[Out]):
    """The last event of a turn that did not raise."""

    type: ClassVar[Literal["done"]] = "done"
    reply: Reply[Out]

    @classmethod
    def of(cls, reply: Reply[Out]) -> "DoneEvent[Out]":
        replies = (m for m in reply.messages if m["role"] == "assistant")
        return cls(reply, round=sum("partial" not in each["metadata"] for each in replies))


Partial = (
    RoundStartEvent
    | TextEvent
    | ReasoningEvent
    | ToolInputEvent
    | OutputEvent
    | RoundEndEvent
    | ToolCallEvent
    | ApprovalEvent
    | ProgressEvent
    | SubagentEvent
    | ToolResultEvent
    | NoticeEvent
    | DiscardEvent
)
Event = Partial | DoneEvent
Emit = Callable[[Event], object]


class JsonPreview:
    """JSON text as it arrives. Called with a length, it parses that much of it."""

    def __init__(self, call_id: str | None = None, name: str | None = None) -> None:
        self.call_id, self.name = clean_text(call_id or ""), clean_text(name or "")
        self.length = self._parsed_length = 0
        self._pieces: list[str] = []
        self._parsed: Any = None

    def add(self, piece: str) -> ToolInputEvent:
        """A piece that is not empty."""
        self._pieces.append(piece)
        self.length += len(piece)
        return ToolInputEvent(self.call_id, self.name, piece, self, self.length)

    def __call__(self, length: int) -> Any:
        import jiter

        if length <= _EXACT_PREVIEW or length > self._parsed_length * 9 // 8:
            self._parsed_length = length
            with suppress(ValueError):
                text = "".join(self._pieces[:length])[:length].encode()
                self._parsed = jiter.from_json(text, partial_mode="trailing-strings")
        return self._parsed
