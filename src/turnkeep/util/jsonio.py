"""JSON in and out, and the one cleaning that a value gets before it enters history."""

import hashlib
import json
import math
from collections.abc import Mapping
from typing import Any, NoReturn

import msgspec

from turnkeep.util.limits import MAX_JSON_DEPTH

Json = dict[str, Any]

_NESTED = frozenset({dict, list, tuple})

dumps = msgspec.json.Encoder().encode


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


loads_strictly = msgspec.json.Decoder().decode


def loads(text: str | bytes) -> Any:
    """Parse JSON. Raises ValueError alone."""
    try:
        try:
            return loads_strictly(text)
        except ValueError:
            # Endpoints cut surrogate pairs between deltas, and only this parser takes a half.
            return json.loads(text, parse_constant=_refuse_constant)
    except RecursionError:
        raise ValueError(f"it nests deeper than {MAX_JSON_DEPTH} levels") from None


def copy(value: Any) -> Any:
    """A deep copy of clean data. It shares the strings, which may be whole images."""
    if type(value) is dict:
        return {key: copy(item) if type(item) in _NESTED else item for key, item in value.items()}
    return [copy(item) for item in value] if type(value) in _NESTED else value


def clean_text(text: str) -> str:
    """Join the halves of surrogate pairs and replace lone ones, which UTF-8 cannot hold."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def hold_half_pair(piece: str) -> tuple[str, str]:
    """A delta's clean text, and the half of a surrogate pair that waits for the next delta."""
    if "\ud800" <= piece[-1:] <= "\udbff":
        return clean_text(piece[:-1]), piece[-1]
    return clean_text(piece), ""


def clean(value: Any, depth: int = 0) -> Any:
    """A deep copy that can be stored and sent. Raises ValueError for what JSON cannot hold."""
    if isinstance(value, str):
        return value if type(value) is str and value.isascii() else clean_text(str.__str__(value))
    if value is None:
        return value
    # The encoder refuses a subclass, such as NumPy's float64.
    if isinstance(value, int):
        return value if type(value) in (int, bool) else int(value)
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if depth >= MAX_JSON_DEPTH:
        raise ValueError(f"it nests deeper than {MAX_JSON_DEPTH} levels")
    if isinstance(value, (dict, Mapping)):
        return {clean_text(str(key)): clean(item, depth + 1) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [clean(item, depth + 1) for item in value]
    raise ValueError(f"a {type(value).__name__} is not JSON data")


def as_mapping(value: Any) -> Json:
    """For a field that an endpoint may have left out, or filled with anything."""
    return value if isinstance(value, dict) else {}


def mappings_in(value: Any) -> list[Json]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=repr).encode()).hexdigest()[:16]
