"""The inputs of a job, checked as a whole before any is paid for."""

import hashlib
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from turnkeep.core.attachments import Attachment, AttachmentLike
from turnkeep.core.errors import ConfigError, suggest
from turnkeep.util.jsonio import clean, dumps
from turnkeep.util.text import one_line

Input = str | Mapping[str, Any]
"""A prompt, or a mapping with `prompt` and perhaps `attachments` and `context`."""
Inputs = Mapping[Any, Input] | Iterable[Input | tuple[Any, Input]]

_FIELDS = ("prompt", "attachments", "context")


@dataclass(frozen=True, slots=True, repr=False)
class Item:
    key: Hashable
    prompt: str = ""
    attachments: Sequence[AttachmentLike] = ()
    context: Any = None

    def fingerprint(self, loaded: Sequence[Attachment], schema: Any) -> str:
        """The same in every process, and another as soon as the question is another."""
        media = [
            hashlib.sha256(each.data).hexdigest() if each.data else [each.url, each.remote]
            for each in loaded
        ]
        return hashlib.sha256(dumps([clean([self.key, self.prompt]), media, schema])).hexdigest()


def read_items(inputs: Inputs, *, durable: bool) -> list[Item]:
    """A mapping's keys are its own, a pair's is its first part, and any other's is its place."""
    if isinstance(inputs, str | bytes) or not isinstance(inputs, Iterable):
        raise ConfigError("map takes a list of prompts, or a mapping from keys to prompts.")
    items: dict[Hashable, Item] = {}
    for place, each in enumerate(inputs.items() if isinstance(inputs, Mapping) else inputs):
        key, given = each if isinstance(each, tuple) and len(each) == 2 else (place, each)
        try:
            if key in items:
                raise ValueError("its key was used before")
            if durable:
                clean(key)
            items[key] = _item(key, given)
        except (ValueError, TypeError) as error:
            shown = one_line(repr(key), 80)
            raise ConfigError(f"Bad input {shown}: {str(error).rstrip('.?')}.") from None
    return list(items.values())


def _item(key: Hashable, given: Any) -> Item:
    fields = given if isinstance(given, Mapping) else {"prompt": given}
    for name in fields.keys() - _FIELDS:
        raise ValueError(f"there is no field {name!r}. {suggest(str(name), _FIELDS)}")
    item = Item(key, **fields)
    if not isinstance(item.prompt, str):
        raise ValueError(f"a prompt is a string, not a {type(item.prompt).__name__}")
    if not isinstance(item.attachments, list | tuple):
        raise ValueError("attachments takes a list")
    return item
