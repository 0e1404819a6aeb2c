"""The app: its layout, its keys, and where typed text goes."""

import asyncio
import re
from collections.abc import Callable, Sequence
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal

from turnkeep import Agent, ConfigError, Session
from turnkeep.app import first_run, mentions
from turnkeep.app.chat import Chat
from turnkeep.app.commands import COMMANDS, palette
from turnkeep.app.composer import Completions, Composer
from turnkeep.app.drafts import Draft, Extras

if TYPE_CHECKING:
    from turnkeep.toolsets import McpTools, Workspace

_SECOND_PRESS_SECONDS = 2.0


class ChatApp(Chat):
    TITLE = "turnkeep"
    CSS_PATH = "chat_app.tcss"
    ENABLE_COMMAND_PALETTE = False  # Textual's crashes on a page move before its list is laid out.
    AUTO_FOCUS = "Composer, Input, OptionList"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "stop", show=False),
        Binding("ctrl+c", "interrupt", show=False),
        Binding("ctrl+p", "palette", show=False),
        Binding("ctrl+o", "unfold", show=False),
        *(
            Binding(c.key, f"command('{name}')", show=False)
            for name, c in COMMANDS.items()
            if c.key
        ),
    ]

    def __init__(
        self,
        agent: Agent,
        session: Session,
        *,
        workspace: "Workspace | None" = None,
        mcp: "McpTools | None" = None,
        read_only: bool = False,
        allows: Callable[[str], bool] = lambda _: False,
        attachments: Sequence[Path | str] = (),
        prompt: str = "",
        is_fresh: bool = False,
    ) -> None:
        """`allows` names tools that run unasked. A fresh session is deleted if it stays unused."""
        super().__init__(agent, session, workspace, mcp, read_only, allows, is_fresh)
        self.composer.commands = {name: command.summary for name, command in COMMANDS.items()}
        self.extras.files += attachments
        self.opened = asyncio.Event()
        """Set once the session is on screen."""
        self._first_prompt = prompt
        self._interrupted = -_SECOND_PRESS_SECONDS

    def compose(self) -> ComposeResult:
        yield self.transcript
        yield self.tray
        yield self.composer.completions
        yield self.composer
        yield Horizontal(self.controls, self.activity, id="bar")
        yield self.status

    def on_mount(self) -> None:
        self.attempt(self._open)

    async def _open(self) -> None:
        try:
            await self.backlog.show()
            self.show_tray()
        finally:
            self.call_after_refresh(self.opened.set)
        await self.opened.wait()
        self.controls.reload()  # Only now: the SDK's import would compete with the first frame.
        await first_run.offer_if_needed(self)
        if self._first_prompt:
            self._send(self._first_prompt)

    def on_composer_submitted(self, event: Composer.Submitted) -> None:
        text = event.text
        if found := re.fullmatch(r"/(\w+)(?:\s+(.*))?", text, re.DOTALL):
            self._run_typed(found[1].lower(), found[2] or "", text)
        elif text.startswith("!") and text[1:].strip() and not text.startswith("!["):
            self.user_shell.start(text[1:].strip())
        else:
            self._send(text)

    def on_transcript_reached_top(self) -> None:
        self.attempt(self.backlog.show_older)

    def on_option_list_option_selected(self, event: Completions.OptionSelected) -> None:
        if event.option_list is self.composer.completions:
            self.composer.accept_completion()

    def action_command(self, name: str, argument: str = "") -> None:
        self.attempt(partial(COMMANDS[name].run, self, argument))

    def action_palette(self) -> None:
        self.attempt(partial(palette, self))

    def action_stop(self) -> None:
        self.composer.focus()
        if not self._stop():
            self.extras = Extras()
            self.show_tray()
            self.transcript.follow()

    def action_interrupt(self) -> None:
        if self._stop():
            return
        if self.composer.text:
            self.composer.fill("")
        elif monotonic() - self._interrupted < _SECOND_PRESS_SECONDS:
            self.exit()
        else:
            self._interrupted = monotonic()
            self.notify("Press Ctrl+C again to quit.", timeout=_SECOND_PRESS_SECONDS)

    def action_unfold(self) -> None:
        self.transcript.toggle_folds()

    def action_page(self, direction: int) -> None:
        self.transcript.page(direction)

    def _stop(self) -> bool:
        """The user's own command first, then the turn. False if neither runs."""
        if self.user_shell.stop():
            return True
        if is_busy := not self.turns.idle.is_set():
            self.turns.stop()
        return is_busy

    def _run_typed(self, name: str, argument: str, text: str) -> None:
        if name in COMMANDS:
            self.action_command(name, argument)
            return
        near = get_close_matches(name, COMMANDS, n=1)
        advice = f"Did you mean /{near[0]}?" if near else "/help lists them."
        error = ConfigError(f"There is no command /{name}. {advice}")
        self.report(error, "To send it as a prompt, begin with a space.")
        self.composer.give_back(text)

    def _send(self, text: str) -> None:
        files, missing = mentions.files_in(text, self.folder, self.composer.inert_mentions)
        for name in missing[:3]:
            self.say(f"There is no file {name}, so @{name} goes as plain text.", "warning")
        for each in mentions.files_in(text, self.folder)[0]:
            if each not in files:
                self.say(f"{each.name} is named in text that you did not type. /attach sends it.")
        draft, self.extras = Draft(text, self.extras, files), Extras()
        self.turns.send(draft)
