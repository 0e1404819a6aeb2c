"""`@file` in a prompt: which files it names, and how a half-typed one may go on."""

import os
import re
from collections.abc import Collection
from contextlib import suppress
from itertools import islice
from pathlib import Path

from turnkeep.core.paths import expanded

_MENTION = re.compile(r'(?<![^\s(])@(?:"([^"\n]{1,1000})"|([^\s"]{1,1000}))')
_UNFINISHED = re.compile(r'(?<![^\s(])@(?:"([^"\n]*)|([^\s"]*))$')
_PUNCTUATION = ".,;:!?)'"
_MAX_MENTIONS = 100
_MAX_ENTRIES_READ = 20_000
_MAX_COMPLETIONS = 50


def names_in(text: str) -> list[str]:
    return [found[1] or found[2] for found in _MENTION.finditer(text)]


def file_of(name: str, folder: Path) -> Path | None:
    """Punctuation at the end may belong to the sentence, or to the name."""
    paths = (folder / expanded(each) for each in (name, name.rstrip(_PUNCTUATION)))
    return next(filter(os.path.isfile, paths), None)


def files_in(text: str, folder: Path, inert: Collection[str] = ()) -> tuple[list[Path], list[str]]:
    """The files mentioned, and the mentions that look like a file's name but are none."""
    files: dict[Path, None] = {}
    missing = []
    for name in islice((n for n in dict.fromkeys(names_in(text)) if n not in inert), _MAX_MENTIONS):
        bare = name.rstrip(_PUNCTUATION)
        if path := file_of(name, folder):
            files[path] = None
        elif "/" in bare or "." in bare:
            missing.append(bare)
    return list(files), missing


def unfinished(before_cursor: str) -> tuple[int, str] | None:
    """The length of the mention that is being typed, and the name in it so far."""
    found = _UNFINISHED.search(before_cursor[-1000:])
    return (len(found[0]), found[1] or found[2] or "") if found else None


def completions(name: str, folder: Path) -> list[str]:
    """Names in the same folder that hold what was typed; those that begin with it come first."""
    parent, slash, typed = name.rpartition("/")
    wanted, found = typed.lower(), []
    with suppress(OSError, ValueError), os.scandir(folder / expanded(parent + slash)) as entries:
        for entry in islice(entries, _MAX_ENTRIES_READ):
            is_hidden = entry.name.startswith(".") and not typed.startswith(".")
            can_be_typed = entry.name.isprintable() and '"' not in entry.name
            if wanted in entry.name.lower() and can_be_typed and not is_hidden:
                found.append(entry.name + "/" * entry.is_dir())
    found.sort(key=lambda each: (not each.lower().startswith(wanted), each.lower()))
    return [parent + slash + each for each in found[:_MAX_COMPLETIONS]]


def written(name: str) -> str:
    """The mention of a file, or the start of one within a folder."""
    is_folder = name.endswith("/")
    if " " in name:
        return f'@"{name}' if is_folder else f'@"{name}" '
    return f"@{name}" if is_folder else f"@{name} "
