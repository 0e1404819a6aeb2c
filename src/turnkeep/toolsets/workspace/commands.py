"""The tools that run commands: `shell`, and `job` for those in the background."""

import asyncio
import os
import tempfile
import threading
import time
from collections import deque
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from turnkeep.core import paths
from turnkeep.tools.tool import ToolContext, ToolError
from turnkeep.toolsets.jobs import Jobs
from turnkeep.toolsets.output import Output
from turnkeep.toolsets.sandbox.sandbox import may_have_hindered
from turnkeep.toolsets.shell import DEFAULT_SECONDS, Process, ShellResult, shell_program
from turnkeep.toolsets.workspace.policy import Access, Policy, require_approval
from turnkeep.util.threads import in_thread, to_the_end

_Seconds = Annotated[float, Field(gt=0, le=3600)]
_MAX_SAVED_OUTPUTS = 20
_TAIL_SECONDS = 0.1
_JOB_START_SECONDS = 0.5
_SANDBOX_NOTE = (
    "[It ran in the sandbox: no network, no secret files, little outside the folder, and {}. {}]"
)


class Commands:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self.jobs = Jobs()
        self.saved_outputs: deque[Path] = deque()
        self._lock = threading.Lock()

    async def shell(
        self,
        context: ToolContext[Any],
        command: str,
        timeout: _Seconds = DEFAULT_SECONDS,
        access: Access = "write",
        background: bool = False,
    ) -> str:
        """Run a command in a new shell in the folder, with no input. What it starts ends with it.

        Args:
            timeout: Seconds after which it is stopped.
            access: Ask for the least that will do. read: it changes nothing, as git status, and needs no approval. write: it changes files in the folder. full: it needs the network, files elsewhere, or to change .git.
            background: Keep it running as a job, with no timeout, as for a server. Do not add &.
        """  # noqa: E501
        policy, output = self._policy, Output()
        mode = policy.permissions.mode
        require_approval(policy.running(command, access, mode), context.approved)
        if background:
            self.jobs.check_room(context.session_id)
        writes, note = access == "write" and mode == "auto", ""
        try:
            if policy.is_sandboxed(access, mode):
                note = _sandbox_note(writes=writes, can_ask=mode != "read-only")
                networked = mode == "auto" and bool(
                    background or self.jobs.running(context.session_id)
                )
                process = await policy.sandbox.start(
                    command, output.read, writes=writes, networked=networked
                )
            else:
                process = Process(shell_program(command), policy.folder, output.read)
        except (OSError, ValueError) as error:
            raise ToolError(
                f"The command did not start: {error}. If it is very long or holds odd characters, "
                "write it to a file and run that."
            ) from None
        try:
            status = await _watch(
                context, process, output, _JOB_START_SECONDS if background else timeout
            )
        except asyncio.CancelledError:
            await to_the_end(in_thread(process.stop))
            printed = output.text(context.redact, self._save).rstrip()
            raise ToolError(f"{printed}\n[interrupted: it may have run in part]".lstrip()) from None
        if status is None and background:
            job = self.jobs.add(command, context.session_id, process, output, context.redact, note)
            return await self._result(context, output, None, running=job.id)
        if status is None:
            await to_the_end(in_thread(process.stop))
            note = f"Give a timeout above {timeout:g}, run less at once, or set background."
        return await self._result(context, output, status, note)

    async def look(
        self, context: ToolContext[Any], command: str, timeout: _Seconds = DEFAULT_SECONDS
    ) -> str:
        """Run a command in a new shell in the folder, in a sandbox where it can change nothing.

        Args:
            timeout: Seconds after which it is stopped.
        """
        if problem := self._policy.sandbox.problem:
            raise ToolError(f"{problem} Use list, grep and read.")
        return await self.shell(context, command, timeout, "read")

    async def job(
        self,
        context: ToolContext[Any],
        id: int,
        wait: Annotated[float, Field(ge=0, le=3600)] = 0,
        stop: bool = False,
    ) -> str:
        """Get what a background job has printed since you last looked, or stop it.

        Args:
            wait: First wait up to so many seconds for it to end.
        """
        jobs = {job.id: job for job in self.jobs.list(context.session_id)}
        if not (job := jobs.get(id)):
            known = ", ".join(map(str, jobs)) or "none"
            raise ToolError(f"There is no job {id}: jobs end with turnkeep. There are: {known}.")
        status = await _watch(context, job.process, job.output, wait)
        if stop and status is None:
            await in_thread(job.stop)
            printed = await in_thread(job.output.text, context.redact, self._save)
            return f"{printed.rstrip()}\n[job {id} was stopped]".lstrip("\n")
        return await self._result(context, job.output, status, job.note, running=id)

    async def _result(
        self,
        context: ToolContext[Any],
        output: Output,
        status: int | None,
        note: str = "",
        running: int | None = None,
    ) -> str:
        printed = await to_the_end(in_thread(output.text, context.redact, self._save))
        if running and status is None:
            return f"{printed.rstrip()}\n[job {running} is running]".lstrip("\n")
        text = str(ShellResult(printed, status))
        if status is None:
            text += f" {note}"
        elif note and may_have_hindered(printed, status):
            text += f"\n{note}"
        if status != 0:
            raise ToolError(text)
        return f"{text}\n[job {running} has ended]" if running else text

    @cached_property
    def _output_folder(self) -> "tempfile.TemporaryDirectory[str]":
        return tempfile.TemporaryDirectory(prefix="turnkeep-", ignore_cleanup_errors=True)

    def _save(self, output: bytes) -> str:
        """So that the model need not run a command twice to see what it printed."""
        try:
            with self._lock:
                path = Path(self._output_folder.name, f"{os.urandom(8).hex()}.txt").resolve()
                paths.write_private(path, output.replace(b"\0", b" "))
                self.saved_outputs.append(path)
                if len(self.saved_outputs) > _MAX_SAVED_OUTPUTS:
                    self.saved_outputs.popleft().unlink(missing_ok=True)
        except OSError:
            return "To see them, send the command's output to a file"
        return f"To see them, read or grep {path}"


async def _watch(
    context: ToolContext[Any], process: Process, output: Output, seconds: float
) -> int | None:
    """Its exit status, if it ends in time. Meanwhile its last lines go out as progress."""
    deadline, shown = time.monotonic() + seconds, ""
    while (left := deadline - time.monotonic()) > 0 and process.status is None:
        await process.wait(min(left, _TAIL_SECONDS))
        if (tail := output.tail(context.redact)) != shown:
            context.emit({"output": (shown := tail)})
    return process.status


def _sandbox_note(*, writes: bool, can_ask: bool) -> str:
    limit = "no change to .git or settings" if writes else "no change to any file but in /tmp"
    more = 'access="full"' if writes else 'access="write" or "full"'
    way = f"If that is why it failed, run it again with {more}, and the user is asked."
    return _SANDBOX_NOTE.format(limit, way if can_ask else "Read-only mode allows no more.")
