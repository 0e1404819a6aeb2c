"""Kill each durable client just after a tool's effect, go on in a new process, count the effects.

The model asks for three calls, one at a time, and for each until it has a result. The process dies
in the second.
"""

import argparse
import os
import signal
import subprocess
import sys
from pathlib import Path

from measure import Driver
from roster import CLIENTS, DURABLE
from workloads import WORKLOADS, prompt

WORKLOAD = WORKLOADS["killed"]
FATAL = WORKLOAD.tool_runs[1]
EFFECTS = Path("effects")


def live(key, url, store):
    """One of the two processes."""
    is_first = not EFFECTS.exists()

    def effect(text):
        with EFFECTS.open("a") as file:
            print(text, file=file)
        if is_first and text == FATAL:
            os.kill(os.getpid(), signal.SIGKILL)

    driver = Driver(CLIENTS[key], url, store, effect)
    [answer] = driver.ask_all([prompt("killed") if is_first else None], ["session"])
    print(answer, flush=True)
    os._exit(answer != WORKLOAD.answer)


def effects(key, url, postgres):
    """How often the call that was killed had its effect."""
    from environments import python, variables
    from store.harness import fresh_store

    with fresh_store(postgres) as (store, folder):
        program = [python(CLIENTS[key].environment), __file__, "--live", key, url, store]
        place = {"env": variables(url, folder), "cwd": folder, "timeout": 300}
        for expected in (-signal.SIGKILL, 0):
            done = subprocess.run(program, **place, capture_output=True, text=True)
            if done.returncode != expected:
                sys.exit(f"{key} failed:\n{done.stdout}{done.stderr[-3000:]}")
        happened = (folder / EFFECTS).read_text().split()
    if set(happened) != set(WORKLOAD.tool_runs):
        sys.exit(f"{key} ran {happened}")
    return happened.count(FATAL)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-c", "--clients", nargs="+", choices=DURABLE, default=list(DURABLE))
    parser.add_argument("--postgres", metavar="URL", help="use this server, and not SQLite")
    parser.add_argument("--live", nargs=3, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.live:
        live(*given.live)
    from processes import scripted_server  # A peer's environment has no turnkeep.

    with scripted_server() as url:
        for key in given.clients:
            print(f"{key}: {effects(key, url, given.postgres)}", flush=True)


if __name__ == "__main__":
    main()
