"""Markdown's structure, and where text that is still arriving can be cut for good.

A reply is drawn in pieces of bounded size. Only the last is drawn again when more arrives.
"""

import re
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from markdown_it import MarkdownIt
    from markdown_it.rules_inline import StateInline
    from markdown_it.token import Token

LONGEST_PIECE = 4000
_LONGEST_PARAGRAPH = 2000
_LINES_IN_A_PIECE = 16
_ROWS_IN_A_PIECE = 50
# Code outside backticks that Markdown would take for a link or emphasis, and so change.
_BARE_CODE = re.compile(
    r"""(?<=[\w\])])\[(?![^\]]{0,200}\]\(https?:)  # handlers[0](event)
      | \[(?=[^\]]{0,200}\]\([\w ,]*\))            # [f, g](x)
      | __[a-z][a-z_]{0,40}__                      # __init__
      | (?<=[\w)])\*\*?(?=\w)                       # 2*x*y
    """,
    re.VERBOSE | re.ASCII,
)


class Cut(NamedTuple):
    head: str
    rest: str
    is_inside: bool = False
    """The cut is within a paragraph, list or code block, so no blank line marks it."""
    reopens_code: bool = False
    """`rest` begins with a copy of the opening fence."""


@cache
def parser(*, inline: bool = True) -> "MarkdownIt":
    from markdown_it import MarkdownIt

    # HTML and link definitions stay text: parsed, they would vanish from the screen.
    markdown = MarkdownIt("js-default").disable(["reference", *([] if inline else ["inline"])])
    markdown.inline.ruler.after("text", "bare_code", _bare_code)
    return markdown


def _bare_code(state: "StateInline", silent: bool) -> bool:
    if not (found := _BARE_CODE.match(state.src, state.pos, state.posMax)):
        return False
    if not silent:
        state.pending += found[0]
    state.pos = found.end()
    return True


def code_blocks(source: str) -> list[tuple[str, str]]:
    """The language and the code of each fenced block."""
    tokens = parser(inline=False).parse(source)
    return [(token.info.strip(), token.content) for token in tokens if token.type == "fence"]


def find_cut(source: str) -> Cut | None:
    # An unfinished line may yet turn out to be anything.
    tokens = parser(inline=False).parse(source[: source.rfind("\n") + 1])
    lines = source.split("\n")
    if len(blocks := _starts(tokens, 0)) > 1:
        return Cut(*_halves(lines, blocks[-1]))
    kind = tokens[0].type if tokens else ""
    items = _starts(tokens, 1)
    if kind.endswith("list_open") and len(items) > 1 and _is_long(source, lines):
        return Cut(*_halves(lines, items[-1]), is_inside=bool(lines[items[-1] - 1].strip()))
    if fence := _open_fence(tokens, len(lines) - 1):
        return _cut_code(source, lines, *fence)
    most = _LONGEST_PARAGRAPH if kind in ("", "paragraph_open") else LONGEST_PIECE
    is_too_long = len(source) > most
    if kind == "table_open" and (is_too_long or len(lines) > _ROWS_IN_A_PIECE):
        heading = "\n".join([*lines[blocks[0] : blocks[0] + 2], ""])
        if len(heading) + len(lines[-1]) < LONGEST_PIECE // 2 and lines[-2].strip():
            head, rest = _halves(lines, len(lines) - 2)
            if len(head) > len(heading):
                return Cut(head, heading + rest)
    return Cut(*_halves_at_a_pause(source, most), is_inside=True) if is_too_long else None


def _is_long(source: str, lines: list[str]) -> bool:
    return len(lines) > _LINES_IN_A_PIECE or len(source) > LONGEST_PIECE // 2


def _starts(tokens: list["Token"], level: int) -> list[int]:
    return [token.map[0] for token in tokens if token.level == level and token.map]


def _halves(lines: list[str], at: int) -> tuple[str, str]:
    return "\n".join([*lines[:at], ""]), "\n".join(lines[at:])


def _halves_at_a_pause(source: str, most: int) -> tuple[str, str]:
    found = (source.rfind(pause, most // 2, most) + len(pause) for pause in ("\n", ". ", " "))
    at = next((at for at in found if at > most // 2), most)
    return source[:at], source[at:]


def _open_fence(tokens: list["Token"], line_count: int) -> tuple[str, str] | None:
    """If the text ends inside a code block: a line that opens it again, and its code so far."""
    enclosing: list[Token] = []
    for token in tokens:
        if token.nesting > 0:
            enclosing.append(token)
        elif token.nesting < 0:
            enclosing.pop()
        elif token.type == "fence" and token.map:
            last_line = token.map[0] + token.content.count("\n")
            if last_line + 1 == line_count:
                marks = [t for t in enclosing if t.type in ("list_item_open", "blockquote_open")]
                margin = "".join(f"{mark.info}{mark.markup} " for mark in marks)
                return f"{margin}{token.markup}{token.info[:40]}\n", token.content
    return None


def _cut_code(source: str, lines: list[str], opening: str, code: str) -> Cut | None:
    if len(source) > LONGEST_PIECE and len(opening) < LONGEST_PIECE // 4:
        head, rest = _halves_at_a_pause(source, LONGEST_PIECE)
    elif code.count("\n") > _LINES_IN_A_PIECE and not _ends_in_a_string(code, lines[-2]):
        head, rest = _halves(lines, len(lines) - 2)
    else:
        return None
    return Cut(head, opening + rest, is_inside=True, reopens_code=True)


def _ends_in_a_string(code: str, last_line: str) -> bool:
    """Each piece is highlighted alone, so a cut should not fall in a string or a comment."""
    before = code[: -len(last_line) - 1]
    is_quoted = any(before.count(quote) % 2 for quote in ('"""', "'''", "`"))
    return is_quoted or before.rfind("/*") > before.rfind("*/")
