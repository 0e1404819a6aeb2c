"""Memory, descriptors and threads over many turns: answers, tool rounds, errors and cancels.

PYTHONPATH=tests python -m long_runs.endurance [TURNS]
"""

import sys
import time

import psutil
from long_runs.scratch import scratch_folder
from reliability.load import take_ten_turns

from turnkeep import Agent
from turnkeep.testing import ScriptedEndpoint


def main(turns=10_000):
    process = psutil.Process()
    with (
        scratch_folder() as folder,
        ScriptedEndpoint() as endpoint,
        Agent(**endpoint.config, store=folder / "sessions.db") as agent,
    ):
        print("  turns     MiB  descriptors  threads")
        for taken in range(10, turns + 1, 10):
            take_ten_turns(endpoint, agent, f"s{taken}")
            if taken % 1000 == 0:
                time.sleep(1)  # Idle workers end.
                memory, threads = process.memory_info().rss / 2**20, process.num_threads()
                print(f"{taken:7,} {memory:7.1f} {process.num_fds():12} {threads:8}", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
