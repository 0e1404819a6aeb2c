"""Which session is open and how much of it is drawn; and the ways to another, or back in time."""

import asyncio
import os
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

from turnkeep import ConfigError, Message, Session, SessionNotFound
from turnkeep.app import mentions
from turnkeep.app.dialogs import Choice, Picker, among
from turnkeep.app.transcript.blocks import Block, Notice, Welcome, as_text
from turnkeep.app.transcript.writer import Writer, attachment_names, is_prompt

if TYPE_CHECKING:
    from turnkeep.app.chat_app import ChatApp

_MESSAGES_IN_A_PAGE = 60
_AGES = ((86400, "d"), (3600, "h"), (60, "min"))


class Sessions:
    def __init__(self, app: "ChatApp", *, is_fresh: bool) -> None:
        self._app = app
        self._is_fresh = is_fresh
        """The open session was made just now, under an id that nobody chose."""
        self._opening = asyncio.Lock()
        self._first_drawn: str | None = None
        self._undrawn: list[Message] | None = []
        """The messages before those drawn. None if there may be some, not fetched yet."""

    # Drawing

    async def show(self) -> None:
        app = self._app
        messages = await app.session.amessages(last=_MESSAGES_IN_A_PAGE)
        waiting = [c.name for c in await app.session.apending() if c.waits_for == "approval"]
        self._undrawn = None if len(messages) == _MESSAGES_IN_A_PAGE else []
        start = next((at for at, each in enumerate(messages) if each["role"] != "tool"), 0)
        self._first_drawn = messages[start]["metadata"]["entry"] if messages else None
        app.transcript.clear()
        app.transcript.prepend(_blocks(messages[start:]) or [Welcome(self._whereabouts())])
        if waiting:
            app.transcript.add(Notice(f"{waiting[0]} waits for approval. /retry asks.", "warning"))
        app.attempt(app.show_status, only_one_of="status")

    async def show_older(self) -> None:
        if self._undrawn is None:
            session, messages = self._app.session, await self._app.session.amessages()
            if self._undrawn is not None or session is not self._app.session:
                return
            entries = [each["metadata"]["entry"] for each in messages]
            is_there = self._first_drawn in entries
            self._undrawn = messages[: entries.index(self._first_drawn) if is_there else 0]
        start = max(len(self._undrawn) - _MESSAGES_IN_A_PAGE, 0)
        while start and self._undrawn[start]["role"] == "tool":
            start -= 1
        self._app.transcript.prepend(_blocks(self._undrawn[start:]))
        del self._undrawn[start:]

    def _whereabouts(self) -> str:
        app = self._app
        parts = [_short_path(app.folder)]
        if count := len(app.agent.tools):
            parts.append(f"{count} tool{'s' * (count > 1)}")
        if app.session.id is None:
            parts.append("nothing is stored")
        return " · ".join(parts)

    # Another session

    async def new(self) -> None:
        """With the settings of this one."""
        app = self._app
        overrides = {}
        with suppress(SessionNotFound):  # Another terminal may have deleted it.
            overrides = {k: v for k, v in app.session.overrides.items() if k in app.agent.settings}
        session = await app.agent.asession(app.session.id and os.urandom(6).hex())
        await session.aconfigure(**overrides)
        await self._open(session, is_fresh=True)

    async def pick(self, query: str = "") -> None:
        app = self._app
        self.stored_id()

        async def search(words: str) -> list[Choice]:
            return [
                Choice(
                    each["id"],
                    each["title"] or each["id"],
                    f"{_age(each['updated'])} · {_short_path(each['folder'])}",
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
            await self._open(await app.agent.asession(choice.value, create=False, owner=owner))

    async def leave(self) -> None:
        await self._discard_if_unused(self._app.session, self._is_fresh)

    def stored_id(self) -> str:
        if self._app.session.id is None:
            raise ConfigError("This needs a store. Start turnkeep without --no-store.")
        return self._app.session.id

    async def _open(self, session: Session, *, is_fresh: bool = False) -> None:
        app = self._app
        async with self._opening:
            await app.turns.halt()
            left = app.session, self._is_fresh
            app.session, self._is_fresh = session, is_fresh
            app.approvals.allowed.clear()
            app.extras.replaces = None
            app.show_tray()
            app.controls.reload()
            await self.show()
            await self._discard_if_unused(*left)

    async def _discard_if_unused(self, session: Session, is_fresh: bool) -> None:
        """It would be in the way of --continue."""
        with suppress(SessionNotFound):
            if is_fresh and session.id and not (await session.amessages(last=1) or session.title):
                await self._app.agent.sessions.adelete(session.id)

    # Back in time

    async def rewind(self) -> None:
        if choice := await self._pick_turn("Rewind to before which prompt?"):
            await self._app.turns.halt()
            await self._app.session.arewind(choice.value[0])
            self._app.extras.replaces = None
            self._app.show_tray()
            await self.show()
            self._app.say("Rewound. `turnkeep sessions show --all` still has the rest.")

    async def edit(self) -> None:
        """Nothing changes until the edited prompt is sent."""
        app = self._app
        if choice := await self._pick_turn("Edit which prompt?"):
            await app.turns.halt()
            app.extras.replaces, message = choice.value
            self._take_up(message)
            app.show_tray()

    async def fork(self) -> None:
        app, whole = self._app, Choice((None, None), "The whole conversation")
        if choice := await self._pick_turn("Fork before which prompt?", whole):
            await app.turns.halt()
            turn, message = choice.value
            fork = await app.session.afork(turn)
            await fork.arename(f"{fork.title or 'Untitled'} (fork)")
            await self._open(fork)
            if message:
                self._take_up(message)
            app.say("This is a fork. The original is unchanged.")

    def _take_up(self, prompt: Message) -> None:
        """Put it in the composer. Only a mention that attached a file then may do so now."""
        app, text, names = self._app, as_text(prompt["content"]), attachment_names(prompt)
        for mention in mentions.names_in(text):
            if not any(name in mention for name in names):
                app.composer.inert_mentions.add(mention)
        app.composer.give_back(text)
        kept = [path.name for path in mentions.files_in(text, app.folder)[0]]
        if lost := [name for name in names if name not in kept]:
            app.say(f"To keep {', '.join(lost)}, attach again.", "warning")

    async def _pick_turn(self, heading: str, *first: Choice) -> Choice | None:
        prompts = list(filter(is_prompt, await self._app.session.amessages()))
        if not prompts:
            raise ConfigError("This session has no prompt yet.")
        choices = [
            Choice((turn, message), f"{turn + 1}. {as_text(message['content'])[:1000]}")
            for turn, message in reversed(list(enumerate(prompts)))
        ]
        return await self._app.push_screen_wait(Picker(heading, among([*first, *choices])))


def _blocks(messages: list[Message]) -> list[Block]:
    blocks: list[Block] = []
    writer = Writer(blocks.append)
    writer.messages(messages)
    writer.end()
    return blocks


def _age(when: str) -> str:
    seconds = (datetime.now(UTC) - datetime.fromisoformat(when)).total_seconds()
    ages = (f"{seconds // size:.0f} {unit} ago" for size, unit in _AGES if seconds >= size)
    return next(ages, "just now")


def _short_path(folder: Path | str | None) -> str:
    if folder and Path(folder).is_relative_to(Path.home()):
        return str("~" / Path(folder).relative_to(Path.home()))
    return str(folder or "")
