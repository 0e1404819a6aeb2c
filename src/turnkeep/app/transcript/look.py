"""What a block needs to draw itself, and the ways in which lines are shaped."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rich.cells import cell_len
from rich.console import Console
from rich.style import Style
from rich.text import Text

from turnkeep import printable
from turnkeep.util.text import one_line as _one_line

if TYPE_CHECKING:
    from pygments.lexer import Lexer

NARROWEST = 8


@dataclass(frozen=True, eq=False)
class Look:
    """A block keeps its lines until it is given another Look."""

    width: int
    styles: Mapping[str, Style]
    console: Console
    lexer: Callable[[str], "Lexer | None"]
    unfolded: bool = False

    def text(self, words: str, style: str | None = None) -> Text:
        text = Text()
        text.append(printable(words).replace("\r\n", "\n"), style and self.styles[style])
        return text

    def wrap(self, text: Text, width: int) -> list[Text]:
        if "\n" not in text.plain and "\t" not in text.plain and text.cell_len <= width:
            return [text]
        return list(text.wrap(self.console, max(width, NARROWEST), overflow="fold", tab_size=4))

    def beside(self, first: Text, body: Text, rest: Text | None = None) -> list[Text]:
        """The body, wrapped to the right of a margin."""
        return hang(first, self.wrap(body, self.width - first.cell_len), rest)

    def clipped(self, text: Text) -> Text:
        text.truncate(self.width, overflow="ellipsis")
        return text

    def filled(self, line: Text, width: int, style: str) -> Text:
        """The line on a background of the whole width."""
        return Text.assemble(line, " " * (width - line.cell_len), style=self.styles[style])


def hang(first: Text, lines: Iterable[Text], rest: Text | None = None) -> list[Text]:
    """The lines behind a margin, which by default is blank after the first."""
    rest = Text(" " * cell_len(first.plain)) if rest is None else rest
    return [Text.assemble(rest if at else first, line) for at, line in enumerate(lines)]


def one_line(words: str, most: int = 300) -> str:
    return _one_line(words, most)
