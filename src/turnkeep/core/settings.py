"""Typed settings: what a plugin declares, how one value is checked, and the values in force."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import inspect

from turnkeep.core.errors import ConfigError
from turnkeep.core.secrets import Secret
from turnkeep.util.jsonio import clean, loads
from turnkeep.util.text import one_line

Count = Annotated[int, msgspec.Meta(ge=0)]
Positive = Annotated[int, msgspec.Meta(ge=1)]
Amount = Annotated[float, msgspec.Meta(gt=0)]
Seconds = Amount
Name = Annotated[str, msgspec.Meta(min_length=1)]

_SWITCH_WORDS = {"yes": "true", "on": "true", "no": "false", "off": "false"}


@dataclass(frozen=True, slots=True)
class Setting:
    """One configuration key. `type` is any type that msgspec can check."""

    key: str
    type: Any
    description: str
    default: Any = None
    label: str | None = None
    """With a label, the setting gets a UI element."""
    icon: str = "settings"
    secret: bool = False
    """The value is held as a `Secret`, and is never stored. A plugin reads it with `reveal()`."""
    names_secret: bool = False
    """The value is the name of an environment variable that holds a secret."""
    trusted: bool = False
    """The value decides where requests or credentials go, so an import drops it."""
    operational: bool = False
    """It has no bearing on what a model answers, so changing it voids no stored answer."""
    bound_to: str | None = None
    """The key of a URL. The value holds only for the origin in force where it was set."""
    displaces: tuple[str, ...] = ()
    """Keys whose values from lower layers no longer count once this one is set."""
    normalize: Callable[[Any], Any] | None = None
    """Further checks. Returns the value to keep, or raises ValueError with the fix."""

    @property
    def shape(self) -> inspect.Type:
        return inspect.type_info(self.type)

    @property
    def choices(self) -> tuple[Any, ...]:
        shape = self.shape
        return shape.values if isinstance(shape, inspect.LiteralType) else ()

    def check(self, value: Any, *, strict: bool = True) -> Any:
        if isinstance(value, Secret):
            value = value.reveal()
        try:
            checked = msgspec.convert(clean(value), self.type, strict=strict)
            if self.normalize:
                checked = self.normalize(checked)
        except ValueError as error:
            problem = self._explain(value, error)
        else:
            return Secret(checked) if self.secret else checked
        value = checked = None  # Error trackers record the variables of each frame.
        raise ConfigError(f"Bad value for {self.key}: {problem}")

    def parse(self, text: str) -> Any:
        """Read a value as typed on a command line: lists and mappings are JSON."""
        shape = self.shape
        if isinstance(shape, inspect.StrType):
            return self.check(text)
        text = text.strip()
        if isinstance(shape, inspect.ListType | inspect.DictType) or text.startswith(("{", "[")):
            try:
                return self.check(loads(text))
            except ValueError as error:
                raise ConfigError(f"Bad value for {self.key}: write JSON ({error}).") from None
        if isinstance(shape, inspect.BoolType):
            text = _SWITCH_WORDS.get(text.lower(), text.lower())
        by_spelling = {str(choice).lower(): choice for choice in self.choices}
        return self.check(by_spelling.get(text.lower(), text), strict=False)

    def _explain(self, value: Any, error: ValueError) -> str:
        if self.choices:
            return (
                f"{one_line(str(value), 40)!r} is not one of {', '.join(map(str, self.choices))}."
            )
        return f"{str(error).rstrip('.')}. ({self.description})"


class Layer(NamedTuple):
    """Checked values from one source, such as `environment`, `agent`, `session` or `turn`."""

    source: str
    values: Mapping[str, Any]
    unused: Sequence[Mapping[str, Any]] = ()
    """Unchecked tables of the same source that are not in force. Their keys are secret too."""


class Config(dict[str, Any]):
    """Every key with its value in force. `sources` names the layer that each came from."""

    sources: dict[str, str]
    layers: Sequence[Layer] = ()
    settings: Mapping[str, Setting]
    """Those of the host, the provider in force and its extensions."""
    foreign: Sequence[str] = ()
    """Keys that were given for this provider, though only another has them."""
    other_secrets: Sequence[Secret] = ()
    """Those that the layers hold for other endpoints. A tool could still come upon one."""

    @cached_property
    def secrets(self) -> list[Secret]:
        """One by one, since a secret setting may be a mapping of them."""
        given = [*self.values(), *self.other_secrets]
        held = [value.reveal() for value in given if isinstance(value, Secret)]
        parts = (each.values() if isinstance(each, dict) else [each] for each in held)
        return [Secret(value) for value in dict.fromkeys(chain.from_iterable(parts))]

    def with_values(self, values: Mapping[str, Any]) -> "Config":
        changed = Config({**self, **values})
        vars(changed).update(vars(self))
        return changed

    def __setitem__(self, key: str, value: Any) -> None:
        self.__dict__.pop("secrets", None)
        super().__setitem__(key, value)
