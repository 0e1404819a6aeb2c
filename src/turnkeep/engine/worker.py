"""A worker: it takes the turns that were submitted under one name, and those whose worker died."""

import asyncio
import logging
import threading
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from turnkeep.core.errors import OutputError, StoreError, TurnkeepError
from turnkeep.core.history import Entry
from turnkeep.core.messages import Reply
from turnkeep.core.totals import Totals
from turnkeep.engine.spec import AgentSpec
from turnkeep.engine.tasks import TurnTask
from turnkeep.engine.turn import Turn
from turnkeep.engine.turn_input import TurnInput
from turnkeep.store import listing
from turnkeep.store.commits import Steps
from turnkeep.store.journal import Journal
from turnkeep.store.listing import SessionInfo
from turnkeep.store.queue import Taken
from turnkeep.tools.calls import close_calls
from turnkeep.util.jsonio import Json
from turnkeep.util.threads import checkpoint, to_the_end

log = logging.getLogger("turnkeep")

_POLL_SECONDS = 0.1
_MAX_TAKEN_AT_ONCE = 32
_MAX_RETRY_DELAY = 600


class TurnInfo(SessionInfo):
    """What a worker's `prepare` gets: the session's `SessionInfo`, and the turn's request id."""

    request_id: str


Prepare = Callable[[TurnInfo], Awaitable[tuple[AgentSpec, Json]]]


class Worker:
    def __init__(
        self,
        spec: AgentSpec,
        concurrency: int,
        per_owner: int | None,
        prepare: Prepare,
        grace: float,
    ) -> None:
        self._spec, self._name, self._store = spec, spec.required_name(), spec.required_store()
        self._concurrency, self._per_owner = concurrency, per_owner
        self._prepare, self._grace = prepare, grace
        self._turns: set[TurnTask] = set()
        self._is_over = False

    async def run(self, task: TurnTask) -> None:
        """Until its task is drained or cancelled. Either way, its turns pass to other workers."""
        store, self._task = self._store, task
        self._awake, self._alone = asyncio.Event(), asyncio.Lock()
        task.on_drain = self._wake
        await store.workers.run(store.database.write, lambda sql: None)  # A bad store fails now.
        listen = partial(store.database.listen, self._wake, lambda: self._is_over)
        threading.Thread(target=listen, name="turnkeep-listener", daemon=True).start()
        store.queue.listeners.append(self._wake)
        store.poller.watch(self)
        try:
            while not task.is_draining:
                self._awake.clear()
                if not await self._take():
                    await self._awake.wait()
        finally:
            self._is_over = True
            store.queue.listeners.remove(self._wake)
            await to_the_end(asyncio.ensure_future(self._hand_over(not task.cancelled)))

    @property
    def interval(self) -> float | None:
        return None if self._is_over else _POLL_SECONDS

    def poll(self) -> None:
        has_room = len(self._turns) < self._concurrency
        if has_room and self._store.queue.has_work(self._name, self._per_owner):
            self._wake()

    def _wake(self) -> None:
        with suppress(RuntimeError):  # The loop is closed.
            self._task.loop.call_soon_threadsafe(self._awake.set)

    async def _take(self) -> bool:
        """Returns whether there may be more."""
        most = min(self._concurrency - len(self._turns), _MAX_TAKEN_AT_ONCE)
        take = partial(self._store.queue.take, self._name, most, self._per_owner)
        try:
            found = await self._store.workers.run_to_the_end(take) if most else []
        except StoreError as error:
            log.warning("The worker could not look for turns. %s", error)
            return False
        for taken in found:
            task = TurnTask(taken.work.request_id, taken.row.key, self._task.loop)
            task.is_submitted = task.can_drain = True
            self._turns.add(task)
            task.outcome.add_done_callback(partial(self._ended, task))
            self._spec.tasks.start(task, partial(self._run_turn, taken, task))
        return bool(found) and (len(found) == most or bool(self._per_owner))

    def _ended(self, task: TurnTask, outcome: Any) -> None:
        was_full = len(self._turns) == self._concurrency
        self._turns.discard(task)
        if (error := outcome.exception()) and not isinstance(error, TurnkeepError):
            log.error("Request %s failed.", task.request_id, exc_info=error)
        if was_full or self._per_owner:
            self._awake.set()

    async def _run_turn(self, taken: Taken, task: TurnTask) -> object:
        store, info = self._store, TurnInfo(**listing.info(taken.row), request_id=task.request_id)
        async with AsyncExitStack() as stack:
            stack.callback(store.claims.forget, taken.claim)

            async def prepare() -> tuple[AgentSpec, Json]:
                if taken.is_suspect:  # So that one which kills its worker takes no other with it.
                    await stack.enter_async_context(self._alone)
                    await store.workers.run_to_the_end(store.queue.count_attempt, taken.work)
                return await self._prepare(info)

            return await _SubmittedTurn(self._spec, taken, task, prepare).run()

    async def _hand_over(self, has_grace: bool) -> None:
        """Each turn stops at its next round boundary, or else once the time is up."""
        turns = [*self._turns]
        for task in turns:
            task.drain()
        if turns and has_grace:
            await asyncio.wait(
                [asyncio.ensure_future(t.over()) for t in turns], timeout=self._grace
            )
        for task in turns:
            task.interrupt()
        for task in turns:
            await task.over()


class _SubmittedTurn(Turn):
    """Its claim came with it. However it ends, that is stored, or it is queued again."""

    def __init__(
        self,
        spec: AgentSpec,
        taken: Taken,
        task: TurnTask,
        prepare: Callable[[], Awaitable[tuple[AgentSpec, Json]]],
    ) -> None:
        super().__init__(
            spec, Journal.of(spec.required_store(), taken.row), TurnInput(None, {}), task
        )
        self._taken, self._prepared = taken, prepare

    async def run(self) -> Reply[Any]:
        await self.spec.tasks.outwait(self.journal.row.key, self.task)
        try:
            await self.journal.aperform(
                self.journal.claim_steps(None, self.task.end, self._taken.claim)
            )
        finally:
            self.task.has_begun = True
        return await self._run_and_release()

    async def _prepare(self) -> None:
        attempts, prompt = self._taken.work.attempts, self._unstored_prompt()
        if attempts >= self._max_attempts():
            raise TurnkeepError(
                f"The turn was given up after {attempts} attempts (max_attempts). "
                "Its worker died or lost the store each time."
            )
        await checkpoint()
        self.spec, options = await self._prepared()
        given = replace(TurnInput.of(None, options, self.spec), renews=False, discards=True)
        await self.journal.aperform(self._taking_up_steps(given, prompt))

    def _taking_up_steps(self, given: TurnInput, prompt: Entry | None) -> Steps[None]:
        self.given, began_with = given.resumed({}, self.spec, self.journal, prompt)
        config = self._configure(began_with)
        if prompt and (added := self.given.stored_instructions(config)):
            own = prompt.meta.get("instructions")
            prompt.meta["instructions"] = f"{own}\n\n{added}" if own else added
        self.given = replace(self.given, instructions=None)  # Once, not at each taking up.
        yield from self._open_steps(config, prompt)

    def _unstored_prompt(self) -> Entry | None:
        prompt = self._taken.prompt
        is_stored = self.journal.row.request_id == self.task.request_id
        return Entry("prompt", prompt.message, prompt.meta) if prompt and not is_stored else None

    def _max_attempts(self) -> int:
        most: int = (self.config or self.spec.layers.config())["max_attempts"]
        return most

    def _retry_delay(self, error: BaseException) -> float:
        """0 unless it is worth another attempt."""
        attempts = self._taken.work.attempts
        if isinstance(error, TurnkeepError):
            is_passing = error.retryable or isinstance(error, StoreError)
        else:
            is_passing = isinstance(error, OSError) and not self.config  # It came from `prepare`.
        if not is_passing or attempts + 1 >= self._max_attempts():
            return 0
        return float(min(getattr(error, "retry_after", None) or 2**attempts, _MAX_RETRY_DELAY))

    def _is_the_end(self, error: BaseException) -> bool:
        return self.journal.row.status == "failed" or isinstance(error, OutputError)

    async def _end_with(self, error: BaseException) -> BaseException:
        if not (delay := self._retry_delay(error)):
            return await super()._end_with(error)
        log.warning("Request %s is tried again in %g s. %s", self.task.request_id, delay, error)
        await self.journal.aperform(self.journal.release_steps("queued", delay=delay))
        return error

    def _failure_steps(self, error: BaseException) -> Steps[None]:
        journal = self.journal
        if prompt := self._unstored_prompt():
            converter = self.spec.layers.converter(journal.row.overrides)
            changes: Json = {
                "request_id": self.task.request_id,
                "totals": Totals(journal.totals.session),
            }
            entries = [*close_calls(journal.history, journal.mail, converter), prompt]
            yield from journal.append_steps(entries, status="running", **changes)
        if not journal.row.aside:  # Or its failure is stored, and its last worker died after that.
            yield from super()._failure_steps(error)
