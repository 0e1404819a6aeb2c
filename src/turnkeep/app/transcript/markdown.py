"""Markdown as styled lines of a given width."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from rich.text import Text

from turnkeep import printable
from turnkeep.app.transcript.code import code_block
from turnkeep.app.transcript.look import Look, hang
from turnkeep.app.transcript.syntax import parser

if TYPE_CHECKING:
    from markdown_it.token import Token
    from markdown_it.tree import SyntaxTreeNode as Node

_INLINE_STYLES = {"strong": "bold", "em": "italic", "s": "strike", "a": "link"}
_COLUMN_GAP = 2


def markdown_lines(source: str, look: Look, width: int) -> list[Text]:
    from markdown_it.tree import SyntaxTreeNode

    return _blocks(SyntaxTreeNode(parser(inline=False).parse(source)).children, look, width)


def _blocks(nodes: Sequence["Node"], look: Look, width: int, *, tight: bool = False) -> list[Text]:
    lines: list[Text] = []
    for node in nodes:
        if lines and not tight:
            lines.append(Text())
        lines += _block(node, look, width)
    return lines


def _block(node: "Node", look: Look, width: int) -> list[Text]:
    match node.type:
        case "fence" | "code_block":
            return code_block(node.content, node.info, look, width)
        case "heading":
            text = _inline(node, look)
            text.stylize_before(look.styles["heading" if node.tag in ("h1", "h2") else "bold"])
            return look.wrap(text, width)
        case "bullet_list" | "ordered_list":
            return _list(node, look, width)
        case "blockquote":
            bar = look.text("▎ ", "muted")
            return hang(bar, _blocks(node.children, look, width - 2), bar)
        case "table":
            return _table(node, look, width)
        case "hr":
            return [look.text("─" * width, "faint")]
    return look.wrap(_inline(node, look), width)


def _list(node: "Node", look: Look, width: int) -> list[Text]:
    parts = (part for item in node.children for part in item.children)
    tight = all(part.hidden for part in parts if part.type == "paragraph")
    lines: list[Text] = []
    for number, item in enumerate(node.children, int(node.attrs.get("start", 1))):
        marker = f"{number}. " if node.type == "ordered_list" else "• "
        body = _blocks(item.children, look, width - len(marker), tight=tight)
        if lines and not tight:
            lines.append(Text())
        lines += hang(look.text(marker, "accent"), body or [Text()])
    return lines


def _table(node: "Node", look: Look, width: int) -> list[Text]:
    rows = [row for section in node.children for row in section.children]
    cells = [[_inline(cell, look) for cell in row.children] for row in rows]
    for cell in cells[0]:
        cell.stylize(look.styles["bold"])
    wanted = [max(1, *(cell.cell_len for cell in column)) for column in zip(*cells, strict=True)]
    widths = _fit(wanted, width - _COLUMN_GAP * (len(wanted) - 1))
    if any(got < min(wish, 8) for got, wish in zip(widths, wanted, strict=True)):
        return _records(cells, look, width)
    to_the_right = ["right" in str(cell.attrs.get("style")) for cell in rows[0].children]
    lines = []
    for row in cells:
        wrapped = [look.wrap(cell, room) for cell, room in zip(row, widths, strict=True)]
        for at in range(max(map(len, wrapped))):
            parts = [cell[at] if at < len(cell) else Text() for cell in wrapped]
            for part, room, is_right in zip(parts, widths, to_the_right, strict=True):
                part.align("right" if is_right else "left", room)
            lines.append(Text(" " * _COLUMN_GAP).join(parts))
        if row is cells[0]:
            lines.append(look.text((" " * _COLUMN_GAP).join("─" * w for w in widths), "faint"))
    return lines


def _fit(wanted: list[int], room: int) -> list[int]:
    """Narrow columns get what they want, and the others share the rest."""
    widths = list(wanted)
    for done, at in enumerate(sorted(range(len(wanted)), key=wanted.__getitem__)):
        widths[at] = min(wanted[at], room // (len(wanted) - done))
        room -= widths[at]
    return widths


def _records(cells: list[list[Text]], look: Look, width: int) -> list[Text]:
    """A table too wide for columns, one field a line."""
    lines = []
    for row in cells[1:] or [[Text()] * len(cells[0])]:
        for name, cell in zip(cells[0], row, strict=True):
            lines += look.wrap(Text.assemble(name, ": ", cell), width)
        lines.append(Text())
    return lines[:-1]


def _inline(node: "Node", look: Look) -> Text:
    source = "".join(child.content for child in node.children)
    text = Text()
    opened: list[tuple[Token, int]] = []
    for token in parser().parseInline(source)[0].children or ():
        start = len(text)
        if token.nesting > 0:
            opened.append((token, start))
        elif token.nesting < 0:
            token, start = opened.pop()
            text.stylize(look.styles[_INLINE_STYLES[token.tag]], start)
        elif token.tag == "br":
            text.append("\n")
        else:
            text.append(printable(token.content), look.styles["literal"] if token.tag else None)
        # The address is always in sight, so a link cannot pass for another.
        address = token.attrs.get("href") or token.attrs.get("src")
        is_open = opened and opened[-1][0] is token
        if address and not is_open and address != text.plain[start:]:
            text.append(printable(f" ({address})"), look.styles["muted"])
    return text
