"""The host's own records, as they are stored. Import checks a stranger's against these types.

Plugins keep keys of their own in the same mappings.
"""

from typing import Annotated, Any, Literal, NotRequired, Required, TypedDict

from msgspec import Meta

from turnkeep.core.messages import StopReason
from turnkeep.core.settings import Name
from turnkeep.util.jsonio import Json

TOOL_NAME = r"\A[a-zA-Z0-9_-]{1,128}\Z"
LEFT_OUT = "[Left out: the endpoint refused this content.]"
"""What is sent in place of an entry that a `leave_out` amendment names."""
NOT_RUN = "This call was not run."
"""What is sent for a call that has no result."""

_Count = Annotated[int, Meta(ge=0, le=2**53)]
_Amount = Annotated[float, Meta(ge=0, le=2**53)]

Hold = Literal["approval", "result", "order", "child"]
"""What a call waits for. With `order` it is behind another; with `child` its sub-agent waits."""


class UsageRecord(TypedDict, total=False):
    input_tokens: _Count | None
    output_tokens: _Count | None
    cache_read_tokens: _Count | None
    cache_write_tokens: _Count | None
    cache_write_5m_tokens: _Count | None
    cache_write_1h_tokens: _Count | None
    seconds: _Amount | None
    cost: _Amount | None


class EntryMeta(TypedDict, total=False):
    """Of any entry. A `system` has no more."""

    provider: str
    """In whose format its message is. Absent for the default provider."""
    request_id: str
    """Of the call that stored it: on a prompt, and on the first reply of a resume."""
    unbegun: str
    """The request id, on the prompt and the failure of a turn that was cancelled in the queue."""
    usage: UsageRecord | None
    turn_usage: UsageRecord
    session_usage: UsageRecord


class Fragment(TypedDict):
    text: Annotated[str, Meta(pattern=r"\S")]


class ToolSpec(TypedDict):
    name: Annotated[str, Meta(pattern=TOOL_NAME)]
    input_schema: Json
    description: NotRequired[str]
    strict: NotRequired[bool]
    native: NotRequired[Json]
    """The other keys of a definition in the provider's own format, such as its `type`."""


class SetupMeta(EntryMeta):
    """The system prompt and the tools, in force from this entry on."""

    system: list[Fragment]
    tools: list[ToolSpec]


class PromptMeta(EntryMeta, total=False):
    idempotency_key: str
    settings: str
    """With a key: a digest of the settings that shape the answer."""
    config: Json
    """The turn's own settings."""
    secrets: dict[str, str | None]
    """The secret settings that it was sent with, and the URL that each was for."""
    needs: list[str]
    """The options that it was sent with, and that cannot be stored."""
    order: str
    """The id under which the first caller remembers those."""
    instructions: str
    outside_tools: list[Json]


class NudgeMeta(EntryMeta, total=False):
    """A user message inside a turn. turnkeep wrote it, unless it is `steering`."""

    steering: bool
    carries_notes: bool


class ReplyMeta(EntryMeta, total=False):
    """A provider fills in the keys down to `response`, and the host the rest."""

    stop_reason: Required[StopReason]
    origin: Required[dict[str, str | None]]
    call_ids: list[Name]
    """An id for each call, unique on the branch."""
    continues: bool
    """The endpoint only paused, and goes on when it is asked again."""
    discarded: bool
    """The output is neither acted on nor sent back."""
    context_tokens: _Count | None
    context_window: _Count | None
    provider_request_id: str
    response: Json
    """What the endpoint said of the reply, such as its `id` and `model`."""
    waiting: dict[str, Hold]
    repeatable: list[str]
    """The calls that may run again after a crash."""
    invalid: bool
    """It was not valid structured output."""
    final: bool
    """It holds valid structured output, so its calls need no further reply."""


class CallMeta(EntryMeta):
    """Of a `started` entry: from here on, a call that had waited may have run."""

    call_id: Name
    input: NotRequired[Json]
    """The arguments, where a person or a hook changed them."""


class Ask(TypedDict):
    """A pending call of a sub-agent, under an id that is unique in the tree."""

    call_id: Name
    name: str
    input: Json
    waits_for: Literal["approval", "result"]


class HeldMeta(CallMeta):
    """A call waits, though it did not when its reply was stored."""

    hold: Hold
    asks: NotRequired[list[Ask]]


class ResultMeta(CallMeta, total=False):
    denied: bool
    notes: list[str]
    """What its tool told the model beside the result."""
    name: str
    position: _Count
    """Among the reply's calls. Results are stored as they end."""
    state: Json


class DecisionMeta(CallMeta):
    allow: bool
    reason: str | None
    parent: NotRequired[str]
    """The call whose sub-agent asked."""
    result: NotRequired[tuple[Any, bool]]
    """For that sub-agent: an outside result, and whether it is an error."""


class StoredError(TypedDict, total=False):
    message: Required[str]
    category: str
    retryable: bool
    status: int | None
    provider_request_id: str | None


class FailureMeta(EntryMeta):
    """The entry's message is the partial output, if there was any. It is never sent."""

    stop_reason: Literal["cancelled", "error"]
    error: NotRequired[StoredError]
    limit: NotRequired[bool]
    """The turn's time was up."""


class Amendment(EntryMeta, total=False):
    """A lasting change to what is sent. The host knows three types, and plugins add others.

    `summary` is below. `leave_out` names `entries`, and `withhold_media` their `assets` too.
    """

    type: Required[Name]
    notice: str
    made_at: str | None
    """The latest entry when it was made."""
    entries: list[str]
    assets: list[str]
    origin: dict[str, str | None]
    response: Json


class Summary(Amendment):
    through: str
    """The last entry that it stands for."""
    text: str
    task: NotRequired[str]
    """The prompt, if the cut is inside its turn."""
    outline: NotRequired[list[str]]
    """The few entries up to `through` that later requests still depend on."""
    skipped: NotRequired[_Count]
    """How many messages there are up to `through` besides those."""
    message: NotRequired[Json]
    """The native reply, if the endpoint itself wrote it."""


class Features(TypedDict, total=False):
    """What the host tells plugins of a request. Their own keys go beside these."""

    output_schema: Json
    context_tokens: int
    """An estimate of the request's size."""
    internal: bool
    """turnkeep asks for its own ends, as for a summary. The reply is not stored."""
    summarize: bool
    """The endpoint is to write a summary itself."""
    paced: bool
    """The host waits out rate limits, so they are raised at once."""
    shared: list[str]
    """The `cacheable` parts that other requests of the job have too."""
    on_cached: Any
    """To be called once other requests could read those from the cache."""


META: dict[str, Any] = {
    "setup": SetupMeta,
    "prompt": PromptMeta,
    "nudge": NudgeMeta,
    "system": EntryMeta,
    "reply": ReplyMeta,
    "result": ResultMeta,
    "decision": DecisionMeta,
    "started": CallMeta,
    "held": HeldMeta,
    "amendment": Amendment,
    "failure": FailureMeta,
}


def awaits_results(reply: ReplyMeta) -> bool:
    return bool(reply.get("call_ids")) and not reply.get("final")


def is_answer(reply: ReplyMeta) -> bool:
    """Whether the model has nothing more to say. Calls that were cut off ask for no round."""
    has_calls = reply["stop_reason"] == "tool_use" and awaits_results(reply)
    return not (has_calls or reply.get("continues"))


def is_cut_short(reply: ReplyMeta) -> bool:
    return reply["stop_reason"] in ("max_tokens", "context_window", "refusal")


def summary_prompt(summary: Json) -> str:
    """What a provider sends, as the user's words, in place of the entries that it stands for."""
    words = f"<summary of the conversation so far>\n{summary['text']}\n</summary>"
    if "task" in summary:
        return f"{words}\n\nYou are in the middle of this request:\n{summary['task']}"
    return words
