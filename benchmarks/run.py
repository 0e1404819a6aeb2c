"""turnkeep beside its peers. It rewrites the chart, and the figures in the README and the docs.

Each part's last result is kept in your cache folder, so that parts can run apart.
"""

import argparse
import os
import pickle
import statistics
import subprocess
import tempfile
import time
from contextlib import ExitStack, closing, nullcontext

import chart
import kill
import pages
import report
import sessions
import startup
from environments import CACHE, variables
from processes import HERE, Contender, least, scripted_server, take_turns
from roster import DURABLE, PARENTS, STREAMING
from store.harness import throwaway_postgres

FAR_BEHIND = ("pydantic-ai", "llm", "litellm")


def compare(keys, url, postgres=None, **repeats):
    """Figures by workload, then by client."""
    with ExitStack() as stack:
        contenders = {k: stack.enter_context(closing(Contender(k, url, postgres))) for k in keys}
        return {
            name: {key: least(runs) for key, runs in take_turns(contenders, name, times).items()}
            for name, times in repeats.items()
        }


def streaming(url, _):
    return compare(STREAMING, url, **{"dripped": 3, "burst": 3, "tool-input": 3, "rounds": 4})


def crowd(url, _):
    return compare([key for key in STREAMING if key not in FAR_BEHIND], url, crowd=2)


def on_sqlite(url, _):
    return on_postgres(url, None)


def on_postgres(url, postgres):
    return compare(DURABLE, url, postgres, **{"one-round": 5, "rounds": 3})


def killed(url, _):
    # Sync and async go on in the same way.
    return {key: kill.effects(key, url, None) for key in DURABLE if not key.endswith("-async")}


def children(url, _):
    return compare(PARENTS, url, children=5)


def growth(url, postgres):
    rows = [
        (f"{title}, on {store}", over, under)
        for name in sessions.CASES
        for store, at in (("SQLite", None), ("PostgreSQL", postgres))
        for title, over, under in [sessions.measure(name, url, at)]
    ]
    contenders = {at: Contender("turnkeep-async", url, at) for at in (postgres, None)}
    [over], [under] = take_turns(contenders, "throng", 1, limit=60).values()
    return [*rows, ("2,000 conversations at once: PostgreSQL ÷ SQLite", over.cpu, under.cpu)]


def starts(url, _):
    with tempfile.TemporaryDirectory() as home:
        return startup.measure(variables(url, home))


PARTS = {
    f.__name__: f
    for f in (streaming, crowd, on_sqlite, on_postgres, killed, children, growth, starts)
}


def measure(name, url, postgres):
    commit = subprocess.check_output(["git", "rev-parse", "--short", "HEAD"], cwd=HERE, text=True)
    began, load = time.monotonic(), os.getloadavg()[0]
    figures = PARTS[name](url, postgres)
    load = statistics.mean([load, os.getloadavg()[0]])
    (CACHE / f"{name}.pickle").write_bytes(pickle.dumps((figures, load)))
    print(f"{name}: {time.monotonic() - began:.0f} s, load {load:.1f}, commit {commit}", end="")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-p", "--parts", nargs="*", choices=PARTS, default=list(PARTS))
    parser.add_argument("--postgres", metavar="URL", help="a server, in place of a throwaway one")
    given = parser.parse_args()
    CACHE.mkdir(parents=True, exist_ok=True)
    needs_server = {"on_postgres", "growth"} & {*given.parts} and not given.postgres
    server = throwaway_postgres() if needs_server else nullcontext((given.postgres, None))
    with server as (postgres, _), scripted_server() as url:
        for name in given.parts:
            measure(name, url, postgres)
    if missing := [name for name in PARTS if not (CACHE / f"{name}.pickle").exists()]:
        parser.exit(message=f"Nothing is rewritten until these have run: {' '.join(missing)}\n")
    kept = {name: pickle.loads((CACHE / f"{name}.pickle").read_bytes()) for name in PARTS}
    figures = {name: each for name, (each, _) in kept.items()}
    machine = report.machine([load for _, load in kept.values()])
    print(headline := pages.headline(figures))
    report.rewrite(report.ROOT / "README.md", "figures", headline)
    report.rewrite(report.ROOT / "docs/performance.md", "figures", f"{headline}\n\n{machine}")
    report.rewrite(report.RESULTS, "peers", f"{pages.results(figures)}\n\n{machine}")
    (report.ROOT / "docs/images/performance.svg").write_text(chart.svg(figures), "utf-8")


if __name__ == "__main__":
    main()
