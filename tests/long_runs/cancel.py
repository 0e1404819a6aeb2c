"""Milliseconds from `agent.cancel` in another thread until the socket or the tool is let go of,
and until `send` has raised with the cancel stored.

PYTHONPATH=tests python -m long_runs.cancel [REPEATS]
"""

import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from long_runs.scratch import scratch_folder
from reliability.phases import PHASES

from turnkeep import Agent, ProviderRequestCancelled
from turnkeep.testing import ScriptedEndpoint


def cancel_once(hold, store):
    with ScriptedEndpoint() as endpoint, ThreadPoolExecutor() as pool:

        def make_agent(**options):
            return Agent(**{**endpoint.config, "store": store, **options})

        with hold(endpoint, make_agent) as (agent, phase), agent:
            session = agent.session(str(time.time_ns()))
            turn = pool.submit(session.send, "Hi", request_id="r", **phase.options)
            assert phase.reached()
            ended = []
            turn.add_done_callback(lambda _: ended.append(time.perf_counter()))
            began = time.perf_counter()
            assert agent.cancel("r") and phase.let_go()
            let_go = time.perf_counter()
            assert isinstance(turn.exception(), ProviderRequestCancelled)
            pool.shutdown()
    return (let_go - began) * 1000, (ended[0] - began) * 1000


def main(repeats=30):
    print("phase        let go: median   worst   raised: median   worst")
    with scratch_folder() as folder:
        for hold in PHASES:
            times = [cancel_once(hold, folder / "sessions.db") for _ in range(repeats)]
            shown = [
                f"{statistics.median(c):15.1f} {max(c):7.1f}" for c in zip(*times, strict=True)
            ]
            print(f"{hold.__name__:11} {'  '.join(shown)}", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
