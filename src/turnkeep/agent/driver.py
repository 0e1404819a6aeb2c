"""How a session's work runs: a turn as a task, and all else once a cancelled turn is over."""

import asyncio
import time
from collections.abc import Callable
from typing import Any, TypeVar

from turnkeep.core.errors import SessionBusy
from turnkeep.core.events import Emit
from turnkeep.core.history import new_id
from turnkeep.core.inputs import checked_name
from turnkeep.engine import upkeep
from turnkeep.engine.journal import Journal
from turnkeep.engine.spec import AgentSpec
from turnkeep.engine.tasks import TurnTask
from turnkeep.engine.turn import Turn
from turnkeep.engine.turn_input import Remembered, TurnInput, unsent
from turnkeep.util.jsonio import Json

T = TypeVar("T")


class Driver:
    """What the sync and the async methods of one Session object share."""

    def __init__(self, runtime: AgentSpec, journal: Journal) -> None:
        self._runtime = runtime
        self._journal = journal
        self._streamed: TurnTask | None = None
        self._remembered: Remembered = {}

    def turn(
        self,
        loop: asyncio.AbstractEventLoop,
        prompt: str | None,
        options: Json,
        reader: Emit | None = None,
        detach: bool = False,
    ) -> TurnTask:
        began = time.time()
        try:
            return self._turn(loop, prompt, options, reader, detach)
        except BaseException as error:
            if prompt is not None:
                unsent.note(self._journal.row.key, began, error)
            raise

    def _turn(
        self,
        loop: asyncio.AbstractEventLoop,
        prompt: str | None,
        options: Json,
        reader: Emit | None,
        detach: bool,
    ) -> TurnTask:
        runtime, journal = self._runtime, self._journal
        request_id = options.pop("request_id", None) or f"turn_{new_id()}"
        order = TurnInput.of(prompt, options, runtime.registry.schema)
        if self._streamed:
            self._streamed.cancel()
        ending = runtime.runs.ending(journal.row.key)
        if any(run.loop is not loop and not run.can_end_while_blocking() for run in ending):
            raise SessionBusy(
                "A cancelled async turn of this session has yet to end on its event loop. "
                "Await its stream's aclose() first, or use asend."
            )
        run = TurnTask(checked_name(request_id, "request_id"), journal.row.key, loop)
        run.detached = detach
        self._streamed = run if reader and not detach else None
        turn = Turn(runtime, journal, order, run, reader, self._remembered)
        runtime.runs.start(run, turn.perform)
        return run

    def compaction(self, loop: asyncio.AbstractEventLoop, request_id: str | None) -> TurnTask:
        name = checked_name(request_id or f"compaction_{new_id()}", "request_id")
        run = TurnTask(name, self._journal.row.key, loop)
        self._runtime.runs.start(run, lambda: upkeep.compact(self._runtime, self._journal, run))
        return run

    def blocking(self, function: Callable[..., T], *arguments: Any) -> T:
        store = self._journal.store
        # On the store's own thread, the cancelled turn needs this very thread in order to end.
        if not (store and store.workers.is_current):
            for run in self._runtime.runs.ending(self._journal.row.key):
                run.join()
        return function(*arguments)

    async def awaiting(self, function: Callable[..., T], *arguments: Any) -> T:
        await self._runtime.runs.outwait(self._journal.row.key)
        return await self._journal.run(function, *arguments)
