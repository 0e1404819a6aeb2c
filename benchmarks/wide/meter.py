"""What a stretch of work costs a process, which may be another. Linux only."""

import ctypes
import re
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

libc = ctypes.CDLL(None)


@dataclass
class Cost:
    cpu: float = 0
    """Seconds, of all threads."""
    elapsed: float = 0
    memory: float = 0
    """The peak of resident memory over what it was at the start, in MiB."""


@contextmanager
def metered(pid):
    cost, clock = Cost(), ctypes.c_int()
    libc.clock_getcpuclockid(pid, ctypes.byref(clock))  # /proc counts only in hundredths.
    Path(f"/proc/{pid}/clear_refs").write_text("5")  # The peak starts anew.
    memory, began, cpu = _peak(pid), time.perf_counter(), time.clock_gettime(clock.value)
    yield cost
    cost.cpu = time.clock_gettime(clock.value) - cpu
    cost.elapsed = time.perf_counter() - began
    cost.memory = max(0, _peak(pid) - memory)


def _peak(pid):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024
