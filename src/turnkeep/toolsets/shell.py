"""Running a command with bounded time and output. No process of it outlives ours."""

import asyncio
import os
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import IO

import psutil

from turnkeep.toolsets.environment import without_keys
from turnkeep.toolsets.output import Output, Redact
from turnkeep.util.threads import in_thread, to_the_end

DEFAULT_SECONDS = 120.0
_DRAIN_SECONDS = 1.0
_TAIL_SECONDS = 0.1
# Only we hold the other end of its input. So a watcher that reads it sees us die, even by
# SIGKILL, and takes the process group along. The command itself gets an empty input.
_LIFELINE = 'exec 3<&0 </dev/null; ( (read _ <&3; kill -KILL 0) >/dev/null 2>&1 & ); exec "$@" 3<&-'


@dataclass(frozen=True, slots=True)
class ShellResult:
    """`str()` of it is the output, and how the command ended if that was not well."""

    output: str
    """Standard output and error, in the order written. Of a long one, both ends."""
    status: int | None
    """None if the command was stopped at its time limit; negative for a signal."""

    def __str__(self) -> str:
        output = self.output.rstrip()
        if self.status == 0:
            return output or "[no output]"
        ending = (
            "stopped at its time limit" if self.status is None else f"exit status {self.status}"
        )
        return f"{output}\n[{ending}]".lstrip("\n")


async def run_shell(
    command: str,
    folder: str | os.PathLike[str],
    timeout: float | None = DEFAULT_SECONDS,
    *,
    redact: Redact = str,
    save: Callable[[bytes], str] | None = None,
    on_output: Callable[[str], object] | None = None,
) -> ShellResult:
    """Run it in the folder, with no input, no terminal and none of turnkeep's keys.

    `redact` sees the output before it is cut. `save` gets a long one, and says where it put it.
    `on_output` gets the last lines so far, a few times a second.
    """
    output = Output()

    async def watch() -> None:
        while on_output:
            await asyncio.sleep(_TAIL_SECONDS)
            on_output(output.tail(redact))

    watching = asyncio.create_task(watch())
    try:
        status = await Process(shell_program(command), folder, output.read).finish(timeout)
    finally:
        watching.cancel()
    return ShellResult(await in_thread(output.text, redact, save), status)


def shell_program(command: str) -> Sequence[str]:
    return command if sys.platform == "win32" else [shutil.which("bash") or "sh", "-c", command]


class Process:
    """A running program. It belongs to no event loop, so a job can outlast its turn."""

    def __init__(
        self,
        program: Sequence[str],
        folder: str | os.PathLike[str],
        read: Callable[[IO[bytes]], None],
        env: dict[str, str] | None = None,
        on_end: Callable[[], object] = lambda: None,
    ) -> None:
        """`read` gets its output, in a thread."""
        # Not asyncio's subprocesses: a cancel while one starts would leave us without its id.
        self._child = subprocess.Popen(
            program if sys.platform == "win32" else ["/bin/sh", "-c", _LIFELINE, "sh", *program],
            shell=isinstance(program, str),
            bufsize=0,
            cwd=folder,
            env=without_keys() if env is None else env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self._ended = threading.Event()
        threading.Thread(target=self._watch, args=(read, on_end), daemon=True).start()

    @property
    def status(self) -> int | None:
        """None until it has ended and its output is read."""
        return self._child.returncode if self._ended.is_set() else None

    async def wait(self, seconds: float | None) -> int | None:
        await in_thread(self._ended.wait, seconds)
        return self.status

    async def finish(self, timeout: float | None) -> int | None:
        """Its exit status, or None at the time limit. Then, or on a cancel, it is stopped."""
        try:
            return await self.wait(timeout)
        finally:
            if self.status is None:
                await to_the_end(in_thread(self.stop))

    def stop(self) -> None:
        if self._child.returncode is None:
            _kill_family(self._child)
        self._ended.wait(_DRAIN_SECONDS * 1.5)

    def _watch(self, read: Callable[[IO[bytes]], None], on_end: Callable[[], object]) -> None:
        assert self._child.stdin
        reader = threading.Thread(target=read, args=(self._child.stdout,), daemon=True)
        try:
            reader.start()
            self._child.wait()
            _kill_family(self._child)
            self._child.stdin.close()
            reader.join(_DRAIN_SECONDS)  # A daemon that left the family may hold the pipe for good.
            on_end()
        finally:
            self._ended.set()


def _kill_family(process: "subprocess.Popen[bytes]") -> None:
    """Its descendants, and the orphans that are still in its session."""
    family: list[psutil.Process] = []
    if process.returncode is None:
        with suppress(psutil.Error):
            leader = psutil.Process(process.pid)
            family = [leader, *leader.children(recursive=True)]
    if sys.platform != "win32":
        with suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
        for pid in psutil.pids():
            with suppress(OSError, psutil.Error):
                if pid and os.getsid(pid) == process.pid:
                    family.append(psutil.Process(pid))
    for member in family:
        with suppress(psutil.Error):
            member.kill()
