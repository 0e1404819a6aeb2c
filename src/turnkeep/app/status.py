"""The two lines of state: what the app is doing, and what the session has used."""

from collections.abc import Sequence
from time import monotonic

from textual.content import Content
from textual.widgets import Static

from turnkeep import Usage
from turnkeep.app.transcript.look import one_line
from turnkeep.app.wording import counted

_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_MODE_COLOURS = {"ask": "$text-primary", "auto": "$text-warning", "read-only": "$text-success"}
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
    _state: tuple[str | None, int] = None, 0
    _figures: Sequence[Content] = ()

    def show_state(self, mode: str | None, jobs: int) -> None:
        if (mode, jobs) != self._state:
            self._state = mode, jobs
            self._show()

    def show_usage(self, total: Usage, last: Usage, fill: float | None) -> None:
        """Tokens, cache hits and cost are the session's. The speed is the last reply's."""
        parts = []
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
        self._figures = parts
        self._show()

    def _show(self) -> None:
        (mode, jobs), parts = self._state, []
        if mode:
            hint = " mode" if self._figures else " mode (Shift+Tab changes it)"
            parts.append(Content.assemble((mode, f"bold {_MODE_COLOURS[mode]}"), hint))
        if jobs:
            parts.append(Content.styled(counted(jobs, "job"), "$text-accent"))
        self.update(Content(" · ").join([*parts, *self._figures]), layout=False)


def _short(count: int | None) -> str | None:
    if count is None:
        return None
    if count >= 1_000_000:
        return f"{count / 1e6:.1f}M"
    return f"{count / 1e3:.1f}k" if count >= 1000 else str(count)
