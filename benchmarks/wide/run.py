"""turnkeep alone, at a usual size and at ten times that, through each interface and on each store.

A whole run rewrites the figures in benchmarks/results.md. A part of one only prints.
"""

import argparse
import gc
import sys
from contextlib import ExitStack, closing, nullcontext

import report
from store.harness import fresh_store, throwaway_postgres
from wide import tables
from wide.cases import CASES
from wide.interfaces import INTERFACES
from wide.meter import Cost
from wide.model import model
from wide.tables import STORES
from workloads import KEY

from turnkeep import Agent

SCALE = 10


class Bench:
    """A job with its store and its files. Interfaces share them, unless a run uses them up."""

    def __init__(self, job, model, postgres):
        self._job, self._model, self._postgres = job, model, postgres
        self._held = ExitStack()
        self._is_ready = False
        self.close = self._held.close

    def once(self, run, owner):
        self._model.job = self._job
        if not self._is_ready:
            self.close()
            store, folder = self._held.enter_context(fresh_store(self._postgres))
            agent = Agent(store=store, base_url=self._model.url, api_key=KEY)
            self._job.prepare(self._held.enter_context(agent), store, folder)
        shown, cost = run(order := self._job.order(owner))
        self._job.check(order, shown)
        self._is_ready = not self._job.uses_up_its_store
        return cost

    def least(self, run, owner, repeats):
        """Noise only adds time. Memory is the first run's, since a later one can reuse some."""
        costs = [self.once(run, owner) for _ in range(repeats)]
        return Cost(min(c.cpu for c in costs), min(c.elapsed for c in costs), costs[0].memory)


def measure(case, interfaces, postgres, repeats):
    """For each interface, its usual and its large Cost, or None if it does not reach the case."""
    sizes = case.usual // SCALE, case.usual, case.usual * SCALE
    jobs = list(map(case.job, sizes))
    with model() as scripted, ExitStack() as stack:
        warm_up, *benches = (
            stack.enter_context(closing(Bench(job, scripted, postgres))) for job in jobs
        )
        for name in interfaces:
            actions, started, owner = INTERFACES[name]
            if name in case.not_through or jobs[0].action not in actions:
                yield name, None
                continue
            with started(scripted.url) as run:
                warm_up.once(run, owner)
                yield name, [bench.least(run, owner, repeats) for bench in benches]


def main():
    parser = argparse.ArgumentParser(prog="benchmarks/wide", description=__doc__)
    choices = {"workloads": CASES, "interfaces": INTERFACES, "stores": STORES}
    for name, every in choices.items():
        parser.add_argument(f"-{name[0]}", f"--{name}", nargs="+", choices=every, default=[*every])
    parser.add_argument("--postgres", metavar="URL", help="a server, in place of a throwaway one")
    parser.add_argument("-r", "--repeats", type=int, default=1, help="take the least of this many")
    gc.set_threshold(100_000)  # This process is not measured, and holds every job's data.
    given, figures = parser.parse_args(), {}
    for store in given.stores:
        on_postgres = store == "postgres"
        # The gateway has no store, so once is enough.
        interfaces = [each for each in given.interfaces if not (on_postgres and each == "gateway")]
        needs_server = on_postgres and not given.postgres
        server = throwaway_postgres() if needs_server else nullcontext((given.postgres, None))
        with server as (url, _):
            for name in given.workloads:
                found = measure(CASES[name], interfaces, on_postgres and url, given.repeats)
                for interface, costs in found:
                    figures[name, store, interface] = costs
                    if costs:
                        print(name, store, interface, tables.growth(costs), file=sys.stderr)
    print(text := tables.page(figures))
    if all(getattr(given, name) == [*every] for name, every in choices.items()):
        report.rewrite(report.RESULTS, "wide", text)
