"""The program behind `list` and `grep`. Its one argument is the query, as JSON.

A pattern can backtrack for hours while it holds the interpreter's lock, and only a process can be
stopped then. It imports little of turnkeep, so that it starts fast.

Each line that it prints is a `Row`, as JSON. Its caller, which knows the secrets, does the cutting.
"""

import json
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from pathspec import GitIgnoreSpec

from turnkeep.core.secret_files import SecretFiles
from turnkeep.util.decoding import NotText, decode

LINE_CHARACTERS = 300
_MAX_OUTPUT_CHARACTERS = 25_000
_NEVER = {".git", ".hg", ".svn"}

Rules = list[tuple[int, GitIgnoreSpec]]
"""Each .gitignore on the way down, with the length of its folder's name."""


class Row(NamedTuple):
    kind: str
    """`name`, `match`, `more`, `error`, or what is to be said of the file or the pattern."""
    text: str
    line: int = 0
    column: int = 0
    """Where `before` begins."""
    before: str = ""
    after: str = ""
    """From the start of the match."""


def _say(row: Row) -> None:
    print(json.dumps(row), flush=True)  # At once, so that it outlasts the time limit.


def _with_rules_of(folder: str, rules: Rules) -> Rules:
    file = Path(folder, ".gitignore")
    patterns: list[Any] = []
    with suppress(OSError, NotText):
        is_usable = file.is_file() and not file.is_symlink()
        for line in decode(file.read_bytes()).text.splitlines() if is_usable else ():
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
        if entry.name in _NEVER:
            continue
        if _is_ignored(name, rules):
            _say(Row("ignored", name))
            continue
        yield name
        if is_folder and deep:
            try:
                yield from _walk(name, rules, deep=True)
            except OSError:
                _say(Row("closed", name))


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


def _text_of(path: Path, secrets: SecretFiles | None, max_bytes: int) -> str:
    """Empty for a file that is not searched, and then the cause has been said."""
    try:
        if path.is_symlink() or not path.is_file():
            return ""
        if secrets and path in secrets:
            cause = "secret"
        elif path.stat().st_size > max_bytes:
            cause = "large"
        elif b"\0\0\0\0" in (data := path.read_bytes()):  # Spares decoding most binary files.
            cause = "binary"
        else:
            decoded = decode(data)
            if decoded.caveat:
                _say(Row("guessed", path.as_posix()))
            return decoded.text
    except NotText:
        cause = "binary" if b"\0" in data else "encoding"
    except OSError:
        cause = "closed"
    _say(Row(cause, path.as_posix()))
    return ""


def _matches(name: str, text: str, pattern: re.Pattern[str], margin: int) -> Iterator[Row]:
    lines = text.replace("\r\n", "\n").removesuffix("\n").split("\n") if text else []
    for number, line in enumerate(lines, 1):
        if found := pattern.search(line):
            at, start = found.start(), max(0, found.start() - margin)
            yield Row("match", name, number, start, line[start:at], line[at : at + margin])


def _compiled(pattern: str, flags: int) -> re.Pattern[str]:
    if re.search(r"\\[|n]|\n", pattern):
        _say(Row("dialect", "pattern"))
    try:
        return re.compile(pattern, flags)
    except re.error as error:
        _say(Row("literal", str(error)))
        return re.compile(re.escape(pattern), flags)


def main(
    root: str,
    start: str,
    glob: str,
    offset: int,
    max_bytes: int,
    margin: int,
    own: list[str] | None,
    pattern: str | None = None,
    ignore_case: bool = False,
) -> None:
    """Without `own`, which is turnkeep's own paths, files that hold secrets are searched too."""
    os.chdir(root)
    glob = glob.strip().strip("\"'`")
    if glob.startswith(f"{root}/"):  # The model is told the folder's whole path.
        glob = glob.removeprefix(root)
    names = _names(start, glob, deep=bool(glob) or pattern is not None)
    rows = (Row("name", name) for name in names)
    if pattern is not None:
        compiled = _compiled(pattern, re.IGNORECASE if ignore_case else 0)
        secrets = SecretFiles(own) if own else None
        texts = ((name, _text_of(Path(name), secrets, max_bytes)) for name in names)
        rows = (row for name, text in texts for row in _matches(name, text, compiled, margin))
    room, index = _MAX_OUTPUT_CHARACTERS, -1
    for index, row in enumerate(rows):
        if room < 0:
            return _say(Row("more", str(index)))
        if index >= offset:
            _say(row)
            shown = min(len(row.before) + len(row.after), LINE_CHARACTERS)
            room -= len(f"{row.text}:{row.line}:") + shown
    if 0 <= index < offset:
        _say(Row("error", f"There are only {index + 1} results. Give a lower offset."))
    return None


if __name__ == "__main__":
    try:
        main(**json.loads(sys.argv[1]))
    except OverflowError as error:
        _say(Row("error", f"The pattern is not a valid regular expression: {error}."))
    except (OSError, ValueError, RecursionError, re.error) as error:
        _say(Row("error", f"The search failed: {error}. Try a simpler pattern or glob."))
