"""The screen, and the wiring between its parts."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Sequence
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Any, ClassVar

from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal
from textual.content import Content
from textual.widgets import Static

from turnkeep import Agent, ConfigError, Session, Usage, printable
from turnkeep.app import first_run, mentions, themes
from turnkeep.app.approvals import Approvals
from turnkeep.app.backlog import Backlog
from turnkeep.app.commands import COMMANDS, palette
from turnkeep.app.composer import Completions, Composer
from turnkeep.app.controls import Controls
from turnkeep.app.drafts import Draft, Extras, file_name
from turnkeep.app.memory import Preferences, PromptHistory
from turnkeep.app.sessions import Sessions
from turnkeep.app.status import Activity, StatusRow
from turnkeep.app.transcript.blocks import Block, Notice, Tone
from turnkeep.app.transcript.look import one_line
from turnkeep.app.transcript.view import Transcript
from turnkeep.app.turns import Turns
from turnkeep.app.wording import explained

if TYPE_CHECKING:
    from turnkeep.toolsets import McpTools, Workspace

_SECOND_PRESS_SECONDS = 2.0
_MESSAGES_WITH_A_REPLY = 30


class ChatApp(App[None]):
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
        super().__init__()
        self.agent, self.session, self.workspace, self.mcp = agent, session, workspace, mcp
        self.folder = workspace.folder if workspace else Path.cwd()
        self.preferences = Preferences.load()
        self.extras = Extras(list(attachments))
        self.approvals = Approvals(self, allows, read_only=read_only)
        self.sessions = Sessions(self, is_fresh=is_fresh)
        self.backlog = Backlog(self)
        self.turns = Turns(self)
        self.opened = asyncio.Event()
        """Set once the session is on screen."""
        self.transcript = Transcript()
        self.composer = Composer(
            PromptHistory(is_kept=session.id is not None),
            Completions(compact=True),
            {name: command.summary for name, command in COMMANDS.items()},
            self.folder,
        )
        self.controls, self.activity, self.status = Controls(), Activity(), StatusRow()
        self.tray = Static(id="tray")
        self._first_prompt = prompt
        self._interrupted = -_SECOND_PRESS_SECONDS
        self.register_theme(themes.DARK)
        self.register_theme(themes.LIGHT)
        chosen = self.preferences.theme
        self.theme = chosen if chosen and chosen in self.available_themes else themes.DARK.name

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

    # What the parts share

    def attempt(self, work: Callable[[], Awaitable[object]], *, only_one_of: str = "") -> None:
        """Do it in the background. If it fails, the conversation says why, and the app goes on."""

        async def guarded() -> None:
            try:
                await work()
            except Exception as error:
                self.report(error)

        # Textual's annotation fits no real coroutine function.
        group = only_one_of or "default"
        self.run_worker(guarded, group=group, exclusive=bool(only_one_of))  # type: ignore[arg-type]

    def show(self, *blocks: Block) -> None:
        for block in blocks:
            self.transcript.add(block)
        self.transcript.follow()

    def say(self, text: str, tone: Tone = "muted") -> None:
        self.transcript.add(Notice(text, tone))

    def report(self, error: Exception, advice: str = "") -> None:
        words = explained(error)
        self.show(Notice(words, "bad", advice))
        if len(self.screen_stack) > 1:
            self.notify(printable(words), severity="error", markup=False)

    def show_tray(self) -> None:
        """What waits: queued prompts, and what will go with the one being typed."""
        extras = self.extras
        lines = [f"Queued: {one_line(job.draft.text)}" for job in self.turns.queue]
        lines = lines if len(lines) < 4 else [*lines[:2], f"Queued: {len(lines) - 2} more"]
        if extras.replaces is not None:
            lines.append(
                f"Sending replaces prompt {extras.replaces + 1} and all after it. Esc cancels."
            )
        names = [*map(file_name, extras.files), *(f"!{command}" for command, _ in extras.outputs)]
        if names:
            lines.append(f"With the next prompt: {one_line(', '.join(names))}")
        if lines or self.tray.display:
            self.tray.update(Content("\n".join(lines)))
            self.tray.display = bool(lines)

    async def usage(self) -> tuple[Usage, dict[str, Any], float | None]:
        """The session's total, the metadata of its last reply, and how full the context is."""
        session = self.session
        messages = await session.amessages(last=_MESSAGES_WITH_A_REPLY)
        counted = (each["metadata"] for each in reversed(messages) if "usage" in each["metadata"])
        total, fill = await asyncio.to_thread(lambda: (session.usage, session.context_fill))
        return total, next(counted, {}), fill

    async def show_status(self) -> None:
        total, last, fill = await self.usage()
        modes = ["read-only"] * self.approvals.read_only
        self.status.show(total, Usage.from_dict(last.get("usage")), fill, modes)
        title = self.session.title
        self.composer.border_subtitle = Content(one_line(title, 60)) if title else None

    def copy_to_clipboard(self, text: str) -> None:
        super().copy_to_clipboard(printable(text))
        self.notify(f"Copied {len(text):,} characters.", timeout=2)

    # Input

    def on_composer_submitted(self, event: Composer.Submitted) -> None:
        text = event.text
        if found := re.fullmatch(r"/(\w+)(?:\s+(.*))?", text, re.DOTALL):
            self._run_typed(found[1].lower(), found[2] or "", text)
        elif text.startswith("!") and text[1:].strip() and not text.startswith("!["):
            self.turns.shell(text[1:].strip())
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
        if not self.turns.idle.is_set():
            self.turns.stop()
        else:
            self.extras = Extras()
            self.show_tray()
            self.transcript.follow()

    def action_interrupt(self) -> None:
        if not self.turns.idle.is_set():
            self.turns.stop()
        elif self.composer.text:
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
        for path in mentions.files_in(text, self.folder)[0]:
            if path not in files:
                self.say(f"{path.name} is named in text that you did not type. /attach sends it.")
        draft, self.extras = Draft(text, self.extras, files), Extras()
        self.turns.send(draft)
