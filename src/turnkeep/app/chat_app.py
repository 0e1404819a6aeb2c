"""The app: its layout, its keys, and where typed text goes."""

import asyncio
import re
from collections.abc import Sequence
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
from turnkeep.app.approvals import Approval
from turnkeep.app.chat import Chat
from turnkeep.app.commands import COMMANDS, next_mode, palette, show_loaded
from turnkeep.app.composer import Completions, Composer
from turnkeep.app.drafts import Draft, Extras
from turnkeep.app.transcript.look import one_line

if TYPE_CHECKING:
    from turnkeep.toolsets import McpTools, Permissions, Workspace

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
        Binding("shift+tab", "next_mode", show=False, priority=True),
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
        permissions: "Permissions",
        attachments: Sequence[Path | str] = (),
        prompt: str = "",
        is_fresh: bool = False,
    ) -> None:
        """A fresh session is deleted if it stays unused."""
        super().__init__(agent, session, workspace, mcp, permissions, is_fresh)
        self.composer.commands = {name: command.summary for name, command in COMMANDS.items()}
        for name, each in workspace.commands.items() if workspace else ():
            self.composer.commands.setdefault(name, one_line(each.description))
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
            show_loaded(self)
            self.show_tray()
            self.show_state()
        finally:
            self.call_after_refresh(self.opened.set)
        await self.opened.wait()
        if self.workspace:
            self.set_interval(1, self.show_state)  # Jobs end in their own time.
        self.controls.reload()  # Only now: the SDK's import would compete with the first frame.
        await self.turns.take_back_steering()
        self.attempt(self.warn_of_no_sandbox)
        await first_run.offer_if_needed(self)
        if self._first_prompt:
            self.turns.send(self._draft(self._first_prompt))

    def on_composer_submitted(self, event: Composer.Submitted) -> None:
        text = event.text
        if found := re.fullmatch(r"/(\w[\w:-]*)(?:\s+(.*))?", text, re.DOTALL):
            self._run_typed(found[1], found[2] or "", text)
        elif text.startswith("!") and text[1:].strip() and not text.startswith("!["):
            self.user_shell.start(text[1:].strip())
        elif event.is_queued:
            self.turns.send(self._draft(text))
        else:
            self.turns.steer(self._draft(text))

    def on_resize(self) -> None:
        if self.composer.is_attached:
            for question in self.composer.screen.query(Approval):
                self.call_after_refresh(question.on_resize)

    def on_transcript_reached_top(self) -> None:
        self.attempt(self.backlog.show_older)

    def on_option_list_option_selected(self, event: Completions.OptionSelected) -> None:
        if event.option_list is self.composer.completions:
            self.composer.accept_completion()

    def action_command(self, name: str, argument: str = "") -> None:
        self.attempt(partial(COMMANDS[name].run, self, argument))

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "next_mode" or (len(self.screen_stack) == 1 and bool(self.tools))

    def action_next_mode(self) -> None:
        self.change_mode(next_mode(self))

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
        if name.lower() in COMMANDS:
            self.action_command(name.lower(), argument)
            return
        if name in self.composer.commands:
            self.turns.send(self._draft(text))
            return
        near = get_close_matches(name, self.composer.commands, n=1)
        advice = f"Did you mean /{near[0]}?" if near else "/help lists them."
        error = ConfigError(f"There is no command /{name}. {advice}")
        self.report(error, "To send it as a prompt, begin with a space.")
        self.composer.give_back(text)

    def _draft(self, text: str) -> Draft:
        files, missing = mentions.files_in(text, self.folder, self.composer.inert_mentions)
        for name in missing[:3]:
            self.say(f"There is no file {name}, so @{name} goes as plain text.", "warning")
        for each in mentions.files_in(text, self.folder)[0]:
            if each not in files:
                self.say(f"{each.name} is named in text that you did not type. /attach sends it.")
        draft, self.extras = Draft(text, self.extras, files), Extras()
        return draft
