"""A file's text as the model sees it, and the model's changes in the file's own conventions.

The model reads and writes plain line feeds. Whatever it does not change keeps its bytes.
"""

import difflib
import re
from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

from turnkeep.core.secrets import REDACTED
from turnkeep.tools.tool import ToolError
from turnkeep.toolsets.output import Redact

_BOM = "\ufeff"
_PAGE_CHARACTERS = 50_000
_LINE_CHARACTERS = 2_000
_CONTEXT_LINES = 3
_WINDOW_LINES, _MAX_WINDOW_LINES = 24, 6_000
_NEAREST_LINES = 40
_LINE_NUMBER = re.compile(r"^ *\d+(?:\t|→|$)", re.MULTILINE)


def plain(text: str) -> str:
    return text.removeprefix(_BOM).replace("\r\n", "\n")


def page(text: str, first: int, count: int, column: int = 1) -> str:
    """Numbered lines, and how to get the rest. The first of them begins at `column`."""
    lines = _lines(plain(text))
    if not lines:
        return "[empty file]"
    if first > len(lines):
        raise ToolError(f"The file has only {len(lines)} lines.")
    if column > (length := len(lines[first - 1])):
        raise ToolError(f"Line {first} ends at column {length}.")
    shown: list[str] = []
    room = _PAGE_CHARACTERS
    for number, ended in enumerate(lines[first - 1 : first - 1 + count], first):
        start = column - 1 if number == first else 0
        end = start + (_PAGE_CHARACTERS if start else _LINE_CHARACTERS)
        shown.append(f"{number}\t" + ended[start:end].removesuffix("\n"))
        if (excess := len(ended) - ended.endswith("\n") - end) > 0:
            shown[-1] += f" [{excess:,} more characters: read offset={number}, column={end + 1}]"
        if (room := room - len(shown[-1])) < 0:
            break
    if (after := first + len(shown)) <= len(lines):
        shown.append(f"[{len(lines):,} lines in all. Go on with offset={after}.]")
    return "\n".join(shown)


def edited(text: str, old: str, new: str, *, everywhere: bool, redact: Redact = str) -> str:
    old, new, seen = plain(old), plain(new), plain(text)
    if not old:
        raise ToolError("old_text is empty. Give the lines to add to, or use write.")
    if old not in seen:
        old, new = _mended(seen, old, new)
    if old == new:
        raise ToolError("old_text and new_text are the same, so there is nothing to change.")
    between = seen.split(old)[:-1]
    starts = [end - len(old) for end in accumulate(len(each) + len(old) for each in between)]
    if not starts:
        raise ToolError(f"old_text is not in the file. {_advice(redact(seen), old)}")
    if not everywhere and seen.rfind(old) != starts[0]:
        places = sorted({seen.count("\n", 0, at) + 1 for at in (*starts[:9], seen.rfind(old))})
        raise ToolError(
            f"old_text is in the file more than once, as at line {', '.join(map(str, places))}. "
            "Add lines around it, or set replace_all."
        )
    # Where the model's view lacks a carriage return, to find its positions in the real text.
    dropped = [found.start() - n for n, found in enumerate(re.finditer("\r\n", text))]
    edges = [at + bisect_left(dropped, at) for s in starts for at in (s, s + len(old))]
    kept = zip([0, *edges[1::2]], [*edges[::2], len(text)], strict=True)
    return new.replace("\n", _line_ending(text)).join(text[start:end] for start, end in kept)


def _mended(seen: str, old: str, new: str) -> tuple[str, str]:
    """For an old text that was copied with its line numbers, or without spaces at line ends."""
    is_numbered = all(map(_LINE_NUMBER.match, _lines(old))) and re.search("[\t→]", old)
    # Where the file's own lines begin so, it is a table, and the number may be a wrong value.
    if is_numbered and not re.search(r"^ *\d+\t", seen, re.MULTILINE):
        old, new = _LINE_NUMBER.sub("", old) or old, _LINE_NUMBER.sub("", new)
    if old in seen or not old.strip():
        return old, new
    lines, wanted = seen.split("\n"), [line.rstrip() for line in old.removesuffix("\n").split("\n")]
    trimmed, sought = ("\n" + "\n".join(map(str.rstrip, each)) + "\n" for each in (lines, wanted))
    if 0 <= (at := trimmed.find(sought)) == trimmed.rfind(sought):
        first = trimmed.count("\n", 0, at)
        found = "\n".join(lines[first : first + len(wanted)])
        if old.endswith("\n") and first + len(wanted) == len(lines):  # The file ends without one.
            return found, new.removesuffix("\n")
        return found + "\n" * old.endswith("\n"), new
    return old, new


def _advice(seen: str, old: str) -> str:
    if REDACTED in old:
        return f"{REDACTED} stands for a secret. Choose an old_text beside it."
    lines, wanted = seen.split("\n"), [line.strip() for line in old.strip().split("\n")]
    # Each line that is in the file votes for where the text would begin.
    offsets = {line: at for at, line in enumerate(wanted) if len(line) > 3}
    stripped = enumerate(map(str.strip, lines))
    votes = Counter(at - offsets[line] for at, line in stripped if line in offsets)
    if not votes:
        longest = max(wanted, key=len)
        sought = _trigrams(longest)
        shared, _, at = max(
            (len(sought & _trigrams(line)), -len(line), at) for at, line in enumerate(lines)
        )
        if 3 * shared <= len(sought):
            return "Nothing in it is close. Read it again, or use grep to find the right file."
        votes[at - wanted.index(longest)] = 1
    first = max(0, votes.most_common(1)[0][0])
    nearest = page(seen, first + 1, min(len(wanted), _NEAREST_LINES))
    if nearest.endswith(".]") and len(wanted) <= _NEAREST_LINES:
        nearest = re.sub(r"\n\[.*\Z", "", nearest)
    return f"Copy it exactly, without the line numbers. The nearest text is:\n{nearest}"


def _trigrams(line: str) -> set[str]:
    line = line[:_LINE_CHARACTERS].casefold()
    return {line[at : at + 3] for at in range(len(line) - 2)}


def rewritten(text: str, content: str) -> str:
    return plain(content).replace("\n", _line_ending(text)) if text else content


@dataclass(frozen=True)
class FileChange:
    path: str
    before: str | None
    """None if there was no such file."""
    after: str | None

    @cached_property
    def diff(self) -> str:
        return _diff(self.path, self.before, self.after)

    @property
    def added(self) -> int:
        return self.diff.count("\n+") - 1

    @property
    def removed(self) -> int:
        return self.diff.count("\n-")


def _diff(name: str, before: str | None, after: str | None) -> str:
    old, new = _lines(plain(before or "")), _lines(plain(after or ""))
    matcher = difflib.SequenceMatcher[str]()
    matcher.get_opcodes = lambda: _opcodes(old, new)  # type: ignore[method-assign]
    names = ["/dev/null" if text is None else name.replace("\n", "\\n") for text in (before, after)]
    shown = [f"--- {names[0]}\n", f"+++ {names[1]}\n"]
    for hunk in matcher.get_grouped_opcodes(_CONTEXT_LINES):
        (_, i, _, j, _), (_, _, i_end, _, j_end) = hunk[0], hunk[-1]
        shown.append(f"@@ -{_span(i, i_end - i)} +{_span(j, j_end - j)} @@\n")
        for kind, i, i_end, j, j_end in hunk:
            shown += [(" " if kind == "equal" else "-") + line for line in old[i:i_end]]
            shown += ["+" + line for line in new[j:j_end] if kind != "equal"]
    unended = "\n\\ No newline at end of file\n"
    return "".join(line if line.endswith("\n") else line + unended for line in shown).rstrip("\n")


def _opcodes(old: list[str], new: list[str]) -> list[Any]:
    """difflib is quadratic or worse, so it gets a window at a time, from each difference on."""
    codes: list[Any] = []
    i = j = 0
    size = _WINDOW_LINES
    while i < len(old) or j < len(new):
        start = i, j
        while i < len(old) and j < len(new) and old[i] == new[j]:
            i, j = i + 1, j + 1
        if (i, j) != start:
            codes.append(("equal", start[0], i, start[1], j))
            continue
        windows = old[i : i + size], new[j : j + size]
        first = difflib.SequenceMatcher(None, *windows).get_matching_blocks()[0]
        if not first.size and size < min(_MAX_WINDOW_LINES, max(len(old) - i, len(new) - j)):
            size *= 4
            continue
        codes.append(("replace", i, i + first.a, j, j + first.b))
        i, j, size = i + first.a, j + first.b, _WINDOW_LINES
    return codes


def _span(start: int, length: int) -> str:
    return f"{start + bool(length)},{length}"


def _lines(text: str) -> list[str]:
    """Split at line feeds alone, as grep and editors count; `splitlines` knows more breaks."""
    return re.findall(r"[^\n]+\n?|\n", text)


def _line_ending(text: str) -> str:
    return "\r\n" if 2 * text.count("\r\n") > text.count("\n") else "\n"
