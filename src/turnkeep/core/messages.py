"""Core messages: the view of a conversation that is the same for every provider."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypedDict, TypeVar, cast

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


class Message(TypedDict):
    """`content` is text, except that a tool's result may be a list of native blocks."""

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


T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Reply(Generic[T]):
    """A whole turn: `text` is its final answer, and `messages` is all that it added."""

    text: str
    reasoning: str
    stop_reason: StopReason
    usage: Usage
    messages: list[Message] = field(repr=False)
    output: T = cast(Any, None)  # noqa: RUF009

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


def as_text(content: Any) -> str:
    """A message's content. What is not text, such as an image, is shown by its type."""
    if isinstance(content, str):
        return content
    return "\n".join(map(_part_as_text, content))


def _part_as_text(part: Json) -> str:
    inner = part.get("text") or part.get("content")
    return as_text(inner) if inner and isinstance(inner, str | list) else f"[{part.get('type')}]"
