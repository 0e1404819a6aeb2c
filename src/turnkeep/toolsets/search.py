"""The search behind `list` and `grep`. As a program, its one argument is the query, as JSON.

A pattern can backtrack for hours while it holds the interpreter's lock, and only a process can be
stopped then. It imports little of turnkeep, so that it starts fast.

It finds `Row`s. Its caller, which knows the secrets, does the cutting. Ripgrep only tells it which
files need not be opened, so the answer is the same without it.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from turnkeep.core.secret_files import SecretFiles
from turnkeep.util.decoding import NotText, decode

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

LINE_CHARACTERS = 300
_MAX_OUTPUT_CHARACTERS = 25_000
_NEVER = {".git", ".hg", ".svn"}
# Ripgrep would take these, and mean something else.
_OTHER_DIALECT = re.compile(r"\\[<>AZ]|\\[bB]\{|\[[^\]]*(\[|&&|--|~~)|\(\?[a-z]*[ax]|\{[^}]*\s")
_RIPGREP_OPTIONS = [
    *("--count", "--include-zero", "--max-count=1", "--null", "--with-filename", "--no-config"),
    *("--hidden", "--no-require-git", "--no-ignore-dot", "--no-ignore-global"),
    *("--no-ignore-exclude", "--text", "--crlf", "--encoding=utf-8"),
    *(r"--regexp=\x{FFFD}", r"--regexp=\x00"),  # What is not UTF-8 has to be decoded, or named.
]

Rules = list[tuple[int, "GitIgnoreSpec"]]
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


class Query(NamedTuple):
    root: str
    start: str
    glob: str
    offset: int
    max_bytes: int
    margin: int
    own: list[str] | None
    """Turnkeep's own paths. Without them, files that hold secrets are searched too."""
    denied: list[str]
    """Regular expressions for the paths, in lower case, that rules deny."""
    ripgrep: str | None
    deadline: float
    pattern: str | None = None
    ignore_case: bool = False


class _Folder(NamedTuple):
    name: str
    """From the root, with a slash."""
    rules: Rules
    files: list[os.DirEntry[str]]


class Search:
    def __init__(self, query: Query, say: Callable[[Row], None]) -> None:
        self._query, self._say = query, say
        self._root = Path(query.root).as_posix().rstrip("/") + "/"
        glob = query.glob.strip().strip("\"'`")
        if glob.startswith(self._root):  # The model is told the folder's whole path.
            glob = glob[len(self._root) - 1 :]
        self._glob = glob.removeprefix("./")
        self._secrets = None if query.own is None else SecretFiles(query.own)
        self._secret_inodes: set[int] = set()

    def run(self) -> None:
        """Raises TimeoutError at the deadline."""
        try:
            self._page(self._names() if self._query.pattern is None else self._lines())
        except TimeoutError:
            raise
        except OverflowError as error:
            self._say(Row("error", f"The pattern is not a valid regular expression: {error}."))
        except (OSError, ValueError, RecursionError, re.error) as error:
            self._say(Row("error", f"The search failed: {error}. Try a simpler pattern or glob."))

    def _page(self, rows: Iterable[Row]) -> None:
        room, index, offset = _MAX_OUTPUT_CHARACTERS, -1, self._query.offset
        for index, row in enumerate(rows):
            if room < 0:
                self._say(Row("more", str(index)))
                return
            if index >= offset:
                self._say(row)
                shown = min(len(row.before) + len(row.after), LINE_CHARACTERS)
                room -= len(f"{row.text}:{row.line}:") + shown
        if 0 <= index < offset:
            self._say(Row("error", f"There are only {index + 1} results. Give a lower offset."))

    def _names(self) -> Iterator[Row]:
        if not self._is_folder:
            yield Row("name", self._query.start)
            return
        is_wanted = self._glob_test()
        for folder in self._walk(*self._top(), deep=bool(self._glob)):
            for name in is_wanted([folder.name + entry.name for entry in folder.files]):
                name += "/" * (not self._glob and _is_real_folder(self._root + name))
                if not self._is_ignored(name, folder.rules):
                    yield Row("name", name)

    def _lines(self) -> Iterator[Row]:
        query = self._query
        pattern = self._compiled(query.pattern or "", re.IGNORECASE if query.ignore_case else 0)
        for name in self._files_to_open(pattern) if self._is_folder else [query.start]:
            yield from _matches(name, self._text_of(name), pattern, query.margin)

    def _files_to_open(self, pattern: re.Pattern[str]) -> Iterator[str]:
        with tempfile.TemporaryFile() as counts:
            ripgrep, barren = self._ripgrep(pattern, counts), set[str]()
            folders: Iterable[_Folder] = self._walk(*self._top(), deep=True)
            # Whether a secret file is named must not tell whether it matches.
            marked: Iterable[tuple[_Folder, set[str]]] = ((f, self._guarded(f)) for f in folders)
            if ripgrep:
                marked = [*marked]  # While it works.
                ripgrep.wait()
                counts.seek(0)
                rows = os.fsdecode(b"\n" + counts.read()).replace("\n./", "\n")
                barren = {*re.findall(r"\n([^\0]*)\x000", rows)}
        is_wanted = self._glob_test()
        for folder, guarded in marked:
            names = (folder.name + entry.name for entry in folder.files)
            for name in is_wanted([n for n in names if n not in barren or n in guarded]):
                if not self._is_ignored(name, folder.rules):
                    yield name

    def _ripgrep(self, pattern: re.Pattern[str], output: Any) -> "subprocess.Popen[bytes] | None":
        query = self._query
        if not query.ripgrep or _OTHER_DIALECT.search(pattern.pattern) or "\0" in pattern.pattern:
            return None
        globs = [*filter(None, [self._glob]), *(f"!{name}" for name in _NEVER)]
        program = [query.ripgrep, *_RIPGREP_OPTIONS, *(f"--glob={each}" for each in globs)]
        program += [*["--ignore-case"] * query.ignore_case, f"--regexp={pattern.pattern}"]
        return subprocess.Popen(
            [*program, "--", query.start], cwd=query.root, stdout=output, stderr=subprocess.DEVNULL
        )

    def _guarded(self, folder: _Folder) -> set[str]:
        names = [entry.name for entry in folder.files]
        secret = self._secrets.named_in(self._root + folder.name, names) if self._secrets else []
        for name in secret:
            with suppress(OSError):
                self._secret_inodes.add(Path(self._root, folder.name, name).stat().st_ino)
        if self._secret_inodes:
            secret += [e.name for e in folder.files if e.inode() in self._secret_inodes]
        if self._query.denied:
            secret += [name for name in names if self._is_denied(folder.name + name)]
        return {folder.name + name for name in secret}

    def _is_denied(self, name: str) -> bool:
        return any(re.search(each, (self._root + name).casefold()) for each in self._query.denied)

    @property
    def _is_folder(self) -> bool:
        return Path(self._root, self._query.start).is_dir()

    def _top(self) -> tuple[str, Rules]:
        folder, rules = "", Rules()
        for part in Path(self._query.start).parts:
            folder, rules = f"{folder}{part}/", self._with_rules_of(folder, rules)
        return folder, [] if _is_ignored(folder, rules) else rules  # It was asked for by name.

    def _walk(self, folder: str, rules: Rules, *, deep: bool) -> Iterator[_Folder]:
        """No link is followed. Unless it goes deep, folders count as files."""
        if time.time() > self._query.deadline:
            raise TimeoutError
        files, folders = [], []
        for entry in sorted(os.scandir(self._root + folder), key=attrgetter("name")):
            if entry.name == ".gitignore":
                rules = self._with_rules_of(folder, rules)
            if deep and entry.is_dir(follow_symlinks=False):
                folders.append(entry.name)
            elif entry.name not in _NEVER:
                files.append(entry)
        yield _Folder(folder, rules, files)
        for name in (f"{folder}{each}/" for each in folders if each not in _NEVER):
            if not self._is_ignored(name, rules):
                try:
                    yield from self._walk(name, rules, deep=True)
                except (PermissionError, FileNotFoundError, NotADirectoryError):
                    self._say(Row("closed", name))

    def _with_rules_of(self, folder: str, rules: Rules) -> Rules:
        from pathspec import GitIgnoreSpec

        file = Path(self._root, folder, ".gitignore")
        patterns: list[Any] = []
        with suppress(OSError, NotText):
            is_usable = file.is_file() and not file.is_symlink()
            for line in self._decoded(file.read_bytes()).splitlines() if is_usable else ():
                with suppress(ValueError, re.error):  # Git passes over a malformed line too.
                    patterns += GitIgnoreSpec.from_lines([line], backend="simple").patterns
        return [*rules, (len(folder), GitIgnoreSpec(patterns))] if patterns else rules

    def _is_ignored(self, name: str, rules: Rules) -> bool:
        if is_ignored := _is_ignored(name, rules):
            self._say(Row("ignored", name))
        return is_ignored

    def _glob_test(self) -> Callable[[list[str]], list[str]]:
        if not self._glob:
            return list
        from pathspec import GitIgnoreSpec

        globs, skipped = _alternatives(self._glob), len(self._top()[0])
        matches = GitIgnoreSpec.from_lines(globs).match_file
        # Looking for a glob's longest plain piece is many times quicker than matching it.
        pieces = [max(re.split(r"\[.*\]|\\.|[*?/\s]", glob), key=len) for glob in globs]
        has_piece = re.compile("|".join(map(re.escape, pieces))).search
        return lambda names: [
            name for name in filter(has_piece, names) if matches(name[skipped:]) or matches(name)
        ]

    def _text_of(self, name: str) -> str:
        """Empty for a file that is not searched, and then the cause has been said."""
        path = Path(self._root, name)
        try:
            if path.is_symlink() or not path.is_file():
                return ""
            if self._is_denied(name):
                cause = "denied"
            elif self._secrets and path in self._secrets:
                cause = "secret"
            elif path.stat().st_size > self._query.max_bytes:
                cause = "large"
            else:
                with path.open("rb") as file:
                    check_opened(file.fileno(), path)
                    data = file.read()
                if b"\0\0\0\0" not in data:  # Spares decoding most binary files.
                    return self._decoded(data, name)
                cause = "binary"
        except NotText:
            cause = "binary" if b"\0" in data else "encoding"
        except OSError:
            cause = "closed"
        self._say(Row(cause, name))
        return ""

    def _decoded(self, data: bytes, name: str = "") -> str:
        if data.isascii() and b"\0" not in data:  # There is nothing to find out, which takes long.
            return data.decode()
        decoded = decode(data)
        if decoded.caveat and name:
            self._say(Row("guessed", name))
        return decoded.text

    def _compiled(self, pattern: str, flags: int) -> re.Pattern[str]:
        if re.search(r"\\[|n]|\n", pattern):
            self._say(Row("dialect", "pattern"))
        try:
            return re.compile(pattern, flags)
        except re.error as error:
            self._say(Row("literal", str(error)))
            return re.compile(re.escape(pattern), flags)


def check_opened(descriptor: int, path: Path) -> None:
    """A job in the sandbox could swap in a link between the check of a real path and its use."""
    link = Path(f"/proc/self/fd/{descriptor}")
    if link.is_symlink() and str(link.readlink()).casefold() != str(path).casefold():
        raise OSError(0, "it was moved while it was being opened")


def _is_real_folder(path: str) -> bool:
    return Path(path).is_dir() and not Path(path).is_symlink()


def _is_ignored(name: str, rules: Rules) -> bool:
    verdicts = (spec.check_file(name[start:]).include for start, spec in reversed(rules))
    return next((verdict for verdict in verdicts if verdict is not None), False)


def _alternatives(glob: str) -> list[str]:
    """Models often write *.{js,ts}, which .gitignore's syntax lacks."""
    if not (braces := re.search(r"\{([^{}]*)\}", glob)):
        return [glob]
    before, after = glob[: braces.start()], glob[braces.end() :]
    return [each for word in braces[1].split(",") for each in _alternatives(before + word + after)]


def _matches(name: str, text: str, pattern: re.Pattern[str], margin: int) -> Iterator[Row]:
    lines = text.replace("\r\n", "\n").removesuffix("\n").split("\n") if text else []
    for number, line in enumerate(lines, 1):
        if found := pattern.search(line):
            at, start = found.start(), max(0, found.start() - margin)
            yield Row("match", name, number, start, line[start:at], line[at : at + margin])


if __name__ == "__main__":
    # Each row at once, so that it outlasts the time limit.
    Search(Query(*json.loads(sys.argv[1])), lambda row: print(json.dumps(row), flush=True)).run()
