"""Who holds a claim, and whether that process is known to be gone."""

import os
import socket
from functools import cache

import psutil


def this_process() -> str:
    return _describe(os.getpid())


@cache
def _describe(pid: int) -> str:
    return f"{pid} {_started(psutil.Process(pid)):.2f} {socket.gethostname()}"


def _started(process: psutil.Process) -> float:
    """Seconds after the machine's start. Unlike a time of day, no step of the clock moves it."""
    return process.create_time() - psutil.boot_time()


def is_gone(holder: str) -> bool:
    """Only a process of this machine can be known to be gone; any other's claim must lapse."""
    pid, started, machine = holder.split(" ", 2)
    if machine != socket.gethostname():
        return False
    try:
        process = psutil.Process(int(pid))
        # A process id is reused, at once in a restarted container.
        reused = abs(_started(process) - float(started)) > 2
        return reused or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
    except psutil.Error:
        return False
