"""The session's settings: the controls pinned under the composer, and the one way to change any."""

import asyncio
from contextlib import suppress
from functools import partial
from typing import Any, ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal
from textual.content import Content
from textual.signal import Signal
from textual.widgets import Static

from turnkeep import ConfigError
from turnkeep.app.dialogs import Picker, Question
from turnkeep.app.elements import Element
from turnkeep.app.memory import Preferences
from turnkeep.app.transcript.look import one_line
from turnkeep.app.window import Window


class Control(Static, can_focus=True):
    app: Window
    ALLOW_SELECT = False
    BINDINGS: ClassVar[list[BindingType]] = [Binding("enter,space,down", "open", show=False)]

    def __init__(self, element: Element) -> None:
        self.element = shown = element.compact
        icon = f"{shown.icon} " if shown.fields.get("show_icon", True) else ""
        speaks_for_itself = shown.value is None and "placeholder" in shown.fields
        has_label = shown.fields.get("show_label", True) and not speaks_for_itself
        label = f"{shown.label}: " if has_label else ""
        value = shown.shown_value
        value = value if len(value) <= 36 else "…" + value[-35:]
        super().__init__(Content.assemble((icon + label, "dim"), value, (" ▾", "dim")))

    def on_click(self) -> None:
        self.action_open()

    def action_open(self) -> None:
        self.app.focus_input()
        self.app.attempt(partial(self.query_ancestor(Controls).edit, self.element))


class Controls(Horizontal):
    app: Window

    def __init__(self) -> None:
        super().__init__()
        self.elements: list[Element] = []
        self.overridden: set[str] = set()
        """The keys that the session has a value of its own for."""
        self.changed = Signal[None](self, "controls")
        self.loaded = asyncio.Event()

    def compose(self) -> ComposeResult:
        with suppress(ConfigError):  # Loading the elements will report it.
            model = self.app.session.config.get("model") or ""
            yield Static(Content(f"  {one_line(model)}"), classes="waiting")

    def reload(self) -> None:
        """Ask for the elements again, behind the user's back: discovery may take seconds."""
        self.loaded.clear()
        self.app.attempt(self._load, only_one_of="elements")

    async def find(self, key: str) -> Element:
        if not self.elements:
            self.notify("Asking the endpoint for its models…", timeout=2)
            await self.loaded.wait()
        if element := next((each for each in self.elements if each.key == key), None):
            return element
        raise ConfigError(f"This session has no control for {key}. See /settings.")

    def is_pinned(self, element: Element) -> bool:
        return self.app.preferences.pinned.get(element.key, element.is_pinned_by_default)

    async def toggle_pin(self, element: Element) -> None:
        with Preferences.changing() as saved:
            saved.pinned[element.key] = not self.is_pinned(element)
        self.app.preferences = saved
        await self._show()

    async def edit(self, element: Element, query: str = "") -> None:
        setting = self.app.agent.settings.get(element.key)
        if setting is None or not element.is_setting:
            return
        if element.fields.get("type") == "toggle":
            await self.change(element.key, not element.value)
        elif element.is_list:
            placeholder = str(element.fields.get("placeholder") or "Type to search")
            picker = Picker(
                element.label,
                element.search,
                placeholder=placeholder if "custom_value" in element.fields else "Type to search",
                current=element.value,
                query=query,
            )
            if choice := await self.app.push_screen_wait(picker):
                await self.change(element.key, choice.value)
        else:

            def read(text: str) -> Any:
                return setting.parse(text) if text else None

            note = f"{element.description} Leave it empty for the default.".strip()
            question = Question(element.label, note, element.typed_value, check=read)
            if (answer := await self.app.push_screen_wait(question)) is not None:
                await self.change(element.key, read(answer))

    async def change(self, key: str, value: Any) -> None:
        """Store the session's override. None removes it."""
        await self.app.session.aconfigure(**{key: value})
        self.elements = self._with(key, value)
        self.reload()
        await self._show()

    def _with(self, key: str, value: Any) -> list[Element]:
        return [each.with_value(value) if each.key == key else each for each in self.elements]

    async def _load(self) -> None:
        session = self.app.session
        try:
            self.overridden = set(await asyncio.to_thread(lambda: session.overrides))
            self.elements = [Element(each) for each in await session.aui_elements()]
            if session.config["local"] and not session.config["model"]:
                from turnkeep.local.server import BUILT_IN

                self.elements = self._with("model", BUILT_IN)
        except Exception:
            self.loaded.set()
            raise
        await asyncio.shield(self._show())
        self.loaded.set()

    async def _show(self) -> None:
        async with self.batch():
            await self.remove_children()
            await self.mount_all(Control(each) for each in self.elements if self.is_pinned(each))
        self.changed.publish(None)
