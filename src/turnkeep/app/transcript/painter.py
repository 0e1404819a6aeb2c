"""Lines as strips of cells. A line that only moved up the screen keeps its strip."""

from collections.abc import Hashable

from rich.segment import Segment
from rich.style import Style
from rich.text import Text
from textual.cache import LRUCache
from textual.strip import Strip
from textual.widget import Widget

_MAX_STRIPS = 400


def appearance(line: Text) -> Hashable:
    return line.plain, line.style, *line.spans


class Painter:
    """Good for one width and one theme."""

    def __init__(self, widget: Widget, selected: Style) -> None:
        self._console = widget.app.console
        self._width = widget.size.width
        self._base = widget.rich_style
        self._selected = selected
        self._filters = widget.get_line_filters()
        self._background = widget.background_colors[1]
        self._strips = LRUCache[Hashable, Strip](_MAX_STRIPS)

    def strip(self, line: Text, selected: tuple[int, int] | None = None) -> Strip:
        key = appearance(line)
        if (strip := self._strips.get(key)) is None:
            self._strips[key] = strip = self._paint(line)
        if selected is None:
            return strip
        start, end = selected
        marked = strip.crop(start, end).apply_style(self._selected)
        return Strip.join([strip.crop(0, start), marked, strip.crop(end)])

    def _paint(self, line: Text) -> Strip:
        style = self._base + self._console.get_style(line.style)
        segments = list(Segment.apply_style(line.render(self._console), style))
        strip = Strip(Segment.adjust_line_length(segments, self._width, self._base), self._width)
        for each in self._filters:  # Such as the one for NO_COLOR.
            strip = strip.apply_filter(each, self._background)
        return strip
