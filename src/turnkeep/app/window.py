"""What all parts of the app share: the open session, and the widgets that show it."""

import asyncio
import sys
from collections import deque
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from textual.app import App
from textual.content import Content
from textual.widgets import Static

from turnkeep import Agent, ConfigError, Session, Tool, Usage, printable
from turnkeep.app import themes
from turnkeep.app.composer import Composer
from turnkeep.app.drafts import Extras, Job, file_name
from turnkeep.app.memory import Preferences, PromptHistory
from turnkeep.app.status import Activity, StatusRow
from turnkeep.app.transcript.blocks import Block, Notice, Tone
from turnkeep.app.transcript.calls import Call
from turnkeep.app.transcript.look import one_line
from turnkeep.app.transcript.view import Transcript
from turnkeep.app.wording import explained

if TYPE_CHECKING:
    from turnkeep.toolsets import Job as BackgroundJob
    from turnkeep.toolsets import McpTools, Permissions, Workspace

Phase = Literal["", "working", "needs you"]

_MESSAGES_WITH_A_REPLY = 30


class Window(App[None]):
    mcp: "McpTools | None" = None

    def __init__(
        self,
        agent: Agent,
        session: Session,
        workspace: "Workspace | None",
        permissions: "Permissions",
    ) -> None:
        super().__init__()
        self.agent, self.session, self.workspace = agent, session, workspace
        self.folder = workspace.folder if workspace else Path.cwd()
        self.preferences = Preferences.load()
        self.permissions, self.mode = permissions, permissions.mode
        self.earlier_ids: list[str | None] = []
        self.open_calls: dict[str, Call] = {}
        self.steering: list[str] = []
        """Words for the running turn that have not reached the model yet."""
        self._phase: Phase = ""
        self.extras, self.queue = Extras(), deque[Job]()
        self.transcript, self.tray = Transcript(), Static(id="tray")
        self.composer = Composer(PromptHistory(is_kept=session.id is not None), self.folder)
        self.activity, self.status = Activity(), StatusRow()
        self.register_theme(themes.DARK)
        self.register_theme(themes.LIGHT)
        chosen = self.preferences.theme
        self.theme = chosen if chosen and chosen in self.available_themes else themes.DARK.name

    @property
    def tools(self) -> list[Tool]:
        return [*self.agent.tools, *(self.mcp.tools if self.mcp else ())]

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
        """What waits: steering, queued prompts, and what will go with the one being typed."""
        extras = self.extras
        lines = [f"Steering: {one_line(words)}" for words in self.steering]
        lines += [f"Queued: {one_line(job.draft.text)}" for job in self.queue]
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
        self.status.show_usage(total, Usage.from_dict(last.get("usage")), fill)
        self.show_title(self._phase)
        title = self.session.title
        self.composer.border_subtitle = Content(one_line(title, 60)) if title else None

    def jobs(self) -> list["BackgroundJob"]:
        """With those of the sessions that were open before, since they run on."""
        ids = dict.fromkeys([self.session.id, *self.earlier_ids])
        return (
            [job for each in ids for job in self.workspace.jobs.list(each)]
            if self.workspace
            else []
        )

    def show_state(self) -> None:
        mode = self.mode if self.tools else None
        self.status.show_state(mode, sum(job.is_running for job in self.jobs()))

    def show_title(self, phase: Phase) -> None:
        """The terminal's own, which shows in its tab."""
        self._phase = phase
        name = one_line(self.session.title or self.folder.name, 60)
        title = " · ".join(filter(None, (phase.capitalize(), name, "turnkeep")))
        if title != self.title:
            self.title = title
            if not self.is_headless and sys.__stderr__:
                sys.__stderr__.write(f"\x1b]2;{title}\x1b\\")
                sys.__stderr__.flush()

    def focus_input(self) -> None:
        """The composer, or the question that stands in its place."""
        self.composer.screen.query("Approval OptionList, Composer").first().focus()

    def required_workspace(self) -> "Workspace":
        if self.workspace is None:
            raise ConfigError("This needs a workspace. Start turnkeep with --workspace DIR.")
        return self.workspace

    def remember_session(self) -> None:
        """So that --continue prefers it to a later one-off of `turnkeep ask`."""
        if self.session.id and self.session.id not in self.preferences.sessions:
            with Preferences.changing() as self.preferences:
                self.preferences.sessions.append(self.session.id)

    def copy_to_clipboard(self, text: str) -> None:
        super().copy_to_clipboard(printable(text))
        self.notify(f"Copied {len(text):,} characters.", timeout=2)
