"""Which session is open, and the ways to another."""

import asyncio
import os
from contextlib import suppress
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from turnkeep import ConfigError, Session, SessionNotFound
from turnkeep.app.dialogs import Choice, Picker
from turnkeep.app.file_names import short_path

if TYPE_CHECKING:
    from turnkeep.app.chat_app import ChatApp

_AGES = ((86400, "d"), (3600, "h"), (60, "min"))


class Sessions:
    def __init__(self, app: "ChatApp", *, is_fresh: bool) -> None:
        self._app = app
        self._is_fresh = is_fresh
        """The open session was made just now, under an id that nobody chose."""
        self._opening = asyncio.Lock()

    async def new(self) -> None:
        """With the settings of this one."""
        app = self._app
        overrides = {}
        with suppress(SessionNotFound):  # Another terminal may have deleted it.
            overrides = {k: v for k, v in app.session.overrides.items() if k in app.agent.settings}
        session = await app.agent.asession(app.session.id and os.urandom(6).hex())
        await session.aconfigure(**overrides)
        await self.open(session, is_fresh=True)

    async def pick(self, query: str = "") -> None:
        app = self._app
        self.stored_id()

        async def search(words: str) -> list[Choice]:
            return [
                Choice(
                    each["id"],
                    each["title"] or each["id"],
                    f"{_age(each['updated'])} · {short_path(each['folder'])}",
                )
                for each in await app.agent.sessions.alist(query=words or None)
                if each["title"] or each["id"] != app.session.id
            ]

        placeholder = "Search all that was said"
        picker = Picker(
            "Sessions", search, placeholder=placeholder, current=app.session.id, query=query
        )
        if (choice := await app.push_screen_wait(picker)) and choice.value != app.session.id:
            owner = (await app.agent.sessions.aget(choice.value))["owner"]
            await self.open(await app.agent.asession(choice.value, create=False, owner=owner))

    async def leave(self) -> None:
        await self._discard_if_unused(self._app.session, self._is_fresh)

    def stored_id(self) -> str:
        if self._app.session.id is None:
            raise ConfigError("This needs a store. Start turnkeep without --no-store.")
        return self._app.session.id

    async def open(self, session: Session, *, is_fresh: bool = False) -> None:
        app = self._app
        async with self._opening:
            await app.turns.halt()
            left = app.session, self._is_fresh
            app.session, self._is_fresh = session, is_fresh
            app.approvals.allowed.clear()
            app.extras.replaces = None
            app.show_tray()
            app.controls.reload()
            await app.backlog.show()
            await self._discard_if_unused(*left)

    async def _discard_if_unused(self, session: Session, is_fresh: bool) -> None:
        """It would be in the way of --continue."""
        with suppress(SessionNotFound):
            if is_fresh and session.id and not (await session.amessages(last=1) or session.title):
                await self._app.agent.sessions.adelete(session.id)


def _age(when: str) -> str:
    seconds = (datetime.now(UTC) - datetime.fromisoformat(when)).total_seconds()
    ages = (f"{seconds // size:.0f} {unit} ago" for size, unit in _AGES if seconds >= size)
    return next(ages, "just now")
