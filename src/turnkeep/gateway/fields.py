"""Which fields a request may hold, and what becomes of those that chat completions cannot honour.

Every key of a request passes through `Policy.check`, so none is ignored in silence.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from turnkeep.core.errors import suggest
from turnkeep.gateway.errors import ApiError, invalid, shown
from turnkeep.util.jsonio import Json

CONTENT = (str, list)
DROPS, PASSES = "drops them", "passes them on"
_WORDS: dict[type, str] = {
    str: "a string",
    int: "an integer",
    float: "a number",
    bool: "true or false",
    list: "a list",
    dict: "an object",
}
_PLAIN_NAME = re.compile(r"[\w.-]{1,64}", re.A)
_MAX_NAMES = 40
Kinds = Mapping[str, tuple[type, ...]]


@dataclass(frozen=True, slots=True)
class Unsupported:
    what: str
    tolerated: str = DROPS
    """What --tolerate does: DROPS, PASSES, or nothing."""

    def error(self, path: str) -> ApiError:
        other_way = f", or start the gateway with --tolerate, which {self.tolerated}"
        way_out = f"Leave this out{other_way if self.tolerated else ''}."
        return invalid(path, f"{self.what} are not supported. {way_out}")


CACHE = {"cache_control": Unsupported("cache controls")}


@dataclass(frozen=True, slots=True)
class Shape:
    required: Kinds
    optional: Kinds = field(default_factory=dict)
    unsupported: Mapping[str, Unsupported] = field(default_factory=dict)
    """A name that is also in `optional` is checked for that type when it is passed on."""
    idle: Mapping[str, Any] = field(default_factory=dict)
    """Values that ask for nothing, which SDKs write when they send a reply back."""


class Policy:
    """Checks the objects of one request, and notes what it dropped or changed."""

    def __init__(self, tolerate: bool) -> None:
        self.tolerate = tolerate
        self.dropped: set[str] = set()

    def check(self, value: Any, path: str, shape: Shape) -> Json:
        """The fields to act on. Null stands for absent in a field that is known."""
        expect(value, path or "The request", (dict,))
        prefix, kept = f"{path}." if path else "", {}
        for name, item in value.items():
            kinds = shape.required.get(name) or shape.optional.get(name)
            if rule := shape.unsupported.get(name):
                if item is None or (name in shape.idle and item == shape.idle[name]):
                    continue
                self.admit(rule, prefix + name)
                if rule.tolerated == DROPS:
                    self.dropped.add(name)
                    continue
            if kinds is None:
                if self.tolerate:
                    self.note(name)
                    continue
                hint = suggest(name[:80], [*shape.required, *shape.optional])
                raise invalid(prefix + shown(name), f"unknown field. Leave it out. {hint}")
            if item is not None:
                if type(item) not in kinds:
                    expect(item, prefix + name, kinds)
                kept[name] = item
        for name in shape.required:
            if name not in kept:
                raise invalid(prefix + name, "this field is required.")
        return kept

    def note(self, name: str) -> None:
        """The name may be the client's own word, and goes into a header."""
        is_fit = _PLAIN_NAME.fullmatch(name) and len(self.dropped) < _MAX_NAMES
        self.dropped.add(name if is_fit or name in self.dropped else "other")

    def mend(self, name: str, path: str, problem: str) -> None:
        """Refuses, unless --tolerate is on. Then the caller goes on to mend what is named."""
        if not self.tolerate:
            raise invalid(path, problem)
        self.note(name)

    def admit(self, rule: Unsupported, path: str) -> None:
        if not (self.tolerate and rule.tolerated):
            raise rule.error(path)


def expect(value: Any, path: str, kinds: tuple[type, ...]) -> None:
    if type(value) not in kinds:
        raise invalid(path, f"expected {' or '.join(_WORDS[kind] for kind in kinds)}.")
