"""The process that is measured."""

import gc
import multiprocessing
import os
import signal
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from environments import variables
from wide.meter import libc

_ballast = []
_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(["wide.preloaded"])


class Worker:
    def __init__(self, pool):
        self.start = pool.submit
        self.pid = self.call(os.getpid)

    def call(self, function, *arguments):
        return self.start(function, *arguments).result(timeout=300)


@contextmanager
def worker(url):
    """One that takes `url` for the model's endpoint, and has a home of its own."""
    # The fork server does not take this process's sys.path.
    os.environ["PYTHONPATH"] = str(Path(__file__).parent.parent)
    with TemporaryDirectory() as home:
        Path(home, "config.toml").write_text('profile = "anthropic"')
        terminal = {"TERM": "xterm-256color", "COLORTERM": "truecolor"}
        with ProcessPoolExecutor(1, _forks, _enter, (variables(url, home) | terminal,)) as pool:
            started = Worker(pool)
            try:
                yield started
            finally:
                os.kill(started.pid, signal.SIGKILL)  # After a failure, the app is still running.


def tidy(folder):
    """Go to a run's folder, and leave that run none of the last one's garbage or free memory."""
    os.chdir(folder)
    gc.collect()
    # Python's allocator keeps the gaps between small objects. A run would fill them unseen.
    _ballast.append(
        tuple(bytes(size) for size in range(15, 480, 16) for _ in range(300_000 // size))
    )
    libc.malloc_trim(0)


def _enter(environment):
    os.environ.clear()
    os.environ.update(environment)
