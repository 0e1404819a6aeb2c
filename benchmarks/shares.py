"""Where the CPU of async turnkeep goes: shares.py URL WORKLOAD. It prints seconds, by owner.

It samples the event loop's thread, and weighs each sample by the CPU used since the last.
"""

import gc
import json
import os
import selectors
import signal
import sys
import threading
import time
from collections import Counter
from functools import cache
from pathlib import PurePath

from measure import Driver
from roster import CLIENTS
from workloads import WORKLOADS

LOOP = "asyncio, and its system calls"
OWNERS = {
    "The SDK and httpx": {"anthropic", "httpx2"},
    "aiohttp": {"aiohttp"},
    LOOP: {"asyncio"},
    "turnkeep, on the loop": {"turnkeep", "anthropic_plugins"},
    "The caller": {"benchmarks"},
}
COLLECTOR, THREADS = "The garbage collector", "The threads of the store and the tools"
_INTERVAL = 0.0007


@cache
def owner_of(path):
    """None for a helper, such as pydantic, whose time is its caller's."""
    for folder in reversed(PurePath(path).parts[:-1]):
        if folder == "site-packages" or folder.startswith("python3"):
            break
        if found := next((owner for owner, names in OWNERS.items() if folder in names), None):
            return found
    return None


class Sampler:
    def __init__(self):
        self.seconds = Counter()
        self._last = time.thread_time()
        self._paused = []

    def sample(self, _, frame):
        spent = time.thread_time() - self._last
        while frame and not owner_of(frame.f_code.co_filename):
            frame = frame.f_back
        if frame and not self._paused:
            self.seconds[owner_of(frame.f_code.co_filename)] += spent
            self._last = time.thread_time()

    def pause(self):
        self._paused.append(None)
        self._paused[-1] = signal.setitimer(signal.ITIMER_REAL, 0)[0], time.thread_time()

    def resume(self, owner):
        """What was spent meanwhile is known exactly."""
        left, began = self._paused[-1]
        if len(self._paused) == 1:
            self.seconds[owner] += (spent := time.thread_time() - began)
            self._last += spent
            signal.setitimer(signal.ITIMER_REAL, left or _INTERVAL, _INTERVAL)
        self._paused.pop()


def shares(run):
    sampler, select = Sampler(), selectors.DefaultSelector.select

    def unsampled_select(*arguments):
        """A sample of a sleeping loop would be charged with the work before it."""
        sampler.pause()
        ready = select(*arguments)
        sampler.resume(LOOP)
        return ready

    def time_collection(phase, _):
        if threading.current_thread() is threading.main_thread():
            sampler.pause() if phase == "start" else sampler.resume(COLLECTOR)

    signal.signal(signal.SIGALRM, sampler.sample)
    selectors.DefaultSelector.select = unsampled_select
    gc.callbacks.append(time_collection)
    elsewhere = time.process_time() - time.thread_time()
    run()
    sampler.pause()
    return sampler.seconds + Counter(
        {THREADS: time.process_time() - time.thread_time() - elsewhere}
    )


def main(url, name):
    driver = Driver(CLIENTS["turnkeep-async"], url)
    driver.run("warm-up")
    repeats = 5 if WORKLOADS[name].conversations == 1 else 1
    gc.collect()
    print(json.dumps(shares(lambda: [driver.run(name) for _ in range(repeats)])), flush=True)
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
