"""Drawing what the open session has stored: its end at once, and the rest on scrolling up."""

from turnkeep import Message
from turnkeep.app.file_names import short_path
from turnkeep.app.transcript.blocks import Block, Welcome
from turnkeep.app.transcript.calls import Call
from turnkeep.app.transcript.writer import Writer
from turnkeep.app.window import Window
from turnkeep.app.wording import counted

_MESSAGES_IN_A_PAGE = 60


class Backlog:
    def __init__(self, app: Window) -> None:
        self._app = app
        self._first_drawn: str | None = None
        self._undrawn: list[Message] | None = []
        """The messages before those drawn. None if there may be some, not fetched yet."""

    async def show(self) -> None:
        app = self._app
        messages = await app.session.amessages(last=_MESSAGES_IN_A_PAGE)
        waiting = [c for c in await app.session.apending() if c.waits_for == "approval"]
        self._undrawn = None if len(messages) == _MESSAGES_IN_A_PAGE else []
        start = next((at for at, each in enumerate(messages) if each["role"] != "tool"), 0)
        self._first_drawn = messages[start]["metadata"]["entry"] if messages else None
        app.transcript.clear()
        app.open_calls.clear()
        blocks = _blocks(messages[start:], app.open_calls, [each.call_id for each in waiting])
        app.transcript.prepend(blocks or [Welcome(self._whereabouts())])
        if waiting:
            app.say(f"{waiting[0].name} waits for approval. /retry asks.", "warning")
        app.attempt(app.show_status, only_one_of="status")

    async def show_older(self) -> None:
        if self._undrawn is None:
            session, messages = self._app.session, await self._app.session.amessages()
            if self._undrawn is not None or session is not self._app.session:
                return
            entries: list[str | None] = [each["metadata"]["entry"] for each in messages]
            is_there = self._first_drawn in entries
            self._undrawn = messages[: entries.index(self._first_drawn) if is_there else 0]
        start = max(len(self._undrawn) - _MESSAGES_IN_A_PAGE, 0)
        while start and self._undrawn[start]["role"] == "tool":
            start -= 1
        self._app.transcript.prepend(_blocks(self._undrawn[start:], {}, []))
        del self._undrawn[start:]

    def _whereabouts(self) -> str:
        app = self._app
        parts = [short_path(app.folder)]
        if count := len(app.tools):
            parts.append(counted(count, "tool"))
        if app.session.id is None:
            parts.append("nothing is stored")
        return " · ".join(parts)


def _blocks(messages: list[Message], calls: dict[str, Call], waiting: list[str]) -> list[Block]:
    blocks: list[Block] = []
    writer = Writer(blocks.append, calls)
    writer.messages(messages)
    writer.wait_for(waiting)
    writer.end()
    return blocks
