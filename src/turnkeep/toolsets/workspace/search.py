"""The program behind `list` and `grep`. Its one argument is the query, as JSON.

A pattern can backtrack for hours while it holds the interpreter's lock, and only a process can be
stopped then. It imports nothing of turnkeep, so that it starts fast.
"""

import json
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from pathspec import GitIgnoreSpec

_MAX_OUTPUT_BYTES = 25_000
_LINE_CHARACTERS = 300
_NEVER = {".git", ".hg", ".svn"}

Rules = list[tuple[int, GitIgnoreSpec]]
"""Each .gitignore on the way down, with the length of its folder's name."""


def _with_rules_of(folder: str, rules: Rules) -> Rules:
    file = Path(folder, ".gitignore")
    patterns: list[Any] = []
    if file.is_file() and not file.is_symlink():
        for line in file.read_text("utf-8-sig", "replace").splitlines():
            with suppress(ValueError, re.error):  # Git passes over a malformed line too.
                patterns += GitIgnoreSpec.from_lines([line], backend="simple").patterns
    return [*rules, (len(folder), GitIgnoreSpec(patterns))] if patterns else rules


def _is_ignored(name: str, rules: Rules) -> bool:
    verdicts = (spec.check_file(name[start:]).include for start, spec in reversed(rules))
    return next((verdict for verdict in verdicts if verdict is not None), False)


def _walk(folder: str, rules: Rules, *, deep: bool) -> Iterator[str]:
    """Names from the root, those of folders with a slash. No link is followed."""
    rules = _with_rules_of(folder, rules)
    for entry in sorted(os.scandir(folder or "."), key=lambda entry: entry.name):
        is_folder = entry.is_dir(follow_symlinks=False)
        name = folder + entry.name + "/" * is_folder
        if entry.name not in _NEVER and not _is_ignored(name, rules):
            yield name
            if is_folder and deep:
                with suppress(OSError):
                    yield from _walk(name, rules, deep=True)


def _names(start: str, glob: str | None, *, deep: bool) -> Iterable[str]:
    if not Path(start).is_dir():
        return [start]
    folder, rules = "", Rules()
    for part in Path(start).parts:
        folder, rules = f"{folder}{part}/", _with_rules_of(folder, rules)
    if _is_ignored(folder, rules):  # It was asked for by name.
        rules = []
    names = _walk(folder, rules, deep=deep)
    if not glob:
        return names
    wanted = GitIgnoreSpec.from_lines(_alternatives(glob.removeprefix("./")))
    return (
        name
        for name in names
        if name[-1] != "/" and (wanted.match_file(name[len(folder) :]) or wanted.match_file(name))
    )


def _alternatives(glob: str) -> list[str]:
    """Models often write *.{js,ts}, which .gitignore's syntax lacks."""
    if not (braces := re.search(r"\{([^{}]*)\}", glob)):
        return [glob]
    before, after = glob[: braces.start()], glob[braces.end() :]
    return [each for word in braces[1].split(",") for each in _alternatives(before + word + after)]


def _matches(names: Iterable[str], pattern: re.Pattern[str], max_bytes: int) -> Iterator[str]:
    for name in names:
        path = Path(name)
        with suppress(OSError):
            if path.is_symlink() or not path.is_file():
                continue
            if path.stat().st_size > max_bytes:
                yield f"[{name} is too large, and was not searched]"
            elif b"\0" not in (data := path.read_bytes()):
                text = data.decode("utf-8-sig", "replace").replace("\r\n", "\n")
                for number, line in enumerate(text.removesuffix("\n").split("\n"), 1):
                    if found := pattern.search(line):
                        start = max(0, min(found.start() - 60, len(line) - _LINE_CHARACTERS))
                        yield f"{name}:{number}:{line[start : start + _LINE_CHARACTERS]}"


def main(
    root: str, start: str, glob: str | None, max_bytes: int, pattern: str | None = None
) -> None:
    os.chdir(root)
    if glob and glob.startswith(f"{root}/"):  # The model is told the folder's whole path.
        glob = glob.removeprefix(root)
    lines = _names(start, glob, deep=bool(glob) or pattern is not None)
    if pattern is not None:
        lines = _matches(lines, re.compile(pattern), max_bytes)
    room = _MAX_OUTPUT_BYTES
    for line in lines:
        if room < 0:
            sys.stdout.buffer.write(b"[There is more. Narrow the search.]")
            return
        room -= sys.stdout.buffer.write(f"{line}\n".encode(errors="replace"))


if __name__ == "__main__":
    try:
        main(**json.loads(sys.argv[1]))
    except (re.error, OverflowError) as error:
        sys.exit(f"The pattern is not a valid regular expression: {error}.")
    except (OSError, ValueError, RecursionError) as error:
        sys.exit(f"The search failed: {error}.")
