"""The state machine of tests/reliability, seed after seed, for that many steps.

PYTHONPATH=tests python -m long_runs.state_machine [STEPS] [FIRST_SEED] [PROCESSES]
"""

import multiprocessing
import sys
import traceback
from collections import Counter

from long_runs.scratch import scratch_folder
from reliability.machine import explore

SESSIONS_A_SEED = 50


def run_seed(seed):
    try:
        with scratch_folder() as folder:
            return explore(folder / "sessions.db", SESSIONS_A_SEED, seed)
    except Exception:
        print(f"seed {seed} failed:\n{traceback.format_exc()}", flush=True)
        return Counter({"FAILED SEEDS": 1})


def main(steps=100_000, first_seed=0, processes=None):
    tally, seeds = Counter(), range(first_seed, first_seed + steps // SESSIONS_A_SEED + 1)
    with multiprocessing.get_context("spawn").Pool(processes) as pool:
        for seed, counts in zip(seeds, pool.imap(run_seed, seeds), strict=True):
            tally += counts
            taken = sum(number for name, number in tally.items() if name.startswith("step"))
            print(f"seed {seed}: {taken:,} steps, {tally['FAILED SEEDS']} failed", flush=True)
            if taken >= steps:
                break
    for name, number in sorted(tally.items()):
        print(f"{number:>10,}  {name}")
    return bool(tally["FAILED SEEDS"])


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
