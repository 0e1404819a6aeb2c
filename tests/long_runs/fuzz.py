"""Each single damage to a stream, then random combinations, through the reducer and a session.

PYTHONPATH=tests python -m long_runs.fuzz [COMBINATIONS]
"""

import sys
from itertools import product

from hypothesis import HealthCheck, given, seed, settings
from long_runs.scratch import scratch_folder
from reliability import damage

from turnkeep import Agent
from turnkeep.testing import ScriptedEndpoint


def main(combinations=5000):
    with scratch_folder(), ScriptedEndpoint() as endpoint:
        agent = Agent(**endpoint.config, **damage.AGENT_OPTIONS)
        tried = 0

        def check(events):
            nonlocal tried
            damage.through_the_reducer(events)
            damage.through_a_session(endpoint, agent, events)
            tried += 1

        for replacement in product(damage.PATHS, (damage.REMOVED, *damage.ODD_VALUES)):
            check(damage.damaged([replacement], []))
        print(f"{tried:,} streams with one damage", flush=True)
        options = settings(
            max_examples=combinations,
            deadline=None,
            database=None,
            suppress_health_check=list(HealthCheck),
        )
        seed(0)(options(given(damage.streams)(check)))()
        print(f"{tried:,} streams in all: nothing but our own errors, and no session stuck")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
