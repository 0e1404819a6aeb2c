"""Whatever a tool returns, as a result that can be stored and sent, within bounds."""

import asyncio
import json
import time
from collections.abc import AsyncIterable, Callable, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec

from turnkeep.core.attachments import Attachment, RemoteFile, load
from turnkeep.core.plugins import Provider
from turnkeep.core.secrets import Secret, redact_content
from turnkeep.core.settings import Config
from turnkeep.tools.tool import ToolError
from turnkeep.util.decoding import NotText, decode
from turnkeep.util.jsonio import clean, clean_text, dumps
from turnkeep.util.limits import MAX_TOOL_RESULT_BYTES, MIB

_MAX_ITEMS = 1_000_000
_MAX_SECONDS = 600.0
_ATTACHABLE = (bytes, bytearray, memoryview, Attachment, RemoteFile)
_MAX_ATTACHMENTS = 100
_MAX_NOTES = 10_000  # Characters


class Outcome(NamedTuple):
    value: Any
    is_error: bool = False
    attachments: Sequence[Attachment] = ()
    is_denied: bool = False


def failed(words: str) -> Outcome:
    return Outcome(words, is_error=True)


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
    """Makes a result text or native blocks: clean, within the limits and free of credentials."""

    def __init__(
        self,
        provider: Provider,
        config: Config,
        secrets: Sequence[Secret],
        is_cancelled: Callable[[], bool] = bool,
    ) -> None:
        self._provider = provider
        self._secrets = secrets
        self._limit: int = min(config["max_tool_output"], MAX_TOOL_RESULT_BYTES // 4)
        self._collector = Collector(is_cancelled)

    def fit(self, outcome: Outcome) -> Outcome:
        self._room = room = self._limit
        try:
            value, attached = _take_attachments(outcome.value)
            content = self._content(value)
            attachments = [self._attachment(load(each)) for each in attached]
            _check_size(sum(len(each.data or b"") for each in attachments))
            return outcome._replace(value=content, attachments=attachments)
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


class Collector:
    """Reads the iterators of one result. Any of them may be endless."""

    def __init__(self, is_cancelled: Callable[[], bool]) -> None:
        self._is_cancelled = is_cancelled
        self._items = self._bytes = 0
        self._deadline = time.monotonic() + _MAX_SECONDS

    def collect(self, source: Iterable[Any]) -> list[Any]:
        items: list[Any] = []
        for item in source:
            if not self._take(items, item):
                break
        return items

    async def acollect(self, source: AsyncIterable[Any]) -> list[Any]:
        items: list[Any] = []
        async with AsyncExitStack() as stack:
            if close := getattr(source, "aclose", None):
                stack.push_async_callback(close)
            async for item in source:
                if not self._take(items, item):
                    break
                if len(items) % 256 == 0:  # One that never waits would hold up the loop.
                    await asyncio.sleep(0)
        return items

    def as_json(self, value: Any) -> str:
        data = msgspec.to_builtins(
            value, builtin_types=(bytes, bytearray), str_keys=True, enc_hook=self._as_builtin
        )
        return json.dumps(data, ensure_ascii=False, default=_as_text)

    def _take(self, items: list[Any], item: Any) -> bool:
        if self._items >= _MAX_ITEMS or self._bytes > MAX_TOOL_RESULT_BYTES:
            cause = "the result is too large"
        elif time.monotonic() > self._deadline or self._is_cancelled():
            cause = "time ran out"
        else:
            self._items += 1
            self._bytes += _size(item)
            items.append(item)
            return True
        items.append(f"[truncated after {len(items):,} items: {cause}]")
        return False

    def _as_builtin(self, value: Any) -> Any:
        """For each object that msgspec does not know. What it gives is converted in turn."""
        kind: Any
        for kind in (int, float, bytes):
            if isinstance(value, kind):
                return kind(value)
        if isinstance(value, str):
            return str.__str__(value)
        if hasattr(value, "__pydantic_serializer__"):
            return value.model_dump(mode="json", by_alias=True, fallback=self._as_builtin)
        if hasattr(value, "tolist"):  # NumPy's arrays and numbers
            return value.tolist()
        if hasattr(value, "_asdict"):
            return value._asdict()
        if isinstance(value, Mapping) or hasattr(value, "keys"):  # A database's row, a data frame
            return {key: value[key] for key in value.keys()}  # noqa: SIM118
        if isinstance(value, Iterable) and not _has_own(value, "__str__"):
            return self.collect(value)
        if _has_own(value, "__str__") or _has_own(value, "__repr__"):
            return str(value)
        raise ValueError(f"a {type(value).__name__} is neither data nor has a text form")


def _has_own(value: object, method: str) -> bool:
    return getattr(type(value), method) is not getattr(object, method)


def _size(item: Any, depth: int = 0) -> int:
    """Roughly, and without running the item's own code."""
    if isinstance(item, str | bytes | bytearray):
        return len(item)
    if depth < 3 and isinstance(item, dict | list | tuple):
        parts = item.values() if isinstance(item, dict) else item
        return 64 + sum(_size(part, depth + 1) for part in parts)
    fields = getattr(item, "__dict__", None)
    return _size(fields, depth) if depth < 3 and isinstance(fields, dict) else 8


def _as_text(data: bytes | bytearray) -> str:
    return data.decode(errors="backslashreplace")
