"""What the host relies on in an entry's `meta` and in its view. Other keys are the plugins'."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from turnkeep.core.history import Kind
from turnkeep.core.messages import StopReason
from turnkeep.tools.tool import LEGAL_NAME
from turnkeep.util.jsonio import Json

# A field with one of these defaults may be absent, but not null.
_ABSENT: Any = None

_Count = Annotated[int, Meta(ge=0, le=2**53)]
_Name = Annotated[str, Meta(min_length=1)]
_Amount = Annotated[float, Meta(ge=0, le=2**53)]


class _Usage(Struct):
    input_tokens: _Count | None = None
    output_tokens: _Count | None = None
    cache_read_tokens: _Count | None = None
    cache_write_tokens: _Count | None = None
    cache_write_5m_tokens: _Count | None = None
    cache_write_1h_tokens: _Count | None = None
    seconds: _Amount | None = None
    cost: _Amount | None = None


class _Meta(Struct, kw_only=True):
    """These are read from entries of any kind."""

    usage: _Usage | None = None
    turn_usage: _Usage = _ABSENT
    session_usage: _Usage = _ABSENT
    origin: dict[str, str | None] = _ABSENT
    response: Json = _ABSENT
    position: _Count = _ABSENT
    call_id: _Name = _ABSENT
    context_tokens: _Count | None = None
    context_window: _Count | None = None
    request_bytes: _Count = _ABSENT
    idempotency_key: str = _ABSENT
    config: Json = _ABSENT
    state: Json = _ABSENT
    needs: list[str] = _ABSENT


class _Fragment(Struct):
    text: Annotated[str, Meta(pattern=r"\S")]


class _Tool(Struct, forbid_unknown_fields=True):
    """No other key, so that a file cannot declare a tool that the endpoint itself would run."""

    name: Annotated[str, Meta(pattern=rf"\A{LEGAL_NAME.pattern}\Z")]
    input_schema: Json
    description: str = _ABSENT
    strict: bool = _ABSENT


class _Setup(_Meta, kw_only=True):
    system: list[_Fragment]
    tools: list[_Tool]


class _Reply(_Meta, kw_only=True):
    stop_reason: StopReason
    origin: dict[str, str | None]
    call_ids: list[_Name] = _ABSENT
    waiting: dict[str, Literal["approval", "result", "order"]] = _ABSENT


class _OfCall(_Meta, kw_only=True):
    call_id: _Name


class _Decision(_OfCall, kw_only=True):
    allow: bool
    reason: str | None


class _Amendment(_Meta, kw_only=True):
    type: _Name
    entries: list[str] = _ABSENT


class Summary(Struct):
    through: str
    made_at: str
    text: str
    task: str = _ABSENT


class _Error(Struct):
    message: str


class _Failure(_Meta, kw_only=True):
    stop_reason: Literal["cancelled", "error"]
    error: _Error = _ABSENT


META: dict[Kind, type] = {
    "setup": _Setup,
    "prompt": _Meta,
    "nudge": _Meta,
    "system": _Meta,
    "reply": _Reply,
    "result": _OfCall,
    "decision": _Decision,
    "started": _OfCall,
    "amendment": _Amendment,
    "failure": _Failure,
}


class _Call(Struct):
    id: str
    name: str
    input: Json


class _Attachment(Struct):
    id: str
    type: str
    name: str | None
    media_type: str | None
    size: _Count | None


class Shown(Struct):
    """The metadata of a core message, as far as front ends read it."""

    name: str | None = None
    reasoning: str = _ABSENT
    error: _Error = _ABSENT
    tool_calls: list[_Call] = _ABSENT
    attachments: list[_Attachment] = _ABSENT
