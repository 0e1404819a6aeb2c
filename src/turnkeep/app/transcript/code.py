"""Highlighted code and diffs."""

from functools import cache
from typing import TYPE_CHECKING

from rich.text import Text

from turnkeep import printable
from turnkeep.app.transcript.look import Look, one_line

if TYPE_CHECKING:
    from pygments.lexer import Lexer

# Some lexers take far more than linear time over a long line.
_LONGEST_HIGHLIGHTED_LINE = 500
_STYLES = {
    "Comment": "comment",
    "Generic.Deleted": "bad",
    "Generic.Heading": "muted",
    "Generic.Inserted": "good",
    "Generic.Subheading": "name",
    "Keyword": "keyword",
    "Literal.Number": "number",
    "Literal.String": "string",
    "Name.Attribute": "number",
    "Name.Builtin": "name",
    "Name.Class": "name",
    "Name.Decorator": "number",
    "Name.Function": "name",
    "Name.Tag": "name",
    "Name.Variable": "number",
    "Operator.Word": "keyword",
}


def load_lexer(language: str) -> "Lexer | None":
    """Slow the first time for each language, so it belongs in a thread."""
    from pygments.lexers import get_lexer_by_name
    from pygments.util import ClassNotFound

    try:
        return get_lexer_by_name(language, stripnl=False)
    except ClassNotFound:
        return None


def code_block(source: str, info: str, look: Look, width: int) -> list[Text]:
    """A first line that names the language, then the code."""
    language = one_line(info, 30).partition(" ")[0].lower()
    label = look.text(language.rjust(width - 2), "comment")
    lines = [label, *code_lines(source, language, look, width - 2)]
    return [look.filled(Text.assemble(" ", line), width, "code") for line in lines]


def code_lines(source: str, language: str, look: Look, width: int) -> list[Text]:
    source = printable(source).replace("\r\n", "\n").removesuffix("\n").expandtabs(4)
    plain = source.split("\n")
    lexer = look.lexer(language) if language else None
    if lexer is None or max(map(len, plain)) > _LONGEST_HIGHLIGHTED_LINE:
        lines = [Text(line) for line in plain]
    else:
        lines = [Text()]
        for token, value in lexer.get_tokens(source + "\n"):
            style = look.styles.get(_style_of(token))
            for at, part in enumerate(value.split("\n")):
                if at:
                    lines.append(Text())
                lines[-1].append(part, style)
        del lines[len(plain) :]
    return [part for line in lines for part in look.wrap(line, width)]


@cache
def _style_of(token: tuple[str, ...]) -> str:
    return _STYLES.get(".".join(token[:2])) or _STYLES.get("".join(token[:1]), "")
