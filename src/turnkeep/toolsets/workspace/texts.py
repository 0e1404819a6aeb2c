"""A file's text as the model sees it, and the model's changes in the file's own conventions.

The model reads and writes plain line feeds. Whatever it does not change keeps its bytes.
"""

import difflib
import re
from bisect import bisect_left
from itertools import accumulate

from turnkeep.agent.tools import ToolError

_BOM = "\ufeff"
_PAGE_CHARACTERS = 50_000
_LINE_CHARACTERS = 2_000
_CONTEXT_LINES = 3
_LONGEST_COMPARED = 1_000


def plain(text: str) -> str:
    return text.removeprefix(_BOM).replace("\r\n", "\n")


def page(text: str, first: int, count: int) -> str:
    """Numbered lines, and how to get the rest."""
    lines = _lines(plain(text))
    if not lines:
        return "[empty file]"
    if first > len(lines):
        raise ToolError(f"The file has only {len(lines)} lines.")
    shown: list[str] = []
    room = _PAGE_CHARACTERS
    for number, ended in enumerate(lines[first - 1 : first - 1 + count], first):
        line = ended.removesuffix("\n")
        if (excess := len(line) - _LINE_CHARACTERS) > 0:
            line = f"{line[:_LINE_CHARACTERS]} [{excess:,} more characters]"
        shown.append(f"{number}\t{line}")
        if (room := room - len(shown[-1])) < 0:
            break
    if (after := first + len(shown)) <= len(lines):
        shown.append(f"[{len(lines):,} lines in all. Go on with offset={after}.]")
    return "\n".join(shown)


def edited(text: str, old: str, new: str, *, everywhere: bool) -> str:
    old, new = plain(old), plain(new)
    if not old:
        raise ToolError("old_text is empty. To make a file, use write.")
    if old == new:
        raise ToolError("old_text and new_text are the same, so there is nothing to change.")
    seen = text.replace("\r\n", "\n")
    between = seen.split(old)[:-1]
    starts = [end - len(old) for end in accumulate(len(each) + len(old) for each in between)]
    if not starts:
        raise ToolError("old_text is not in the file. Copy it exactly, without the line numbers.")
    if not everywhere and seen.rfind(old) != starts[0]:
        raise ToolError(
            "old_text is in the file more than once. Add lines around it, or set replace_all."
        )
    # Where the model's view lacks a carriage return, to find its positions in the real text.
    dropped = [found.start() - n for n, found in enumerate(re.finditer("\r\n", text))]
    edges = [at + bisect_left(dropped, at) for s in starts for at in (s, s + len(old))]
    kept = zip([0, *edges[1::2]], [*edges[::2], len(text)], strict=True)
    return new.replace("\n", _line_ending(text)).join(text[start:end] for start, end in kept)


def rewritten(text: str | None, content: str) -> str:
    if not text:
        return content
    mark = _BOM if text.startswith(_BOM) else ""
    return mark + plain(content).replace("\n", _line_ending(text))


def diff(name: str, before: str | None, after: str) -> str:
    """A unified diff. A long changed stretch is shown whole: difflib is quadratic, or worse."""
    old, new = _lines(plain(before or "")), _lines(plain(after))
    start = _shared(old, new)
    end = _shared(old[start:][::-1], new[start:][::-1])
    skipped, spare = max(0, start - _CONTEXT_LINES), max(0, end - _CONTEXT_LINES)
    old, new = old[skipped : len(old) - spare], new[skipped : len(new) - spare]
    hunks = (
        difflib.SequenceMatcher(None, old, new).get_grouped_opcodes(_CONTEXT_LINES)
        if max(len(old), len(new)) <= _LONGEST_COMPARED
        else [[("replace", 0, len(old), 0, len(new))]]
    )
    shown = [f"--- {'/dev/null' if before is None else name}\n", f"+++ {name}\n"]
    for hunk in hunks:
        (_, i, _, j, _), (_, _, i_end, _, j_end) = hunk[0], hunk[-1]
        shown.append(f"@@ -{_span(skipped + i, i_end - i)} +{_span(skipped + j, j_end - j)} @@\n")
        for kind, i, i_end, j, j_end in hunk:
            shown += [(" " if kind == "equal" else "-") + line for line in old[i:i_end]]
            shown += ["+" + line for line in new[j:j_end] if kind != "equal"]
    unended = "\n\\ No newline at end of file\n"
    return "".join(line if line.endswith("\n") else line + unended for line in shown).rstrip("\n")


def _span(start: int, length: int) -> str:
    return f"{start + bool(length)},{length}"


def _shared(old: list[str], new: list[str]) -> int:
    differing = (at for at, (a, b) in enumerate(zip(old, new, strict=False)) if a != b)
    return next(differing, min(len(old), len(new)))


def _lines(text: str) -> list[str]:
    """Split at line feeds alone, as grep and editors count; `splitlines` knows more breaks."""
    return re.findall(r"[^\n]+\n?|\n", text)


def _line_ending(text: str) -> str:
    return "\r\n" if 2 * text.count("\r\n") > text.count("\n") else "\n"
