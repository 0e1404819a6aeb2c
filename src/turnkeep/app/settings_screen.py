"""Session Settings: every UI element, with its icon, its value and its pin."""

from functools import partial
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.content import Content
from textual.widgets import Static

from turnkeep.app.chat import Chat
from turnkeep.app.dialogs import Dialog, Options
from turnkeep.app.elements import Element

_VALUE_WIDTH = 28


class SettingsScreen(Dialog[None]):
    app: Chat
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("p", "pin", show=False),
        Binding("backspace,delete", "reset", show=False),
    ]

    def __init__(self) -> None:
        super().__init__("Session Settings", "Enter change · P pin · Del reset · Esc close")
        self._options = Options()
        self._note = Static("Asking the endpoint for its models…", classes="about")

    def compose(self) -> ComposeResult:
        with self.frame():
            yield self._options
            yield self._note

    def on_mount(self) -> None:
        self.app.controls.changed.subscribe(self, lambda _: self._show())
        self._show()

    def on_option_list_option_highlighted(self) -> None:
        if element := self._element:
            self._note.update(Content(element.description))

    def on_option_list_option_selected(self) -> None:
        if element := self._element:
            self.app.attempt(partial(self.app.controls.edit, element))

    def action_pin(self) -> None:
        if element := self._element:
            self.app.attempt(partial(self.app.controls.toggle_pin, element))

    def action_reset(self) -> None:
        if (element := self._element) and element.is_setting:
            self.app.attempt(partial(self.app.controls.change, element.key, None))

    @property
    def _element(self) -> Element | None:
        elements, at = self.app.controls.elements, self._options.highlighted
        return elements[at] if at is not None and at < len(elements) else None

    def _show(self) -> None:
        elements, at = self.app.controls.elements, self._options.highlighted or 0
        room = max((len(element.label) for element in elements), default=0)
        overrides = self.app.controls.overridden
        self._options.set_options(
            Content.assemble(
                f" {each.icon} {each.label:<{room}}  ",
                Content.styled(
                    each.shown_value, "bold" if each.key in overrides else "dim"
                ).truncate(_VALUE_WIDTH, ellipsis=True, pad=True),
                "  pinned" if self.app.controls.is_pinned(each) else "",
            )
            for each in elements
        )
        self._options.highlighted = min(at, len(elements) - 1) if elements else None
