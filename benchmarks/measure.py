"""One client in a process of its own: measure.py CLIENT URL STORE.

For each line of `WORKLOAD LIMIT` that it reads, it prints a line of JSON. A run that takes over
LIMIT seconds of CPU ends the process with SIGPROF.
"""

import asyncio
import gc
import json
import os
import resource
import signal
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

from roster import CLIENTS
from workloads import WORKLOADS, prompt


def peak_bytes(children=False):
    peak = resource.getrusage(
        resource.RUSAGE_CHILDREN if children else resource.RUSAGE_SELF
    ).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def cpu_of(run, times=1):
    """The mean seconds of all threads."""
    gc.collect()
    before = time.process_time()
    for _ in range(times):
        run()
    return (time.process_time() - before) / times


def least_cpu(run, repeats=5):
    """Noise only ever adds, so the least of a few runs is the best estimate."""
    return min(cpu_of(run) for _ in range(repeats))


class Driver:
    def __init__(self, client, url, store, effect=None):
        self.workload, self.received = WORKLOADS["warm-up"], []
        effect = effect or self.received.append

        def work(text: str) -> str:
            """Do some work."""
            effect(text)
            return self.workload.result

        async def make():
            made = client.make(url, work, store)
            return await made if asyncio.iscoroutine(made) else made

        self.runner = asyncio.Runner() if client.way == "async" else None
        self.ask = self.runner.run(make()) if self.runner else client.make(url, work, store)

    def run(self, name):
        workload = self.workload = WORKLOADS[name]
        self.received.clear()
        prompts = [prompt(name)] * workload.conversations
        texts = [text for _ in range(workload.in_a_row) for text in self.ask_all(prompts)]
        # Some clients put white space between the rounds of a turn.
        if {text.strip() for text in texts} != {workload.answer.strip()}:
            sys.exit(f"{name}: the answer is wrong: {texts[0][:200]}")
        if self.received != workload.tool_runs * workload.in_a_row:
            sys.exit(f"{name}: the tool runs are wrong")

    def ask_all(self, prompts, sessions=None):
        sessions = sessions or [uuid.uuid4().hex for _ in prompts]

        async def together():
            return await asyncio.gather(*map(self.ask, prompts, sessions))

        if self.runner:
            return self.runner.run(together())
        if len(prompts) == 1:
            return [self.ask(prompts[0], sessions[0])]
        with ThreadPoolExecutor(len(prompts)) as threads:
            return list(threads.map(self.ask, prompts, sessions))


def main(key, url, store):
    driver = Driver(CLIENTS[key], url, store)
    for line in sys.stdin:
        name, limit = line.split()
        signal.setitimer(signal.ITIMER_PROF, float(limit))
        cpu = cpu_of(lambda name=name: driver.run(name)) / WORKLOADS[name].in_a_row
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps({"cpu": cpu, "peak": peak_bytes()}), flush=True)
    os._exit(0)  # How long a client takes to shut down is not measured.


if __name__ == "__main__":
    main(*sys.argv[1:])
