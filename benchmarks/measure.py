"""One client in a process of its own: measure.py CLIENT URL LIMIT WORKLOAD...

It prints a line of JSON for each workload. A run that takes over LIMIT seconds of CPU ends the
process with SIGPROF.
"""

import asyncio
import gc
import json
import os
import resource
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

from roster import CLIENTS
from workloads import WORKLOADS, prompt

REPEATS = 5
REPEAT_SECONDS = 6


def peak_bytes(children=False):
    peak = resource.getrusage(
        resource.RUSAGE_CHILDREN if children else resource.RUSAGE_SELF
    ).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def least_cpu(run, repeats=REPEATS):
    """Of all threads. Noise only ever adds, so the least of a few runs is the best estimate."""
    seconds, began = [], time.monotonic()
    while len(seconds) < repeats and time.monotonic() - began < REPEAT_SECONDS:
        gc.collect()
        before = time.process_time()
        run()
        seconds.append(time.process_time() - before)
    return min(seconds)


class Driver:
    def __init__(self, client, url):
        self.workload, self.received = None, []

        def work(text: str) -> str:
            """Do some work."""
            self.received.append(text)
            return self.workload.result

        async def make():
            return client.make(url, work)

        self.runner = None
        if client.way != "sync":
            loops = import_module("uvloop") if client.way == "uvloop" else asyncio
            self.runner = asyncio.Runner(loop_factory=loops.new_event_loop)
        self.ask = self.runner.run(make()) if self.runner else client.make(url, work)

    def run(self, name):
        workload = self.workload = WORKLOADS[name]
        self.received.clear()
        texts = self._ask_all([prompt(name)] * workload.conversations)
        # Some clients put white space between the rounds of a turn.
        if {text.strip() for text in texts} != {workload.answer.strip()}:
            sys.exit(f"{name}: the answer is wrong")
        if self.received != [workload.argument] * workload.rounds:
            sys.exit(f"{name}: the tool runs are wrong")

    def _ask_all(self, prompts):
        async def together():
            return await asyncio.gather(*map(self.ask, prompts))

        if self.runner:
            return self.runner.run(together())
        if len(prompts) == 1:
            return [self.ask(prompts[0])]
        with ThreadPoolExecutor(len(prompts)) as threads:
            return list(threads.map(self.ask, prompts))


def main(key, url, limit, *names):
    driver = Driver(CLIENTS[key], url)
    driver.run("warm-up")
    for name in names:
        peaks = []

        def run(name=name, peaks=peaks):
            signal.setitimer(signal.ITIMER_PROF, float(limit))
            driver.run(name)
            peaks.append(peak_bytes())

        # A second crowd would find the first one's connections open, with some clients.
        cpu = least_cpu(run, REPEATS if WORKLOADS[name].conversations == 1 else 1)
        print(json.dumps({"workload": name, "cpu": cpu, "peak": peaks[0]}), flush=True)
    os._exit(0)  # How long a client takes to shut down is not measured.


if __name__ == "__main__":
    main(*sys.argv[1:])
