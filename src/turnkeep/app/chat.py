"""The parts that work on the open session, and the ways to another session."""

import asyncio
import os
import re
from contextlib import suppress
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from turnkeep import Agent, ConfigError, Session, SessionNotFound
from turnkeep.app.approvals import Approvals
from turnkeep.app.backlog import Backlog
from turnkeep.app.controls import Controls
from turnkeep.app.dialogs import Choice, Picker
from turnkeep.app.file_names import short_path
from turnkeep.app.turns import Turns
from turnkeep.app.user_shell import UserShell
from turnkeep.app.window import Window

if TYPE_CHECKING:
    from turnkeep.toolsets import McpTools, Mode, Permissions, Workspace

SETTLE_SECONDS = 1.0
_MAX_IDS_SEARCHED = 2000
_AGES = ((86400, "d"), (3600, "h"), (60, "min"))


class Chat(Window):
    def __init__(
        self,
        agent: Agent,
        session: Session,
        workspace: "Workspace | None",
        mcp: "McpTools | None",
        permissions: "Permissions",
        is_fresh: bool,
    ) -> None:
        super().__init__(agent, session, workspace, permissions)
        self.mcp = mcp
        self.controls, self.backlog = Controls(), Backlog(self)
        self.approvals = Approvals(self)
        self.user_shell = UserShell(self)
        self.turns = Turns(self, self.backlog, self.approvals, self.user_shell)
        self._is_fresh = is_fresh
        """The open session was made just now, under an id that nobody chose."""
        self._opening = asyncio.Lock()

    def change_mode(self, mode: "Mode") -> None:
        self.mode = mode
        self.show_state()
        is_passing = mode == "auto" and not self.turns.idle.is_set()
        if not is_passing:
            self._apply_mode()

        async def settle() -> None:
            if is_passing:  # Nothing may run unasked for a user on the way to another mode.
                await asyncio.sleep(SETTLE_SECONDS)
                self._apply_mode()
            await self.approvals.reconsider()
            await self.warn_of_no_sandbox()

        self.attempt(settle, only_one_of="mode")

    async def warn_of_no_sandbox(self) -> None:
        if self.mode == "auto" and (problem := await self.sandbox_problem()):
            self.say(problem, "warning")

    async def sandbox_problem(self) -> str | None:
        return await asyncio.to_thread(
            lambda: self.workspace.sandbox_problem if self.workspace else None
        )

    def _apply_mode(self) -> None:
        self.permissions.mode = self.mode
        if self.mcp:
            self.mcp.read_only = self.mode == "read-only"

    async def new_session(self) -> None:
        """With the settings of this one."""
        overrides = {}
        with suppress(SessionNotFound):  # Another terminal may have deleted it.
            overrides = {
                k: v for k, v in self.session.overrides.items() if k in self.agent.settings
            }
        session = await self.agent.asession(self.session.id and os.urandom(6).hex())
        await session.aconfigure(**overrides)
        await self.open_session(session, is_fresh=True)

    async def pick_session(self, query: str = "") -> None:
        self.stored_id()

        async def search(words: str) -> list[Choice]:
            found = await self.agent.sessions.alist(query=words or None)
            if re.fullmatch(r"\S{3,}", words):
                recent = await self.agent.sessions.alist(limit=_MAX_IDS_SEARCHED)
                named = [each for each in recent if each["id"].startswith(words)]
                found = [*named, *(each for each in found if each not in named)]
            return [
                Choice(
                    each["id"],
                    each["title"] or each["id"],
                    f"{_age(each['updated'])} · {short_path(each['folder'])} · {each['id']}",
                )
                for each in found
                if each["title"] or each["id"] != self.session.id
            ]

        placeholder = "Search all that was said"
        picker = Picker(
            "Sessions", search, placeholder=placeholder, current=self.session.id, query=query
        )
        if (choice := await self.push_screen_wait(picker)) and choice.value != self.session.id:
            owner = (await self.agent.sessions.aget(choice.value))["owner"]
            await self.open_session(
                await self.agent.asession(choice.value, create=False, owner=owner)
            )

    async def leave(self) -> None:
        await self._discard_if_unused(self.session, self._is_fresh)

    def stored_id(self) -> str:
        if self.session.id is None:
            raise ConfigError("This needs a store. Start turnkeep without --no-store.")
        return self.session.id

    async def open_session(self, session: Session, *, is_fresh: bool = False) -> None:
        async with self._opening:
            self.user_shell.stop()
            await self.turns.halt()
            left = self.session, self._is_fresh
            self.session, self._is_fresh = session, is_fresh
            self.permissions.reset()
            self.earlier_ids.append(left[0].id)
            self.extras.replaces = None
            self.show_tray()
            self.controls.reload()
            await self.backlog.show()
            await self.turns.take_back_steering()
            await self._discard_if_unused(*left)

    async def _discard_if_unused(self, session: Session, is_fresh: bool) -> None:
        """It would be in the way of --continue."""
        with suppress(SessionNotFound):
            if is_fresh and session.id and not (await session.amessages(last=1) or session.title):
                await self.agent.sessions.adelete(session.id)


def _age(when: str) -> str:
    seconds = (datetime.now(UTC) - datetime.fromisoformat(when)).total_seconds()
    ages = (f"{seconds // size:.0f} {unit} ago" for size, unit in _AGES if seconds >= size)
    return next(ages, "just now")
