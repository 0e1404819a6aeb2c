"""`@file`, `@file:56-70` and `@folder/`: what they attach, and how a half-typed one may go on."""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from turnkeep import Attachment, ConfigError
from turnkeep.core.inputs import decode_named, read_named_file
from turnkeep.core.paths import expanded
from turnkeep.util.decoding import decode
from turnkeep.util.limits import MAX_PROMPT_BYTES

_MENTION = re.compile(r'(?<![^\s(])@(?:"([^"\n]{1,1000})"(:[\d-]+)?|([^\s"]{1,1000}))')
_UNFINISHED = re.compile(r'(?<![^\s(])@(?:"([^"\n]*)|([^\s"]*))$')
_LINES = re.compile(r"(.+)(?::|#L)(\d{1,9})(?:-L?(\d{1,9}))?")
_PUNCTUATION = ".,;:!?)'"
_MAX_MENTIONS = 100
_MAX_ENTRIES_READ = 20_000
_MAX_LISTED = 500
_MAX_COMPLETIONS = 50


class Mention(NamedTuple):
    path: Path
    lines: tuple[int, int] | None = None

    @property
    def name(self) -> str:
        if self.lines:
            return f"{self.path.name}:{'-'.join(map(str, dict.fromkeys(self.lines)))}"
        return self.path.name + "/" * self.path.is_dir()

    def attachment(self) -> Path | Attachment:
        if self.path.is_dir():
            names = sorted(_entries(self.path))
            more = [f"[and {len(names) - _MAX_LISTED:,} more]"] * (len(names) > _MAX_LISTED)
            shown = [f"The folder {self.path} holds:", *(names[:_MAX_LISTED] or ["nothing"]), *more]
        elif self.lines:
            text = decode_named(read_named_file(self.path, MAX_PROMPT_BYTES), self.path).text
            lines = re.split("\r?\n", text.removesuffix("\n").removesuffix("\r"))
            first, last = sorted(self.lines)
            if first > len(lines):
                raise ConfigError(f"{self.path.name} has only {len(lines):,} lines.")
            shown = [f"{n}\t{line}" for n, line in enumerate(lines[:last], 1) if n >= first]
        else:
            return self.path
        return Attachment(self.name, "\n".join(shown).encode(errors="replace"))


def names_in(text: str) -> list[str]:
    return [found[3] or found[1] + (found[2] or "") for found in _MENTION.finditer(text)]


def resolve(name: str, folder: Path) -> Mention | None:
    """Punctuation at the end may belong to the sentence, or to the name."""
    for each in filter(None, (name, name.rstrip(_PUNCTUATION))):
        if os.path.isfile(path := folder / expanded(each)):  # noqa: PTH113
            return Mention(path)
        if "/" in each and os.path.isdir(path):  # noqa: PTH112
            return Mention(path)
        found = _LINES.fullmatch(each)
        if found and os.path.isfile(path := folder / expanded(found[1])):  # noqa: PTH113
            return Mention(path, (int(found[2]), int(found[3] or found[2])))
    return None


def files_in(
    text: str, folder: Path, inert: Collection[str] = ()
) -> tuple[list[Mention], list[str]]:
    """What is mentioned, and the mentions that look like a file's name but are none."""
    files: dict[Mention, None] = {}
    missing = []
    for name in islice((n for n in dict.fromkeys(names_in(text)) if n not in inert), _MAX_MENTIONS):
        bare = name.rstrip(_PUNCTUATION)
        if mention := resolve(name, folder):
            files[mention] = None
        elif re.search(r"[/.]|:\d", bare):
            missing.append(bare)
    return list(files), missing


def unfinished(before_cursor: str) -> tuple[int, str] | None:
    """The length of the mention that is being typed, and the name in it so far."""
    found = _UNFINISHED.search(before_cursor[-1000:])
    return (len(found[0]), found[1] or found[2] or "") if found else None


def project_files(folder: Path) -> list[str]:
    """The shallowest first, without hidden ones and those that the top .gitignore leaves out."""
    from pathspec import GitIgnoreSpec

    patterns = ["node_modules/", "__pycache__/"]
    ignored = GitIgnoreSpec.from_lines(patterns)
    with suppress(OSError, ValueError, re.error):
        if (file := folder / ".gitignore").is_file():
            patterns += decode(file.read_bytes()).text.splitlines()
            ignored = GitIgnoreSpec.from_lines(patterns)
    found = [""]
    for parent in found:
        if len(found) > _MAX_ENTRIES_READ:
            break
        if not parent or (parent.endswith("/") and not (folder / parent).is_symlink()):
            names = (parent + name for name in _entries(folder / parent) if name[0] != ".")
            found += sorted(name for name in names if not ignored.match_file(name))
    return found[1:]


def completions(name: str, folder: Path, project: Sequence[str] = ()) -> list[str]:
    """Names in the same folder that hold what was typed, then any that have its letters."""
    parent, slash, typed = name.rpartition("/")
    wanted = typed.lower()
    near = [
        each
        for each in _entries(folder / expanded(parent + slash))
        if wanted in each.lower() and (typed.startswith(".") or not each.startswith("."))
    ]
    near.sort(key=lambda each: (not each.lower().startswith(wanted), each.lower()))
    found = [parent + slash + each for each in near]
    if len(typed) > 1:
        found += _with_letters(name.lower(), project)
    return list(dict.fromkeys(found))[:_MAX_COMPLETIONS]


def written(name: str) -> str:
    """The mention of a file, or the start of one within a folder."""
    is_folder = name.endswith("/")
    if " " in name:
        return f'@"{name}' if is_folder else f'@"{name}" '
    return f"@{name}" if is_folder else f"@{name} "


def _entries(folder: Path) -> Iterator[str]:
    with suppress(OSError, ValueError), os.scandir(folder) as entries:
        for entry in islice(entries, _MAX_ENTRIES_READ):
            if entry.name.isprintable() and '"' not in entry.name:
                yield entry.name + "/" * entry.is_dir()


def _with_letters(typed: str, names: Sequence[str]) -> list[str]:
    """In that order. A match within the last part of a name comes first."""
    has_them = re.compile("".join(f"[^{c}]*+{c}" for c in map(re.escape, typed))).match

    def rank(name: str) -> tuple[bool, bool, int]:
        last = name.lower().rstrip("/").rpartition("/")[2]
        return typed not in last, not has_them(last), len(name)

    matches = (name for name in names if has_them(name.lower()))
    return sorted(islice(matches, 40 * _MAX_COMPLETIONS), key=rank)
