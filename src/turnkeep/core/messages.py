"""Core messages: the view of a conversation that is the same for every provider."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, NotRequired, Required, TypedDict, cast

from typing_extensions import TypeVar

from turnkeep.core.usage import Usage
from turnkeep.util.jsonio import Json

Native = Json
"""A message or a block in the provider's own format."""

OUTPUT_TOOL = "final_answer"
"""The tool through which a model gives structured output, where it has no better way."""

StopReason = Literal[
    "end_turn",
    "tool_use",
    "max_tokens",
    "stop_sequence",
    "refusal",
    "context_window",
    "approval",
    "other",
]


class CallView(TypedDict):
    id: str
    name: str
    input: Json
    error: NotRequired[str]
    """Why its arguments could not be read."""


class Asset(TypedDict):
    id: str
    type: str
    name: str | None
    media_type: str | None
    size: int | None
    url: NotRequired[str | None]


class Metadata(TypedDict, total=False):
    """What is known of a message. Plugins add keys of their own."""

    entry: Required[str]
    """The id of its stored entry."""
    native_indices: Required[list[int]]
    """Its places in `native_messages`."""
    set_aside: bool
    """Its turn failed or was rewound."""
    stop_reason: str
    raw_stop_reason: str
    """In the endpoint's words. There may also be `stop_sequence` and `stop_details`."""
    model: Any
    origin: Json
    """The endpoint that it came from."""
    context_window: int | None
    reasoning: str
    """Its thinking. `reasoning_details` says which blocks are `signed` or `redacted`."""
    tool_calls: list[CallView]
    """Each has `id`, `name` and `input`."""
    citations: list[Json]
    server_calls: list[Json]
    usage: Json
    turn_usage: Json
    """The total up to this reply, as `session_usage` is."""
    session_usage: Json
    usage_line: str
    partial: bool
    """The reply broke off. Its `stop_reason` is `cancelled` or `error`."""
    error: Json
    continues: bool
    """The endpoint only paused."""
    discarded: bool
    """Its output is neither acted on nor sent back."""
    summary: str
    """A summary that the endpoint wrote within this reply."""
    nudge: bool
    """turnkeep wrote it, to ask again for valid output or to warn of repeated calls."""
    steering: bool
    """It was steered into a running turn."""
    request_id: str
    """The turn that this prompt began."""
    denied: bool
    input: Json
    """The arguments that the tool ran with, if a person or a hook changed them."""
    response_id: Any
    provider_request_id: str | None
    tool_call_id: str
    name: str | None
    is_error: bool
    attachments: list[Asset]


class Message(TypedDict):
    """`content` is text. A tool's may be a list of parts, each with a `type` and perhaps `text`."""

    role: Literal["user", "assistant", "tool", "system"]
    content: Any
    metadata: Metadata


class Draft(TypedDict):
    """A core message in a plugin's hands, where any key may be added."""

    role: str
    content: Any
    metadata: Json


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A call that the model made. `waits_for` says why it is pending, if it is."""

    call_id: str
    name: str
    input: Json
    waits_for: Literal["approval", "result"] | None = None


Out = TypeVar("Out", default=Any)
"""The type of a turn's structured output."""


@dataclass(frozen=True, slots=True)
class Reply(Generic[Out]):
    """A whole turn: `text` is its final answer, and `messages` is all that it added."""

    text: str
    reasoning: str
    """All the thinking of the turn."""
    stop_reason: StopReason
    """`tool_use` means a limit between rounds, or a call that waits for a result. `approval`
    means a pause. A reply that `max_seconds` cut short has `other`."""
    usage: Usage
    messages: list[Message] = field(repr=False)
    output: Out = cast(Any, None)  # noqa: RUF009
    """The value of structured output, or None."""

    @property
    def citations(self) -> list[Json]:
        """What the turn's answers cite: each has `title`, `url`, `cited_text` and the rest."""
        return [each for m in self.messages for each in m["metadata"].get("citations", ())]

    def to_dict(self) -> Json:
        from pydantic_core import to_jsonable_python

        output = {} if self.output is None else {"output": to_jsonable_python(self.output)}
        return {
            "text": self.text,
            "reasoning": self.reasoning,
            "stop_reason": self.stop_reason,
            "usage": self.usage.to_dict(),
            "messages": self.messages,
            **output,
        }


def unique_call_ids(given: Iterable[str], taken: Collection[str]) -> list[str]:
    """The ids, with a number added to each that is empty or was used before."""
    chosen: dict[str, None] = {}
    for original in given:
        candidate, number = original, len(taken) + len(chosen)
        while not candidate or candidate in taken or candidate in chosen:
            number += 1
            candidate = f"{original or 'call'}_{number}"
        chosen[candidate] = None
    return list(chosen)


def as_text(content: Any, *, named: bool = True) -> str:
    """A message's content. A part with no text, such as an image, is `named` by its type."""
    if isinstance(content, str):
        return content
    return "\n".join(filter(None, (_part_as_text(part, named) for part in content)))


def _part_as_text(part: Json, named: bool) -> str:
    if (inner := part.get("text") or part.get("content")) and isinstance(inner, str | list):
        return as_text(inner, named=named)
    return f"[{part.get('type')}]" if named else ""
