"""Running a job's turns side by side, and handing their results to a sync or an async reader."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable, Generator
from dataclasses import dataclass, replace
from functools import partial
from queue import SimpleQueue
from typing import Any

from turnkeep.bulk.batcher import Batcher, Deferred
from turnkeep.bulk.inputs import Inputs, Item, read_items
from turnkeep.bulk.job import Job
from turnkeep.bulk.rate_limiter import RateLimiter
from turnkeep.core.attachments import load
from turnkeep.core.errors import ConfigError, TurnkeepError
from turnkeep.core.events import Emit
from turnkeep.core.history import new_id
from turnkeep.core.messages import Out, Reply
from turnkeep.core.plugins import RequestState
from turnkeep.core.registry import Active
from turnkeep.engine.questions import settings_digest, what_differs
from turnkeep.engine.spec import AgentSpec
from turnkeep.engine.tasks import TurnTask
from turnkeep.engine.turn import Turn
from turnkeep.engine.turn_input import TurnInput
from turnkeep.store.journal import Journal
from turnkeep.tools.output import Output
from turnkeep.util.jsonio import digest
from turnkeep.util.sync_loop import background_loop
from turnkeep.util.threads import in_thread

log = logging.getLogger("turnkeep")

Result = tuple[Any, Reply[Out] | TurnkeepError]


@dataclass(slots=True, repr=False)
class Task:
    item: Item
    part: str | None = None
    """Its session's name within the job, once known."""
    journal: Journal | None = None
    """Kept between batches only where no store has it."""
    waits_for: str = ""


class Bulk:
    """What is wrong with the job as a whole is raised. What is wrong with one input is yielded."""

    def __init__(
        self,
        spec: AgentSpec,
        inputs: Inputs,
        output: Any = None,
        concurrency: int = 8,
        job: str | None = None,
        batch: bool = False,
    ) -> None:
        if type(concurrency) is not int or concurrency < 1:
            raise ConfigError("concurrency is a whole number, 1 or more.")
        config = spec.layers.config()
        provider = spec.layers.registry.provider(config["provider"])
        provider.check_ready(config)
        if batch and config["local"]:
            raise ConfigError("The local model has no batches. Leave out batch.")
        self._spec, self._config = spec, config
        self._asked_anew = 0
        self._job = Job(spec.store, job)
        self._batcher = Batcher(provider.batches(config), self._job) if batch else None
        self._output = spec.output if output is None else Output(output)
        self._schema = self._output.schema if self._output else None
        self._tasks = [Task(item) for item in read_items(inputs, durable=bool(job))]
        self._rate_limiter = RateLimiter(concurrency)
        # Taken when a turn starts, and given back when its result is read. So a reader that stops
        # has paid for few results that it never saw.
        self._room = asyncio.Semaphore(concurrency)

    def blocking(self) -> Generator[Result, None, None]:
        results: SimpleQueue[Result | None] = SimpleQueue()
        run = self._start(background_loop(), results.put)
        try:
            while result := results.get():
                run.loop.call_soon_threadsafe(self._room.release)
                yield result
            run.outcome.result()
        finally:
            run.cancel()
            run.join()

    async def results(self) -> AsyncGenerator[Result, None]:
        results: asyncio.Queue[Result | None] = asyncio.Queue()
        run = self._start(asyncio.get_running_loop(), results.put_nowait)
        try:
            while result := await results.get():
                self._room.release()
                yield result
            run.outcome.result()
        finally:
            await run.stop()

    def _start(
        self, loop: asyncio.AbstractEventLoop, deliver: Callable[[Result | None], None]
    ) -> TurnTask:
        self._deliver = deliver
        run = TurnTask(f"map_{new_id()}", new_id(), loop)
        run.outcome.add_done_callback(lambda _: deliver(None))
        self._spec.tasks.start(run, self._work)
        return run

    async def _work(self) -> None:
        try:
            await self._work_through()
        finally:
            if self._asked_anew:
                log.warning(
                    "%d inputs of job %r were asked again, since their stored answers were made "
                    "with another model, system prompt, tools or settings.",
                    self._asked_anew,
                    self._job.name,
                )

    async def _work_through(self) -> None:
        async with self._job.held():
            if not (batcher := self._batcher):
                await self._attempt(self._tasks)
                return
            try:
                await batcher.recall()
                waiting = self._tasks
                while waiting:
                    await self._attempt([t for t in waiting if batcher.is_due(t.waits_for)])
                    waiting = [task for task in waiting if task.waits_for]
                    await batcher.submit()
                    await batcher.wait()
            finally:
                await batcher.abandon()

    async def _attempt(self, tasks: list[Task]) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                for task in tasks:
                    await self._room.acquire()
                    group.create_task(self._advance(task))
                    if self._batcher:
                        await self._batcher.submit(only_if_full=True)
        except ExceptionGroup as errors:  # As from `send`: what `on_tool_error` raised, say.
            raise errors.exceptions[0] from None

    async def _advance(self, task: Task) -> None:
        outcome: Reply[Any] | TurnkeepError
        try:
            journal = task.journal or await self._open(task)
            outcome = await self._take_turn(journal, task.item)
        except Deferred as deferred:
            task.waits_for, task.journal = deferred.request_id, None if journal.store else journal
            self._room.release()
            return
        except TurnkeepError as error:
            outcome = error
        task.waits_for, task.journal = "", None
        self._deliver((task.item.key, outcome))

    async def _open(self, task: Task) -> Journal:
        item = task.item
        if self._job.name and not task.part:

            def fingerprint() -> str:
                return item.fingerprint([load(each) for each in item.attachments], self._schema)

            task.part = (await in_thread(fingerprint) if item.attachments else fingerprint())[:32]
        journal = await self._job.journal(task.part or "")
        history, spec, config = journal.history, self._spec, self._config
        if history.last_prompt >= 0 and what_differs(
            history, history.last_prompt, spec, config, self._schema
        ):
            # The first answers stay, for when the job is run as it first was.
            setup = [spec.system, spec.tools.specs]
            variant = digest([setup, settings_digest(config, self._schema)])
            journal = await self._job.journal(f"{task.part}-{variant}")
            self._asked_anew += journal.history.last_prompt < 0
        return journal

    async def _take_turn(self, journal: Journal, item: Item) -> Any:
        """Taken up wherever an earlier try left it. That must not renew a limit."""
        given = TurnInput(None, {}, item.context, output=self._output, renews=False)
        if not journal.history.prompt:
            given = replace(
                given, prompt=item.prompt, attachments=item.attachments, idempotency_key="input"
            )
        spec = replace(self._spec, send=partial(self._send, journal.row.key))
        task = TurnTask(f"turn_{new_id()}", journal.row.key, asyncio.get_running_loop())
        spec.tasks.start(task, Turn(spec, journal, given, task).run)
        return await task.aresult()

    async def _send(
        self, session_key: str, active: Active, state: RequestState, emit: Emit | None
    ) -> None:
        # A request of turnkeep's own, such as for a summary, is not stored and cannot be resumed.
        if self._batcher and not state["features"].get("internal"):
            self._batcher.answer(session_key, state)
        else:
            await self._rate_limiter.send(active, state, emit)
