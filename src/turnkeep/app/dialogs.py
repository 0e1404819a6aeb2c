"""Dialogs: pick from a list, type a line, or read a page. Escape closes each, and gives None."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, ClassVar, NamedTuple, TypeVar

from textual import events
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.content import Content
from textual.screen import ModalScreen
from textual.widgets import Input, OptionList, Static

from turnkeep import TurnkeepError, printable
from turnkeep.app.keys import edit_in_order
from turnkeep.app.transcript.blocks import Block
from turnkeep.app.transcript.look import one_line
from turnkeep.app.transcript.view import Transcript

T = TypeVar("T")

_MAX_SHOWN = 200
_WIDEST_LABEL = 42
_ROWS_AROUND_A_LIST = 8


class Choice(NamedTuple):
    value: Any
    label: str
    detail: str = ""


Search = Callable[[str], Awaitable[Sequence[Choice]]]


def among(choices: Sequence[Choice]) -> Search:
    """A search for the choices that hold every word typed. Those that begin so come first."""

    async def search(query: str) -> list[Choice]:
        words = query.lower().split()
        found = [c for c in choices if all(w in f"{c.label} {c.detail}".lower() for w in words)]
        return sorted(found, key=lambda choice: not choice.label.lower().startswith(query.lower()))

    return search


class Line(Input):
    def validate_value(self, value: str) -> str:
        return printable(value)

    async def on_key(self, event: events.Key) -> None:
        await edit_in_order(self, event)


class Options(OptionList):
    def __init__(self, *options: str | Content) -> None:
        super().__init__(*options, compact=True)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        # Textual raises KeyError for a page move in a list that is not laid out yet.
        return not action.startswith("page_") or bool(self.scrollable_content_region)


class Dialog(ModalScreen[T | None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,ctrl+c", "answer(None)", show=False)]

    def __init__(self, heading: str, hint: str) -> None:
        super().__init__()
        self._heading = heading
        self._hint = hint

    def frame(self) -> Vertical:
        frame = Vertical(classes="dialog")
        frame.border_title = Content(one_line(self._heading))
        frame.border_subtitle = Content(self._hint)
        return frame

    def action_answer(self, answer: T | None) -> None:
        if self.is_active:  # A key may be pressed twice before the dialog has gone.
            self.dismiss(answer)

    def on_resize(self, event: events.Resize) -> None:
        for options in self.query(OptionList):
            options.styles.max_height = max(event.size.height - _ROWS_AROUND_A_LIST, 3)

    def on_click(self, event: events.Click) -> None:
        if event.widget is self:
            self.action_answer(None)


class Query(Line):
    """The keys that move in the list are its own, so that an Enter cannot overtake them."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up", "screen.move('cursor_up')", show=False),
        Binding("down", "screen.move('cursor_down')", show=False),
        Binding("pageup", "screen.move('page_up')", show=False),
        Binding("pagedown", "screen.move('page_down')", show=False),
    ]


class Picker(Dialog[Choice]):
    def __init__(
        self,
        heading: str,
        search: Search,
        *,
        note: str = "",
        placeholder: str = "Type to search",
        current: Any = None,
        query: str = "",
    ) -> None:
        super().__init__(heading, "↑↓ move · Enter choose · Esc close")
        self._search = search
        self._note = note
        self._current = current
        self._input = Query(query, one_line(placeholder), compact=True, select_on_focus=False)
        self._options = Options()
        self._options.can_focus = False
        self._searched: str | None = None
        self._searching = asyncio.Lock()
        self.choices: Sequence[Choice] = ()

    def compose(self) -> ComposeResult:
        with self.frame():
            if self._note:
                yield Static(Content(printable(self._note)), classes="note")
            yield self._input
            yield self._options

    async def on_mount(self) -> None:
        await self._update()

    async def on_input_changed(self) -> None:
        await self._update()

    async def on_input_submitted(self) -> None:
        await self._update()
        if self.choices:
            self.action_answer(self.choices[self._options.highlighted or 0])

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        if self.choices:
            self.action_answer(self.choices[event.option_index])

    async def action_move(self, how: str) -> None:
        await self._update()  # Letters that came just before it would reset the row.
        if self._options.check_action(how, ()):
            await self._options.run_action(how)

    async def _update(self) -> None:
        async with self._searching:
            if (query := self._input.value.strip()) != self._searched:
                await self._list(query)

    async def _list(self, query: str) -> None:
        self._searched, nothing = query, "Nothing matches." if query else "Nothing is listed."
        try:
            self.choices = (await self._search(query))[:_MAX_SHOWN]
        except TurnkeepError as error:
            self.choices, nothing = (), one_line(str(error))
        room = max((len(one_line(each.label, _WIDEST_LABEL)) for each in self.choices), default=0)
        rows = [self._row(choice, room) for choice in self.choices]
        self._options.set_options(rows or [Content.styled(f"  {nothing}", "dim")])
        current = (at for at, choice in enumerate(self.choices) if self._is_current(choice))
        self._options.highlighted = (0 if query else next(current, 0)) if rows else None

    def _is_current(self, choice: Choice) -> bool:
        return self._current is not None and choice.value == self._current

    def _row(self, choice: Choice, room: int) -> Content:
        label = one_line(choice.label)
        if choice.detail:
            label = one_line(label, room).ljust(room)
        mark = "✓ " if self._is_current(choice) else "  "
        return Content.assemble(mark, label, "  ", (one_line(choice.detail), "dim"))


class Page(Dialog[None]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up", "move(-1)", show=False),
        Binding("down", "move(1)", show=False),
        Binding("pageup", "page(-1)", show=False),
        Binding("pagedown,space", "page(1)", show=False),
    ]

    def __init__(self, heading: str, *blocks: Block, is_wide: bool = False) -> None:
        super().__init__(heading, "↑↓ scroll · Esc close")
        self.set_class(is_wide, "wide")
        self._text = Transcript(blocks, follow=False)

    def compose(self) -> ComposeResult:
        with self.frame():
            yield self._text

    def action_move(self, lines: int) -> None:
        self._text.move(lines)

    def action_page(self, direction: int) -> None:
        self._text.page(direction)


class Question(Dialog[str]):
    """`check` raises a TurnkeepError for an answer that will not do, and the dialog stays."""

    def __init__(
        self,
        heading: str,
        note: str = "",
        value: str = "",
        *,
        is_secret: bool = False,
        check: Callable[[str], object] = str,
    ) -> None:
        super().__init__(heading, "Enter accept · Esc close")
        self._note = Static(Content(printable(note)), classes="note")
        self._input = Line(value, password=is_secret, compact=True)
        self._check = check

    def compose(self) -> ComposeResult:
        with self.frame():
            yield self._note
            yield self._input

    def on_input_submitted(self) -> None:
        try:
            self._check(self._input.value.strip())
        except TurnkeepError as error:
            self._note.update(Content.styled(printable(str(error)), "$text-error"))
        else:
            self.action_answer(self._input.value.strip())
