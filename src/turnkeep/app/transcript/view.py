"""The widget that shows blocks. Its position is a block and a line in it, never a line count,
so nothing out of view is ever measured: not on opening, not on a resize."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest
from time import monotonic
from typing import TYPE_CHECKING, ClassVar

from rich.style import Style
from rich.text import Text
from textual import events
from textual.geometry import Offset, Region
from textual.message import Message
from textual.strip import Strip
from textual.widget import Widget

from turnkeep.app.transcript.blocks import Block, Fold
from turnkeep.app.transcript.code import load_lexer
from turnkeep.app.transcript.look import NARROWEST, Look
from turnkeep.app.transcript.painter import Painter, appearance

if TYPE_CHECKING:
    from pygments.lexer import Lexer

_FRAME_SECONDS = 1 / 30
_WHEEL_LINES = _LINES_KEPT_IN_VIEW = 3
_STYLES = (
    *("accent", "bad", "bold", "code", "comment", "faint", "good", "heading", "italic", "keyword"),
    *("link", "literal", "muted", "name", "number", "prompt", "selected", "strike", "string"),
    *("warning", "added", "removed"),
)


class Transcript(Widget):
    COMPONENT_CLASSES: ClassVar[set[str]] = {f"look--{name}" for name in _STYLES}
    ALLOW_SELECT = False

    class ReachedTop(Message):
        """The first block is in view."""

    def __init__(self, blocks: Sequence[Block] = (), *, follow: bool = True) -> None:
        super().__init__()
        self.blocks = list(blocks)
        self._held: tuple[int, int] | None = None if follow else (0, 0)
        """The block and line at the top of the view. None follows the end."""
        self._kept: Block | None = None
        self._look: Look | None = None
        self._unfolded = False
        self._rows: list[tuple[Block, Text]] | None = None
        self._paint: Painter | None = None
        self._lexers: dict[str, Lexer | None] = {}
        self._is_frame_due = False
        self._frame_seconds = _FRAME_SECONDS
        self._drag: tuple[Offset, Offset] | None = None

    # Content

    def add(self, block: Block) -> None:
        self.blocks.append(block)
        self.changed()

    def prepend(self, blocks: Sequence[Block]) -> None:
        self.blocks[:0] = blocks
        if self._held:
            self._held = self._held[0] + len(blocks), self._held[1]
        self._redraw()

    def clear(self) -> None:
        self.blocks.clear()
        self.follow()

    def changed(self) -> None:
        """However often this is called, the screen is drawn once a frame."""
        if not self._is_frame_due:
            self._is_frame_due = True
            self.set_timer(self._frame_seconds, self._draw_frame)

    def toggle_folds(self) -> None:
        self._unfolded = not self._unfolded
        for block in self.blocks:
            if isinstance(block, Fold):
                block.opened = None
        self._restyle()

    # Position

    def follow(self) -> None:
        self._held = None
        self._redraw()

    def keep_in_view(self, block: Block | None) -> None:
        """Follow the end no further than shows this block's last lines, until the user scrolls."""
        self._kept = block
        self._redraw()

    @property
    def can_scroll(self) -> bool:
        return self._end() != (0, 0)

    def move(self, lines: int) -> None:
        index, line = self._top()
        self._kept = None
        line += lines
        while line < 0 and index > 0:
            index -= 1
            line += len(self.blocks[index].lines(self.look))
        while index < len(self.blocks) and line >= len(self.blocks[index].lines(self.look)):
            line -= len(self.blocks[index].lines(self.look))
            index += 1
        self._held = (index, max(line, 0)) if (index, max(line, 0)) < self._end() else None
        if line < 0:
            self.post_message(self.ReachedTop())
        self._redraw()

    def page(self, direction: int) -> None:
        self.move(direction * max(self.size.height - 2, 1))

    def _top(self) -> tuple[int, int]:
        if self._held is None and self._kept and self._kept in self.blocks:
            line = max(len(self._kept.lines(self.look)) - _LINES_KEPT_IN_VIEW, 0)
            return min(self._end(), (self.blocks.index(self._kept), line))
        return self._held or self._end()

    def _end(self) -> tuple[int, int]:
        missing = self.size.height
        for index in range(len(self.blocks) - 1, -1, -1):
            missing -= len(self.blocks[index].lines(self.look))
            if missing <= 0:
                return index, -missing
        return 0, 0

    # Drawing

    @property
    def look(self) -> Look:
        if self._look is None:
            styles = {name: self._style(f"look--{name}") for name in _STYLES}
            width = max(self.size.width, NARROWEST)
            self._look = Look(width, styles, self.app.console, self._lexer, self._unfolded)
        return self._look

    def _style(self, component: str) -> Style:
        """Only what the component sets, but with a translucent colour blended in."""
        own = self.get_component_rich_style(component, partial=True)
        blended = self.get_component_rich_style(component)
        return own + Style(
            color=own.color and blended.color, bgcolor=own.bgcolor and blended.bgcolor
        )

    @property
    def rows(self) -> list[tuple[Block, Text]]:
        """What is in view. Unless that is the end, the last row says that there is more."""
        if self._rows is None:
            index, skipped = self._top()
            height, rows = self.size.height, list[tuple[Block, Text]]()
            while index < len(self.blocks) and len(rows) <= height:
                block = self.blocks[index]
                lines = block.lines(self.look)
                rows += [(block, line) for line in lines[skipped : skipped + height + 1]]
                index, skipped = index + 1, max(skipped - len(lines), 0)
            if len(rows) > height > 1:
                more = self.look.text("↓ more below · PgDn".center(self.look.width), "accent")
                rows[height - 1 :] = [(rows[height][0], more)]
            self._rows = rows
        return self._rows

    def render_lines(self, crop: Region) -> list[Strip]:
        # Textual's own would build each strip anew, for borders and padding that are not here.
        return [self.render_line(y).crop(crop.x, crop.right) for y in crop.line_range]

    def render_line(self, y: int) -> Strip:
        line = self.rows[y][1] if y < len(self.rows) else Text()
        return self._painter.strip(line, self._selected_span(y))

    @property
    def _painter(self) -> Painter:
        if self._paint is None:
            self._paint = Painter(self, self.look.styles["selected"])
        return self._paint

    def _draw_frame(self) -> None:
        """Only rows that changed are sent to the terminal."""
        before, self._rows, self._is_frame_due = self._rows, None, False
        if before is None:
            self.refresh()
            return
        began, rows = monotonic(), self.rows
        # Costly frames come less often, so that most of the time is left for keys.
        self._frame_seconds = min(max(_FRAME_SECONDS, 10 * (monotonic() - began)), 0.2)
        for y, (old, new) in enumerate(zip_longest(before, rows)):
            if not (old and new and appearance(old[1]) == appearance(new[1])):
                self.refresh(Region(0, y, self.size.width, 1))

    def _redraw(self) -> None:
        self._rows = None
        self.refresh()

    def _restyle(self) -> None:
        self._look = self._paint = None
        self._redraw()

    def notify_style_update(self) -> None:
        super().notify_style_update()
        self._restyle()

    def on_resize(self) -> None:
        if self._look and self._look.width != self.size.width:
            self._restyle()
            if self._held and self._held[0] < len(self.blocks):
                index, line = self._held
                self._held = index, min(line, max(len(self.blocks[index].lines(self.look)) - 1, 0))
        self._redraw()

    def _lexer(self, language: str) -> "Lexer | None":
        """None until it has loaded. The code is plain meanwhile, and no key has to wait."""

        async def load() -> None:
            self._lexers[language] = await asyncio.to_thread(load_lexer, language)
            if self._lexers[language] and self._look:
                self._look = replace(self._look)
                self._redraw()

        if language not in self._lexers:
            self._lexers[language] = None
            self.run_worker(load(), group="lexers")
        return self._lexers[language]

    # The mouse: the wheel scrolls, a click folds, and a drag copies

    def on_mouse_scroll_up(self) -> None:
        self.move(-_WHEEL_LINES)

    def on_mouse_scroll_down(self) -> None:
        self.move(_WHEEL_LINES)

    def on_mouse_down(self, event: events.MouseDown) -> None:
        at = event.get_content_offset_capture(self)
        self._drag, self._held = (at, at), self._top()
        self.capture_mouse()

    def on_mouse_move(self, event: events.MouseMove) -> None:
        if self._drag:
            self._drag = self._drag[0], event.get_content_offset_capture(self)
            self.refresh()

    def on_mouse_up(self, event: events.MouseUp) -> None:
        self.release_mouse()
        if not self._drag:
            return
        start, end = self._drag = self._drag[0], event.get_content_offset_capture(self)
        if start != end:
            spans = [(y, span) for y in range(len(self.rows)) if (span := self._selected_span(y))]
            lines = [self.render_line(y).crop(*span).text.rstrip() for y, span in spans]
            self.app.copy_to_clipboard("\n".join(lines))
        elif 0 <= start.y < len(self.rows) and isinstance(block := self.rows[start.y][0], Fold):
            block.toggle(self.look)
        self._drag = None
        self.move(0)

    def _selected_span(self, y: int) -> tuple[int, int] | None:
        if not self._drag or self._drag[0] == self._drag[1]:
            return None
        first, last = sorted(self._drag, key=lambda at: (at.y, at.x))
        if not first.y <= y <= last.y:
            return None
        start, end = first.x if y == first.y else 0, last.x + 1 if y == last.y else self.size.width
        return max(start, 0), max(min(end, self.size.width), 0)
