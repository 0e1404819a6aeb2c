"""The tool interop registry: repairs of a call's arguments in which nothing can be lost."""

import json
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

from turnkeep.util.jsonio import Json, clean, loads
from turnkeep.util.text import one_line

ArgumentRepair = Callable[[str], Any]
"""Takes the text of the arguments and returns their object. Anything else means "not mine"."""


def _nothing_or_null(text: str) -> Any:
    return {} if text.strip() in ("", "null", '""') else None


def _raw_control_characters(text: str) -> Any:
    return json.loads(text, strict=False)


def _object_inside_a_string(text: str) -> Any:
    inner = loads(text)
    return _raw_control_characters(inner) if isinstance(inner, str) else None


class ToolInterop:
    def __init__(self, repairs: Iterable[ArgumentRepair] = ()) -> None:
        self._repairs = (
            _nothing_or_null,
            _raw_control_characters,
            _object_inside_a_string,
            *repairs,
        )

    def repair(self, text: str) -> Json | None:
        """The arguments that the text stands for, or None if no repair is sure of them."""
        for repair in self._repairs:
            try:
                arguments = repair(text)
                if isinstance(arguments, dict):
                    json.dumps(arguments, allow_nan=False)  # NaN would be sent as null.
                    return dict(clean(arguments))
            except (ValueError, RecursionError):
                continue
        return None


def checked_calls(calls: Any) -> list[Json]:
    """The `tool_calls` of a core message that anyone may have written. Raises ValueError."""
    if not isinstance(calls, list | tuple):
        raise ValueError("its tool_calls must be a list of calls")
    return [_checked_call(call) for call in calls]


def _checked_call(call: Any) -> Json:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or "id" not in call or "name" not in function:
        raise ValueError("each of its tool_calls must be a mapping with an id, a name and an input")
    arguments = function.get("input", function.get("arguments", {}))
    with suppress(ValueError):
        arguments = loads(arguments.strip() or "{}") if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict):
        raise ValueError("a tool call's arguments must be a mapping, or the JSON text of one")
    return {"id": call["id"], "name": function["name"], "input": arguments}


def unreadable(arguments: str) -> str:
    """The `error` of a call whose arguments no repair could read."""
    shown = one_line(arguments, 200)
    return f"The arguments are not a valid JSON object, so the call did not run: {shown}"
