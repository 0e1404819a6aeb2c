"""Who holds a claim, and whether that process is known to be gone."""

import os
import socket
from functools import cache
from pathlib import Path

import psutil


def this_process() -> str:
    return _describe(os.getpid())


@cache
def _describe(pid: int) -> str:
    return f"{pid} {_started(psutil.Process(pid)):.2f} {_machine()}"


@cache
def _machine() -> str:
    """Two containers can share a host name, and yet not see each other's processes."""
    namespace = Path("/proc/self/ns/pid")
    return socket.gethostname() + (f" {namespace.stat().st_ino}" if namespace.exists() else "")


def _started(process: psutil.Process) -> float:
    """Seconds after the machine's start. Unlike a time of day, no step of the clock moves it."""
    return process.create_time() - psutil.boot_time()


def is_gone(holder: str) -> bool:
    """Only a process of this machine can be known to be gone; any other's claim must lapse."""
    pid, started, machine = holder.split(" ", 2)
    if machine != _machine():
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
