"""What a tool returned or raised, as the result that is stored and sent."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from turnkeep.agent.tools import ToolError
from turnkeep.core.attachments import Attachment, RemoteFile, load_redacted
from turnkeep.core.config import Config
from turnkeep.core.jsonio import clean, clean_text, dumps
from turnkeep.core.limits import MAX_TOOL_RESULT_BYTES, MIB
from turnkeep.core.plugins import Provider
from turnkeep.core.secrets import redact_content

UNKNOWN = (
    "The call was interrupted, and its outcome is unknown: it may or may not have taken effect. "
    "Check before you repeat it."
)
NOT_RUN = "The turn was interrupted before this call started. It did not run."
SUPERSEDED = "Denied: the user sent a new message instead. The call did not run."
NEVER_ANSWERED = "No result came for this call before the user sent a new message."
NEWLY_HELD = "It now needs approval. Call it again."
TOOLS_OFF = "Tools are switched off for this turn. The call did not run."
_ATTACHABLE = (bytes, bytearray, memoryview, Attachment, RemoteFile)


class Outcome(NamedTuple):
    value: Any
    is_error: bool = False
    attachments: Sequence[Attachment] = ()


def failed(words: str) -> Outcome:
    return Outcome(words, is_error=True)


def denied(reason: str | None) -> Outcome:
    return failed(f"The user denied this call, and it did not run. {reason or ''}".strip())


def describe(error: BaseException) -> str:
    """The type and the message. A traceback would cost tokens and show the program's insides."""
    if isinstance(error, BaseExceptionGroup):  # Its own message only counts them.
        return "; ".join(map(describe, error.exceptions))
    try:
        message = str(error).strip()
    except Exception:
        message = ""
    if isinstance(error, ToolError) and message:
        return message
    return f"{type(error).__name__}: {message}" if message else type(error).__name__


def final_form(outcome: Outcome, provider: Provider, config: Config) -> Outcome:
    """Text or native blocks, clean, within the limits and free of credentials."""
    try:
        value, attachments = _take_attachments(outcome.value, config)
        return Outcome(_content(value, provider, config), outcome.is_error, attachments)
    except Exception as error:  # Writing a value down runs its own code.
        words = f"The tool ran, but its result cannot be sent: {describe(error)}"
        return failed(_fit(words, config["max_tool_output"], config))


def _take_attachments(value: Any, config: Config) -> tuple[Any, list[Attachment]]:
    """Bytes and Attachment objects, alone or in a list with text. A path is only ever text."""
    parts = value if isinstance(value, list | tuple) else [value]
    attached = [
        load_redacted(part, config.secrets) for part in parts if isinstance(part, _ATTACHABLE)
    ]
    rest = [part for part in parts if not isinstance(part, _ATTACHABLE)]
    if not attached:
        return value, []
    return "\n".join(rest) if all(isinstance(part, str) for part in rest) else rest, attached


def _content(value: Any, provider: Provider, config: Config) -> Any:
    room = config["max_tool_output"]
    if isinstance(value, str):
        return _fit(value, room, config)
    if not provider.is_content(value):
        from pydantic_core import to_jsonable_python

        return _fit(json.dumps(to_jsonable_python(value), ensure_ascii=False), room, config)
    blocks = redact_content(clean(value if isinstance(value, list) else [value]), config.secrets)
    for block in blocks:
        if "text" in block:
            block["text"] = _fit(block["text"], room, config)
            room = max(0, room - len(block["text"]))
    if len(dumps(blocks)) > MAX_TOOL_RESULT_BYTES:
        raise ValueError(f"it is larger than {MAX_TOOL_RESULT_BYTES // MIB} MiB")
    return blocks


def _fit(text: str, room: int, config: Config) -> str:
    """Keep both ends: a log's verdict is usually its last line."""
    text = redact_content(text, config.secrets)
    if (excess := len(text) - min(room, MAX_TOOL_RESULT_BYTES // 4)) > 0:
        start = (len(text) - excess) * 3 // 4
        text = (
            f"{text[:start]}\n[truncated: {excess:,} characters left out]\n{text[start + excess :]}"
        )
    return clean_text(text)
