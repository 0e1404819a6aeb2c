"""What a tool returned or raised, as the result that is stored and sent."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from turnkeep.core.attachments import Attachment, RemoteFile, load
from turnkeep.core.config import Config
from turnkeep.core.plugins import Provider
from turnkeep.core.secrets import Secret, redact_content
from turnkeep.tools.tool import ToolError
from turnkeep.tools.values import Collector
from turnkeep.util.decoding import NotText, decode
from turnkeep.util.jsonio import clean, clean_text, dumps
from turnkeep.util.limits import MAX_TOOL_RESULT_BYTES, MIB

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
_MAX_ATTACHMENTS = 100
_MAX_NOTES = 10_000  # Characters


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


class Fitter:
    """Makes one result text or native blocks: clean, within the limits and free of credentials."""

    def __init__(
        self,
        provider: Provider,
        config: Config,
        secrets: Sequence[Secret],
        is_cancelled: Callable[[], bool] = bool,
    ) -> None:
        self._provider = provider
        self._secrets = secrets
        self._room: int = min(config["max_tool_output"], MAX_TOOL_RESULT_BYTES // 4)
        self._collector = Collector(is_cancelled)

    def fit(self, outcome: Outcome) -> Outcome:
        room = self._room
        try:
            value, attached = _take_attachments(outcome.value)
            content = self._content(value)
            attachments = [self._attachment(load(each)) for each in attached]
            _check_size(sum(len(each.data or b"") for each in attachments))
            return Outcome(content, outcome.is_error, attachments)
        except Exception as error:  # Writing a value down runs its own code.
            self._room = room
            return failed(
                self._cut(f"The tool ran, but its result cannot be sent: {describe(error)}")
            )

    def _content(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._cut(value)
        if not self._provider.is_content(value):
            return self._cut(self._collector.as_json(value))
        blocks = redact_content(clean(value if isinstance(value, list) else [value]), self._secrets)
        room = self._room
        self._provider.cut_content(blocks, self._cut)
        if -self._room > max(room, _MAX_NOTES):  # So many blocks that the notes of cuts flood it.
            self._room = room
            return self._cut(self._collector.as_json(value))
        _check_size(len(dumps(blocks)))
        return blocks

    def _attachment(self, attachment: Attachment) -> Attachment:
        try:
            text, encoding = decode(attachment.data or b"\0")
        except NotText:
            return attachment
        if text.startswith("%PDF-") or (fitted := self._cut(text)) == text:
            return attachment
        return replace(attachment, data=fitted.encode(encoding))

    def _cut(self, text: str) -> str:
        """Keep both ends: a log's verdict is usually its last line."""
        text = redact_content(text, self._secrets)
        if (excess := len(text) - max(0, self._room)) > 0:
            start = (len(text) - excess) * 3 // 4
            note = f"[truncated: {excess:,} characters left out]"
            text = f"{text[:start]}\n{note}\n{text[start + excess :]}"
        self._room -= len(text)
        return clean_text(text)


def _take_attachments(value: Any) -> tuple[Any, list[Any]]:
    """Bytes and Attachment objects, alone or in a list with text. A path is only ever text."""
    parts = value if isinstance(value, list | tuple) else [value]
    if not (attached := [part for part in parts if isinstance(part, _ATTACHABLE)]):
        return value, []
    if len(attached) > _MAX_ATTACHMENTS:
        raise ValueError(f"it holds more than {_MAX_ATTACHMENTS} attachments")
    rest = [part for part in parts if not isinstance(part, _ATTACHABLE)]
    return "\n".join(rest) if all(isinstance(part, str) for part in rest) else rest, attached


def _check_size(size: int) -> None:
    if size > MAX_TOOL_RESULT_BYTES:
        raise ValueError(f"it is larger than {MAX_TOOL_RESULT_BYTES // MIB} MiB")
