"""Commands that go on in the background, each for the session that started it."""

import builtins
import weakref
from dataclasses import dataclass
from itertools import count
from typing import Any

from turnkeep.tools.tool import ToolError
from turnkeep.toolsets.output import Output, Redact
from turnkeep.toolsets.shell import Process

_MAX_RUNNING, _MAX_ENDED = 16, 50


@dataclass(frozen=True)
class Job:
    id: int
    command: str
    session_id: str | None
    process: Process
    output: Output
    redact: Redact
    note: str
    """What the model is told if the sandbox seems to have hindered it."""

    @property
    def status(self) -> int | None:
        """Its exit status, once it has ended."""
        return self.process.status

    @property
    def is_running(self) -> bool:
        return self.status is None

    def tail(self) -> str:
        return self.output.tail(self.redact)

    def stop(self) -> None:
        self.process.stop()


class Jobs:
    def __init__(self) -> None:
        self._jobs: builtins.list[Job] = []
        self._ids = count(1)
        weakref.finalize(self, _stop, self._jobs)  # At exit too, so that a sandbox can tidy up.

    def list(self, session_id: str | None) -> builtins.list[Job]:
        return [job for job in self._jobs if job.session_id == session_id]

    def running(self, session_id: str | None) -> builtins.list[Job]:
        return [job for job in self.list(session_id) if job.is_running]

    def stop(self, session_id: str | None) -> None:
        _stop(self.running(session_id))

    def stop_all(self) -> None:
        _stop(self._jobs)

    def check_room(self, session_id: str | None) -> None:
        if len(self.running(session_id)) >= _MAX_RUNNING:
            raise ToolError(f"{_MAX_RUNNING} jobs are running already. Stop one first.")

    def add(self, *fields: Any) -> Job:
        """Takes the fields of a Job after its id."""
        for old in [job for job in self._jobs if not job.is_running][:-_MAX_ENDED]:
            self._jobs.remove(old)
        self._jobs.append(job := Job(next(self._ids), *fields))
        return job


def _stop(jobs: list[Job]) -> None:
    for job in jobs.copy():
        job.stop()
