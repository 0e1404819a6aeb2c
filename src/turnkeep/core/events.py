"""What a turn tells its reader while it runs. Narrow an `Event` by its `type`."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Generic, Literal

from turnkeep.core.messages import Out, Reply
from turnkeep.util.jsonio import Json


@dataclass(slots=True)
class _Event:
    type: ClassVar[str]

    def to_dict(self) -> Json:
        shown = {each.name: getattr(self, each.name) for each in fields(self) if each.repr}
        return {"type": self.type, **shown}


@dataclass(slots=True)
class TextEvent(_Event):
    """The next piece of the model's answer."""

    type: ClassVar[Literal["text"]] = "text"
    text: str


@dataclass(slots=True)
class ReasoningEvent(_Event):
    """The next piece of the model's thinking."""

    type: ClassVar[Literal["reasoning"]] = "reasoning"
    text: str


@dataclass(slots=True)
class ToolInputEvent(_Event):
    """The next piece of a call's arguments, as JSON text."""

    type: ClassVar[Literal["tool_input"]] = "tool_input"
    call_id: str
    name: str
    text: str
    preview: Callable[[int], Json] = field(repr=False, compare=False)
    """Parses the first so many characters of the arguments."""
    length: int = field(repr=False, compare=False)

    @property
    def input(self) -> Json:
        """The arguments so far, for display. They are parsed only when asked for."""
        return self.preview(self.length)

    def to_dict(self) -> Json:
        return {**_Event.to_dict(self), "input": self.input}


@dataclass(slots=True)
class ToolCallEvent(_Event):
    """A call, complete and stored."""

    type: ClassVar[Literal["tool_call"]] = "tool_call"
    call_id: str
    name: str
    input: Json


@dataclass(slots=True)
class ToolResultEvent(_Event):
    """A call's result, stored."""

    type: ClassVar[Literal["tool_result"]] = "tool_result"
    call_id: str
    name: str
    input: Json
    content: Any
    is_error: bool


@dataclass(slots=True)
class NoticeEvent(_Event):
    """Something that turnkeep did or saw and a person should know, such as a retry."""

    type: ClassVar[Literal["notice"]] = "notice"
    kind: str
    text: str
    details: Json = field(default_factory=dict)


@dataclass(slots=True)
class DiscardEvent(_Event):
    """What this round has streamed is void, and the model is asked again."""

    type: ClassVar[Literal["discard"]] = "discard"


@dataclass(slots=True)
class DoneEvent(_Event, Generic[Out]):
    """The last event of a turn that did not raise."""

    type: ClassVar[Literal["done"]] = "done"
    reply: Reply[Out]

    def to_dict(self) -> Json:
        return {"type": self.type, "reply": self.reply.to_dict()}


Partial = (
    TextEvent
    | ReasoningEvent
    | ToolInputEvent
    | ToolCallEvent
    | ToolResultEvent
    | NoticeEvent
    | DiscardEvent
)
Event = Partial | DoneEvent
Emit = Callable[[Event], object]
