"""Mending the slips that models make in a call's arguments, where nothing can be lost."""

import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any

from turnkeep.util.jsonio import Json, copy, loads

_WRAPPERS = ("input", "arguments", "args", "parameters", "params", "kwargs", "properties")
_SEQUENCES = ("list_type", "tuple_type", "set_type", "frozen_set_type", "iterable_type")
_OBJECTS = ("dict_type", "model_type", "dataclass_type", "model_attributes_type")


def mended(
    arguments: Json, problems: Iterable[Mapping[str, Any]], defaults: Mapping[str, bool]
) -> Json:
    """`problems` are pydantic's, and `defaults` says of each parameter whether it has one."""
    if renamed := _renamed(arguments, defaults.keys()):
        return renamed
    result: Json = copy(arguments)
    for problem in problems:
        # In a union, a path holds the names of types too, and so leads nowhere.
        with suppress(LookupError, TypeError, ValueError):
            *path, key = problem["loc"]
            holder: Any = result
            for step in path:
                holder = holder[step]
            if holder[key] is None and not path and defaults.get(key):
                del holder[key]
            elif holder[key] == problem["input"]:
                holder[key] = _converted(holder[key], problem["type"])
    return result


def _renamed(arguments: Json, names: Collection[str]) -> Json | None:
    """Out of a wrapper such as `{"input": {...}}`, and with `filePath` for `file_path`."""
    if len(arguments) == 1 and (wrapper := next(iter(arguments))) in _WRAPPERS:
        inner = arguments[wrapper]
        if wrapper not in names and isinstance(inner, dict) and inner:
            return inner
    by_letters = {_letters(name): name for name in names}
    renamed = {
        key if key in names else by_letters.get(_letters(key), key): value
        for key, value in arguments.items()
    }
    is_clear = len(renamed) == len(arguments) and len(by_letters) == len(names)
    return renamed if is_clear and renamed.keys() != arguments.keys() else None


def _letters(name: str) -> str:
    return re.sub(r"[-_ ]", "", name).lower()


def _converted(value: Any, problem: str) -> Any:
    if problem == "string_type" and type(value) is int:
        return str(value)  # Not a float: 1.10 has lost its zero already.
    if problem in (*_SEQUENCES, *_OBJECTS) and isinstance(value, str):
        if value.lstrip().startswith(("[", "{")):
            return loads(value)
        if "," in value or "\n" in value:
            return value  # It may be one item or several.
    return [value] if problem in _SEQUENCES and value is not None else value
