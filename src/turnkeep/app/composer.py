"""Where prompts are typed, with their history and the completion of commands and files."""

import re
from dataclasses import dataclass
from pathlib import Path
from time import monotonic
from typing import ClassVar, NamedTuple

from textual import events
from textual.binding import Binding, BindingType
from textual.content import Content
from textual.message import Message
from textual.widgets import OptionList, TextArea

from turnkeep import printable
from turnkeep.app import mentions
from turnkeep.app.keys import edit_in_order
from turnkeep.app.memory import PromptHistory
from turnkeep.util.threads import in_thread

_IDLE = "Ask anything.  / commands   @ files   ! shell"
_BUSY = "Enter steers this turn.  Tab queues a prompt for after it."
_LONGEST_PASTE = 1_000_000


class Completion(NamedTuple):
    replaces: int
    """How many characters before the cursor."""
    text: str
    shown: Content


class Completions(OptionList, can_focus=False):
    offered: tuple[Completion, ...] = ()

    def offer(self, *offered: Completion) -> None:
        if offered or self.offered:
            self.offered, self.display = offered, bool(offered)
            self.set_options([each.shown for each in offered])
            self.highlighted = 0 if offered else None

    @property
    def chosen(self) -> Completion | None:
        return self.offered[self.highlighted or 0] if self.offered else None


class Composer(TextArea):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("pageup", "app.page(-1)", show=False),
        Binding("pagedown", "app.page(1)", show=False),
        Binding("ctrl+y", "app.command('copy')", show=False),
    ]

    @dataclass
    class Submitted(Message):
        text: str
        is_queued: bool = False

    def __init__(self, prompts: PromptHistory, folder: Path) -> None:
        super().__init__(placeholder=_IDLE, highlight_cursor_line=False)
        self.cursor_blink = False
        self.prompts = prompts
        self.completions = Completions(compact=True)
        self.inert_mentions: set[str] = set()
        """Those that came in a pasted passage. Somebody else's text must not attach a file."""
        self.last_typed = 0.0
        self.commands: dict[str, str] = {}
        self._is_busy = False
        self._folder = folder
        self._recalled: str | None = None
        self._project: list[str] = []
        self._is_mentioning = False

    def set_busy(self, is_busy: bool) -> None:
        self._is_busy, self.placeholder = is_busy, _BUSY if is_busy else _IDLE

    def fill(self, text: str) -> None:
        """Replace all the text, in a way that can be undone."""
        self._recalled = text = printable(text).replace("\r\n", "\n")
        self.replace(text, (0, 0), self.document.end)
        self.move_cursor(self.document.end)

    def give_back(self, text: str) -> None:
        """Put an unsent prompt before whatever was typed since."""
        self.fill("\n\n".join(filter(None, (text, self.text))))

    def accept_completion(self) -> None:
        if chosen := self.completions.chosen:
            row, column = self.cursor_location
            start = row, column - chosen.replaces
            self.replace(chosen.text, start, (row, column), maintain_selection_offset=False)
            self.completions.offer()

    async def on_key(self, event: events.Key) -> None:
        self.last_typed = monotonic()
        if self._handle(event.key):
            event.prevent_default()
            event.stop()
        else:
            await edit_in_order(self, event)

    def on_paste(self, event: events.Paste) -> None:
        event.prevent_default()
        event.stop()
        if len(event.text) > _LONGEST_PASTE:
            self.notify(
                "That is too long to paste. Save it, and attach it with @.", severity="error"
            )
            return
        # Terminals paste line ends as carriage returns.
        text = printable(re.sub("\r\n?", "\n", event.text))
        self._distrust_if_passage(text)
        self.replace(text, *self.selection, maintain_selection_offset=False)

    def on_text_area_selection_changed(self) -> None:
        self._suggest()

    def _handle(self, key: str) -> bool:
        if key in ("enter", "tab"):
            self._suggest()  # Keys may arrive faster than the list follows them.
        if self.completions.offered and self._handle_in_completions(key):
            return True
        if key == "enter":
            self._submit()
        elif key == "tab" and self._is_busy and self.text.strip():
            self._submit(is_queued=True)
        elif key in ("shift+enter", "alt+enter", "ctrl+j"):
            self.replace("\n", *self.selection, maintain_selection_offset=False)
        elif key == "up" and self.navigator.is_first_wrapped_line(self.cursor_location):
            self._recall(1)
        elif key == "down" and self.navigator.is_last_wrapped_line(self.cursor_location):
            self._recall(-1)
        elif key == "ctrl+d" and not self.text:
            self.app.exit()
        else:
            return False
        return True

    def _handle_in_completions(self, key: str) -> bool:
        if key == "up":
            self.completions.action_cursor_up()
        elif key == "down":
            self.completions.action_cursor_down()
        elif key == "escape":
            self._recalled = self.text
            self.completions.offer()
        elif key in ("tab", "enter"):
            before = self.text
            if (
                key == "enter"
                and before.endswith("/")
                and not self.completions.highlighted
                and before != "/"
            ):
                return False  # It ends in a folder, which is sent as a listing.
            self.accept_completion()
            # Enter also sends a command, and a prompt that ends in a file's whole name.
            return key == "tab" or not (before.startswith("/") or self.text.strip() == before)
        else:
            return False
        return True

    def _submit(self, *, is_queued: bool = False) -> None:
        if text := self.text.rstrip():
            self.prompts.add(text)
            self.fill("")
            self.post_message(self.Submitted(text, is_queued))

    def _recall(self, back: int) -> None:
        if (prompt := self.prompts.step(back, self.text)) is not None:
            if prompt in self.prompts.of_earlier_runs:  # Nothing says what of it was pasted.
                self._distrust_if_passage(prompt)
            self.fill(prompt)
            if back > 0 and "\n" in prompt:
                self.move_cursor((0, 0))

    def _distrust_if_passage(self, text: str) -> None:
        if "\n" in text.strip():
            self.inert_mentions.update(mentions.names_in(text))

    async def _list_project(self) -> None:
        self._project = await in_thread(mentions.project_files, self._folder)
        self._suggest()

    def _suggest(self) -> None:
        row, column = self.cursor_location
        before = self.document.get_line(row)[:column]
        offered: list[Completion] = []
        typed = mentions.unfinished(before)
        if typed and not self._is_mentioning:
            self.run_worker(self._list_project(), group="project", exclusive=True)
        self._is_mentioning = bool(typed)
        if self.text == self._recalled:
            pass
        elif re.fullmatch(r"/[\w:-]*", self.text) and column:
            offered = [
                Completion(column, f"/{name} ", Content.assemble(f"/{name:<10} ", (what, "dim")))
                for name, what in self.commands.items()
                if name.lower().startswith(self.text[1:].lower())
            ]
        elif typed:
            offered = [
                Completion(typed[0], mentions.written(name), Content(printable(name)))
                for name in mentions.completions(typed[1], self._folder, self._project)
            ]
        if [each[:2] for each in offered] != [each[:2] for each in self.completions.offered]:
            self.completions.offer(*offered)
