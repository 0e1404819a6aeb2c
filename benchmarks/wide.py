"""turnkeep alone, at a usual size and at ten times that, through each interface.

A whole run rewrites the figures in docs/performance.md.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import report
from environments import variables
from wide_cases import CASES
from wide_client import STORE, WAYS
from workloads import MODEL

from turnkeep import Agent
from turnkeep.testing import Script, ScriptedEndpoint

CLIENT = Path(__file__).with_name("wide_client.py")
REPEATS = 3
SCALE = 10


class Model:
    """Plays a job, and notes what each turn's last request held."""

    def __init__(self, job, endpoint):
        self.job, self.endpoint = job, endpoint
        self.turns, self.summaries = [], 0

    def __call__(self, request):
        self.endpoint.requests.clear()
        blocks = [block for message in request.body["messages"] for block in message["content"]]
        if not request.body.get("tools"):
            self.summaries += 1
            return Script(["A summary."])
        if not (results := [block for block in blocks if block["type"] == "tool_result"]):
            return Script(self.job.first_reply(), delta_size=6)
        ran = sum("ran" in str(each["content"]) and not each.get("is_error") for each in results)
        images = sum(block["type"] == "image" for block in blocks)
        self.turns.append((ran, images, self.summaries > 0))
        self.summaries = 0
        return Script([self.job.answer], delta_size=6)

    def check(self):
        expected = len(self.job.calls), self.job.images, bool(self.job.history)
        if self.turns != [expected] * REPEATS:
            sys.exit(f"Tool runs, images and compaction were {self.turns}, not {expected}.")
        self.turns.clear()


def measure(job, ways):
    """CPU seconds and peak bytes, by way."""
    figures = {}
    with (
        ScriptedEndpoint(model=MODEL, checks=False) as endpoint,
        tempfile.TemporaryDirectory() as folder,
        Agent(store=Path(folder, STORE), **endpoint.config) as agent,
    ):
        job.write(Path(folder))
        endpoint.responder = model = Model(job, endpoint)
        (start := agent.session("start")).extend(job.history)
        settings = json.dumps({"model": MODEL, "profile": "anthropic", **job.settings})
        for way in ways:
            sessions = [start.fork().id for _ in range(REPEATS)]
            # Through a shell, since Linux counts a parent's memory in its direct child's peak.
            command = ["sh", "-c", '"$@"; exit $?', "sh", sys.executable, CLIENT, way, folder]
            env = variables(endpoint.url, folder)
            output = subprocess.check_output([*command, settings, *sessions], env=env, timeout=600)
            figures[way] = json.loads(output)
            model.check()
    return figures


def main(names, ways):
    rows = []
    for name in names:
        counted, usual, make = CASES[name]
        small, large = measure(make(usual), ways), measure(make(usual * SCALE), ways)
        cells = [
            f"{small[way][0] * 1000:,.0f} → {large[way][0] * 1000:,.0f} "
            f"({large[way][0] / small[way][0]:.1f}x)"
            for way in ways
        ]
        peaks = [max(peak for _, peak in each.values()) / 2**20 for each in (small, large)]
        rows.append([f"{usual:,} {counted}", *cells, "{:,.0f} → {:,.0f}".format(*peaks)])
        print(*rows[-1], sep="  ", file=sys.stderr)
    heading = ["CPU, ms: usual → ten times", *ways, "Peak memory, MiB"]
    print(text := f"{report.table(heading, rows)}\n\n{report.machine()}")
    if (names, ways) == (list(CASES), list(WAYS)):
        report.rewrite("wide", text)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-w", "--workloads", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("-i", "--interfaces", nargs="+", choices=WAYS, default=list(WAYS))
    given = parser.parse_args()
    main(given.workloads, given.interfaces)
