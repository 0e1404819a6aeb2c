"""The things that a conversation is made of. Each draws itself when it comes into view."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Literal

from rich.text import Text

from turnkeep.app.transcript.code import code_lines
from turnkeep.app.transcript.look import Look, hang, one_line
from turnkeep.app.transcript.markdown import markdown_lines
from turnkeep.app.wording import counted

_FOLDED_PROMPT_LINES = 10
_CHARACTERS_AT_EACH_END = 10_000
_LINES_AT_EACH_END = 150
_MARKS = {"muted": "· ", "warning": "! ", "bad": "✗ "}

Tone = Literal["muted", "warning", "bad"]


class Block(ABC):
    has_gap = True
    """Whether a blank line comes before it."""
    is_void = False
    """Taken back. It keeps its place, since the view's position counts blocks."""
    _drawn: tuple[Look, list[Text]] | None = None

    def lines(self, look: Look) -> list[Text]:
        if self.is_void:
            return []
        if self._drawn is None or self._drawn[0] is not look:
            lines = self.draw(look)
            self._drawn = look, [Text(), *lines] if self.has_gap and lines else lines
        return self._drawn[1]

    def changed(self) -> None:
        self._drawn = None

    @abstractmethod
    def draw(self, look: Look) -> list[Text]: ...


class Fold(Block):
    """A block with more to show. It follows the key that opens them all, until it is clicked."""

    opened: bool | None = None

    def is_open(self, look: Look) -> bool:
        return look.unfolded if self.opened is None else self.opened

    def toggle(self, look: Look) -> None:
        self.opened = not self.is_open(look)
        self.changed()

    def arrow(self, look: Look) -> Text:
        return look.text("▾ " if self.is_open(look) else "▸ ", "muted")


class Prompt(Fold):
    def __init__(self, text: str, attachments: Sequence[str] = ()) -> None:
        self.text = text
        self.attachments = attachments

    def draw(self, look: Look) -> list[Text]:
        shown = self.text
        if not self.is_open(look):
            start = shown[: _FOLDED_PROMPT_LINES * look.width]
            shown = "\n".join(start.split("\n")[:_FOLDED_PROMPT_LINES])
        body = look.text(bounded(shown))
        if hidden := self.text[len(shown) :].strip():
            body.append_text(look.text(f"\n▸ {count_lines(hidden)} more", "muted"))
        for name in self.attachments:
            body.append_text(look.text(f"\n+ {one_line(name)}", "muted"))
        lines = look.beside(look.text("> ", "heading"), body)
        return [look.filled(line, look.width, "prompt") for line in lines]


class Prose(Block):
    """A piece of an answer, or of the reasoning under a fold."""

    def __init__(self, source: str = "", under: "Reasoning | None" = None) -> None:
        self.source = source
        self.under = under
        self.reopens_code = False

    def lines(self, look: Look) -> list[Text]:
        return [] if self.under and not self.under.is_open(look) else super().lines(look)

    def draw(self, look: Look) -> list[Text]:
        margin = 2 if self.under else 0
        lines = markdown_lines(self.source, look, look.width - margin)[self.reopens_code :]
        if self.under:
            lines = hang(Text("  "), lines)
            for line in lines:
                line.stylize_before(look.styles["muted"])
        return lines


class Reasoning(Fold):
    """The line above the model's thinking. While that arrives, it shows the latest words."""

    latest: str | None = None

    def draw(self, look: Look) -> list[Text]:
        words = "Reasoning"
        if self.latest is not None and not self.is_open(look):
            words += "  " + one_line(self.latest)[-max(look.width - 14, 1) :]
        return [look.clipped(Text.assemble(self.arrow(look), look.text(words, "muted")))]


class Code(Block):
    """A few lines of a command, or of a call's arguments."""

    has_gap = False

    def __init__(self, source: str, language: str = "") -> None:
        self.source = source
        self.language = language

    def draw(self, look: Look) -> list[Text]:
        return code_lines(self.source, self.language, look, look.width)


class Notice(Block):
    def __init__(self, text: str, tone: Tone = "muted", advice: str = "") -> None:
        self.text = text
        self.tone = tone
        self.advice = advice

    def draw(self, look: Look) -> list[Text]:
        body = look.text(bounded(self.text), self.tone)
        if self.advice:
            body.append_text(look.text(f"\n{self.advice}", "muted"))
        return look.beside(look.text(_MARKS[self.tone], self.tone), body)


class Listing(Block):
    """A title over names and what they mean."""

    def __init__(self, title: str, rows: Sequence[tuple[str, str]]) -> None:
        self.title = title
        self.rows = rows

    def draw(self, look: Look) -> list[Text]:
        lines = look.wrap(look.text(self.title, "heading"), look.width)
        room = max((len(name) for name, _ in self.rows), default=0)
        for name, meaning in self.rows:
            margin = look.text(f"  {one_line(name)}", "literal")
            margin.truncate(min(room + 2, look.width // 2), overflow="ellipsis", pad=True)
            lines += look.beside(margin.append("  "), look.text(meaning))
        return lines


class Welcome(Block):
    def __init__(self, whereabouts: str) -> None:
        self.whereabouts = whereabouts

    def draw(self, look: Look) -> list[Text]:
        hints = "Enter sends · Ctrl+J new line · Ctrl+R sessions · Ctrl+P all commands"
        text = look.text("turnkeep", "heading")
        text.append_text(look.text(f"  {self.whereabouts}\n{hints}", "muted"))
        return look.wrap(text, look.width)


def count_lines(text: str) -> str:
    return counted(text.count("\n") + 1, "line")


def bounded(text: str) -> str:
    """Of a long text, both ends."""
    head = "\n".join(text[:_CHARACTERS_AT_EACH_END].split("\n")[:_LINES_AT_EACH_END])
    tail = "\n".join(text[-_CHARACTERS_AT_EACH_END:].split("\n")[-_LINES_AT_EACH_END:])
    if (left_out := len(text) - len(head) - len(tail)) <= 0:
        return text
    return f"{head}\n… {left_out:,} characters not shown …\n{tail}"
