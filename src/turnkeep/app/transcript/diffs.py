"""A unified diff as coloured lines with their numbers."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from rich.text import Text

from turnkeep.app.transcript.blocks import Block
from turnkeep.app.transcript.look import Look, hang, one_line

_HUNK = re.compile(r"@@ -(\d+)(?:,\d+)? \+(\d+)")
_ROWS_IN_A_BLOCK = 40
_STYLES = {"+": ("good", "added"), "-": ("bad", "removed")}


class Row(NamedTuple):
    number: int | None
    sign: str
    text: str


_GAP = Row(None, "⋮", "")


def rows_of(diff: str, *, is_numbered: bool = True) -> list[Row]:
    """A removed line has its old number, and any other its new one."""
    rows: list[Row] = []
    old = new = -1
    for line in diff.removesuffix("\n").split("\n"):
        sign = line[:1] or " "
        if hunk := _HUNK.match(line):
            old, new = int(hunk[1]), int(hunk[2])
            rows += [_GAP] * bool(rows)
        elif sign == "\\":
            rows += [Row(None, " ", f"({line[2:]})")] * is_numbered
        elif old >= 0:
            number = old if sign == "-" else new
            rows.append(Row(number if is_numbered else None, sign, line[1:]))
            old, new = old + (sign != "+"), new + (sign != "-")
    return rows


def changed_only(rows: Sequence[Row]) -> list[Row]:
    """Without the lines around the changes. Their numbers show where they are."""
    return [row for row in rows if row.sign in _STYLES]


def counts(rows: Sequence[Row], look: Look) -> Text:
    signs = [row.sign for row in rows]
    added, removed = f"+{signs.count('+'):,}", f"-{signs.count('-'):,}"
    return Text.assemble(look.text(added, "good"), " ", look.text(removed, "bad"))


def diff_lines(rows: Sequence[Row], look: Look, width: int, digits: int = 0) -> list[Text]:
    digits = digits or _digits(rows)
    lines = []
    for row in rows:
        colour, background = _STYLES.get(row.sign, ("muted", None))
        number = f"{row.number or '':>{digits}} " if digits else ""
        margin = Text.assemble(look.text(number, "comment"), look.text(f"{row.sign} ", colour))
        body = look.text(row.text.expandtabs(4), colour)
        for line in hang(margin, look.wrap(body, width - margin.cell_len)):
            lines.append(look.filled(line, width, background) if background else line)
    return lines


class Diff(Block):
    """A piece of one, so that only what is in view is drawn."""

    has_gap = False

    def __init__(self, rows: Sequence[Row], digits: int) -> None:
        self.rows, self.digits = rows, digits

    def draw(self, look: Look) -> list[Text]:
        return diff_lines(self.rows, look, look.width, self.digits)


class FileHeading(Block):
    def __init__(self, name: str, rows: Sequence[Row]) -> None:
        self.name, self.rows = name, rows

    def draw(self, look: Look) -> list[Text]:
        name = look.text(f"{one_line(self.name)}  ", "heading")
        return look.wrap(Text.assemble(name, counts(self.rows, look)), look.width)


def diff_blocks(rows: Sequence[Row]) -> list[Block]:
    starts, digits = range(0, len(rows), _ROWS_IN_A_BLOCK), _digits(rows)
    return [Diff(rows[at : at + _ROWS_IN_A_BLOCK], digits) for at in starts]


def _digits(rows: Sequence[Row]) -> int:
    return len(str(max((row.number or 0 for row in rows), default=0) or ""))
