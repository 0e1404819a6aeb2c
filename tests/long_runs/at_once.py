"""Stored sessions that all stream at the same moment. The scripted server shares the process.

PYTHONPATH=tests python -m long_runs.at_once [SESSIONS]
"""

import asyncio
import resource
import sys
import time

from long_runs.scratch import scratch_folder
from reliability.load import stream_all_at_once

from turnkeep import Agent
from turnkeep.testing import ScriptedEndpoint


def main(count=1000):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 4 * count + 1024), most))
    with scratch_folder() as folder, ScriptedEndpoint() as endpoint:
        agent = Agent(**endpoint.config, store=folder / "sessions.db", max_retries=0)
        agent.warm_up()
        began = time.process_time()
        texts = asyncio.run(stream_all_at_once(endpoint, agent, count))
        spent = time.process_time() - began
        stored = [agent.session(f"s{n}").messages[-1]["content"] for n in range(count)]
        agent.close()
    assert texts == stored == ["Echo: " + f"{number} " * 40 for number in range(count)]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{count:,} right replies, streamed and stored; {spent:.1f} s of CPU; {peak:.0f} MiB")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
