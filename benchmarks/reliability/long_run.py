"""The state machine of tests/reliability, seed after seed, until it has taken that many steps.

python benchmarks/reliability/long_run.py [STEPS] [FIRST_SEED]
"""

import sys
import time
from collections import Counter
from itertools import count

from bench import scratch_folder
from reliability.machine import explore


def main(steps=100_000, first_seed=0):
    tally, taken = Counter(), 0
    for seed in count(first_seed):
        with scratch_folder() as folder:
            tally += explore(folder / "sessions.db", 50, seed, shrink=False)
        taken = sum(number for name, number in tally.items() if name.startswith("step"))
        print(f"seed {seed}: {taken:,} steps, {time.process_time():.0f} s of CPU", flush=True)
        if taken >= steps:
            break
    for name, number in sorted(tally.items()):
        print(f"{number:>10,}  {name}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
