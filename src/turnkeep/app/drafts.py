"""A prompt on its way, and what waits to go with the next one."""

import re
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from turnkeep import Attachment
from turnkeep.app.mentions import Mention


@dataclass
class Extras:
    files: list[Path | str] = field(default_factory=list)
    """A string is a URL."""
    outputs: list[tuple[str, str]] = field(default_factory=list)
    """Shell commands, each with what it printed."""
    replaces: int | None = None
    """The turn that the prompt takes the place of, counted from 0."""

    def __bool__(self) -> bool:
        return bool(self.files or self.outputs) or self.replaces is not None

    def __add__(self, other: "Extras") -> "Extras":
        replaces = other.replaces if self.replaces is None else self.replaces
        return Extras([*self.files, *other.files], [*self.outputs, *other.outputs], replaces)


@dataclass
class Draft:
    text: str
    extras: Extras = field(default_factory=Extras)
    mentioned: list[Mention] = field(default_factory=list)

    @property
    def prompt(self) -> str:
        return "\n\n".join([self.text, *(_shared(*each) for each in self.extras.outputs)])

    def attachments(self) -> list[Path | str | Attachment]:
        """It may read files."""
        mentioned = (each.attachment() for each in self.mentioned)
        return list(dict.fromkeys([*self.extras.files, *mentioned]))


@dataclass
class Job:
    draft: Draft
    """What was typed. It goes back to the composer if the job fails to begin."""
    run: Callable[[], Coroutine[Any, Any, None]]


def file_name(attachment: Path | str | Attachment) -> str:
    return attachment if isinstance(attachment, str) else attachment.name or ""


def _shared(command: str, output: str) -> str:
    body = f"$ {command}\n{output.rstrip()}"
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", body))])
    return f"I ran this command:\n{fence}\n{body}\n{fence}"
