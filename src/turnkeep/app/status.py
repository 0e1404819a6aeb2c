"""The two lines of state: what the app is doing, and what the session has used."""

from time import monotonic

from textual.content import Content
from textual.widgets import Static

from turnkeep import Usage
from turnkeep.app.transcript.look import one_line

_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_METER_CELLS = 6
_NEARLY_FULL = 0.8


class Activity(Static):
    """A spinner with the step in hand, or a hint when there is none."""

    def __init__(self) -> None:
        super().__init__()
        self.doing: str | None = None
        self._began = 0.0
        self._width = 0

    def on_mount(self) -> None:
        self._ticker = self.set_interval(0.1, self._show, pause=True)
        self._show()

    def begin(self, doing: str) -> None:
        self.doing, self._began = doing, monotonic()
        self._ticker.resume()
        self._show()

    def end(self) -> None:
        self.doing = None
        self._ticker.pause()
        self._show()

    def _show(self) -> None:
        shown = Content("F1 help")
        if self.doing:
            seconds = monotonic() - self._began
            spinner = _SPINNER[int(seconds * 10) % len(_SPINNER)]
            step = f"{spinner} {one_line(self.doing, 56)} {seconds:.0f}s"
            shown = Content.assemble((step, "$text-primary"), " · Esc stops")
        self.update(shown, layout=len(shown) != self._width)
        self._width = len(shown)


class StatusRow(Static):
    def show(self, total: Usage, last: Usage, fill: float | None, modes: list[str]) -> None:
        """Tokens, cache hits and cost are the session's. The speed is the last reply's."""
        parts = [Content.styled(mode, "$text-warning") for mode in modes]
        if fill is not None:
            full = min(round(fill * _METER_CELLS), _METER_CELLS)
            colour = "$text-warning" if fill >= _NEARLY_FULL else "$text-primary"
            meter = ("━" * full, colour), ("━" * (_METER_CELLS - full), "$foreground 20%")
            parts.append(Content.assemble(*meter, f" {fill:.0%} context"))
        sent, hits = total.prompt_tokens, total.cache_read_tokens
        figures = (
            (_short(sent), "{} in"),
            (_short(total.output_tokens), "{} out"),
            (hits / sent if hits and sent else hits, "{:.0%} cached"),
            (total.cost, "${:.2f}" if (total.cost or 0) >= 1 else "${:.4f}"),
            (last.tokens_per_second, "{:,.0f} tok/s"),
        )
        parts += [Content(form.format(value)) for value, form in figures if value is not None]
        self.update(Content(" · ").join(parts), layout=False)


def _short(count: int | None) -> str | None:
    if count is None:
        return None
    if count >= 1_000_000:
        return f"{count / 1e6:.1f}M"
    return f"{count / 1e3:.1f}k" if count >= 1000 else str(count)
