"""Whatever a tool returns, as data that JSON can hold, within bounds of size and time."""

import asyncio
import json
import time
from collections.abc import AsyncIterable, Callable, Iterable, Mapping
from contextlib import AsyncExitStack
from typing import Any

import msgspec

from turnkeep.util.limits import MAX_TOOL_RESULT_BYTES

_MAX_ITEMS = 1_000_000
_MAX_SECONDS = 600.0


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
