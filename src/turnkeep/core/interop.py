"""The tool interop registry: repairs of a call's arguments in which nothing can be lost."""

import json
from collections.abc import Callable, Iterable
from typing import Any

from turnkeep.util.jsonio import Json, clean, loads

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
