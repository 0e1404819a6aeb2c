"""What a long session costs turnkeep: sessions.py [--postgres URL] [reopened] [compacted]."""

import argparse
import subprocess
import sys
import time

from measure import cpu_of
from processes import scripted_server
from store.harness import fresh_store
from workloads import KEY, MODEL, WORKLOADS, prompt

from turnkeep import Agent

REPEATS, TURNS, NEW_PROCESSES = 5, 5, 3


def agent_on(url, store, **settings):
    where = {"base_url": url, "api_key": KEY, "model": MODEL, "profile": "anthropic"}
    return Agent(**where, store=store, auto_compact=False, **settings)


def fill(session, count):
    """Messages of 40 words. Each names a workload, since a summary request may hold any few."""
    session.extend(
        {"role": ("user", "assistant")[n % 2], "content": f"{prompt('short')} {n}" + " word" * 38}
        for n in range(count)
    )


def turn(session):
    if session.send(prompt("short")).text != WORKLOADS["short"].answer:
        sys.exit("The answer is wrong.")


def reopened(url, store):
    with agent_on(url, store) as agent:
        for name in ("opened", "kept"):
            fill(agent.session(name), 2000)
        kept = agent.session("kept")
        ways = [lambda: turn(agent.session("opened")), lambda: turn(kept)]
        runs = [[cpu_of(way, TURNS) for way in ways] for _ in range(REPEATS)]
    return "A turn on 2,000 messages: opened for each request ÷ kept open", runs


def compacted(url, store):
    """The window is small, so that both sessions keep as many messages word for word."""
    sizes = 20_000, 2000
    with agent_on(url, store, context_window=100_000) as agent:
        for size in sizes:
            fill(session := agent.session(str(size)), size)
            if not session.compact():
                sys.exit("Nothing was compacted.")
    program = [sys.executable, "-c", "import sessions; sessions.first_turn()", url, store]
    runs = [
        [float(subprocess.check_output([*program, str(size)], cwd=sys.path[0])) for size in sizes]
        for _ in range(NEW_PROCESSES)
    ]
    return "First turn in a new process, compacted: 20,000 messages ÷ 2,000", runs


def first_turn():
    """A turn in another session comes first, or imports would hide the difference."""
    url, store, name = sys.argv[1:]
    with agent_on(url, store) as agent:
        turn(agent.session(f"warm-up-{time.time()}"))
        print(cpu_of(lambda: turn(agent.session(name))))


CASES = {"reopened": reopened, "compacted": compacted}


def measure(name, url, postgres):
    """The title, and the least seconds of each of its two sides."""
    with fresh_store(postgres) as (store, _):
        title, runs = CASES[name](url, store)
    return title, *map(min, zip(*runs, strict=True))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--postgres", metavar="URL")
    given = parser.parse_args()
    with scripted_server() as url:
        for name in given.cases:
            title, over, under = measure(name, url, given.postgres)
            print(f"{title}: {over * 1000:.1f} ÷ {under * 1000:.1f} ms = {over / under:.2f}x")
