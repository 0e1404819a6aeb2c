"""Group commit: transactions that wait together run as one, and so share one fsync.

Logic that needs transactions is a generator of `Step`s. It gets each step's value, or its error,
only once that is committed, so what it keeps in memory is never ahead of the store.
"""

import contextvars
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from copy import copy
from typing import Any, NamedTuple, TypeVar

from turnkeep.store.database import Database, Sql
from turnkeep.util.forks import reset_after_fork
from turnkeep.util.interrupts import Uninterrupted
from turnkeep.util.threads import Workers

T = TypeVar("T")


class Step(NamedTuple):
    """What would be a transaction by itself. Its work may be rolled back and repeated."""

    work: Callable[[Sql], Any]
    write: bool = True
    durable: bool = True


Steps = Generator[Step, Any, T]


class _Job:
    __slots__ = ("_context", "_steps", "error", "is_taken", "key", "step", "value")

    def __init__(self, steps: Steps[Any], key: object = None) -> None:
        self._steps, self._context = steps, contextvars.copy_context()
        self.key = key
        self.is_taken = False
        self.value: Any = None
        self.error: BaseException | None = None
        self.step: Step

    def advance(self) -> bool:
        """Hand over the last step's outcome. Returns whether there is another step."""
        try:
            if self.error:
                self.step = self._context.run(self._steps.throw, self.error)
            else:
                self.step = self._context.run(self._steps.send, self.value)
        except StopIteration as end:
            self.value, self.error = end.value, None
        except BaseException as error:
            self.error = error
        else:
            return True
        return False

    def result(self) -> Any:
        if self.error:
            raise self.error
        return self.value


def without_a_store(steps: Steps[T]) -> T:
    """The same logic for a session in memory, where it comes to no step."""
    job = _Job(steps)
    has_step = job.advance()
    assert not has_step
    value: T = job.result()
    return value


class Commits:
    def __init__(self, database: Database, workers: Workers) -> None:
        self._database, self._workers = database, workers
        self.reset()
        reset_after_fork(self)

    def reset(self) -> None:
        self._waiting: deque[_Job] = deque()

    def perform(self, steps: Steps[T]) -> T:
        """In the caller's thread, by themselves."""
        with Uninterrupted(), closing(steps):
            self._run([job := _Job(steps)])
        value: T = job.result()
        return value

    async def aperform(self, steps: Steps[T], key: object) -> T:
        """Steps with the same key never interleave. A cancel waits until all are done."""
        self._waiting.append(job := _Job(steps, key))
        try:
            value: T = await self._workers.run_to_the_end(self._finish, job)
        except RuntimeError:
            if not job.is_taken:  # No thread could be started.
                self._waiting.remove(job)
            raise
        return value

    def _finish(self, job: _Job) -> Any:
        # An engine that groups has one worker, so a job that is taken is also done.
        if not job.is_taken:
            waiting, group, most = self._waiting, {job.key: job}, self._database.most_grouped
            waiting.remove(job)
            while len(group) < most and waiting and waiting[0].key not in group:
                other = waiting.popleft()
                group[other.key] = other
            self._run(list(group.values()))
        return job.result()

    def _run(self, jobs: list[_Job]) -> None:
        for job in jobs:
            job.is_taken = True
        while jobs := [job for job in jobs if job.advance()]:
            self._commit(jobs)

    def _commit(self, jobs: Sequence[_Job]) -> None:
        has_begun = False

        def work(sql: Sql) -> None:
            nonlocal has_begun
            has_begun = True
            for job in jobs:
                job.value, job.error = job.step.work(sql), None

        writes = [job.step for job in jobs if job.step.write]
        try:
            self._database.run(work, write=bool(writes), durable=any(w.durable for w in writes))
            return
        except BaseException as error:
            failure = error
        for job in jobs:
            if len(jobs) == 1:
                job.error = failure
            elif job.step.write and not has_begun:  # Each would wait for the same lock again.
                job.error = copy(failure)
            else:  # One session's trouble must not fail the others.
                self._commit([job])
