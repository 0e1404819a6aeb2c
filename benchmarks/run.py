"""turnkeep beside its peers. A whole run rewrites the figures in docs/performance.md."""

import argparse
import json
import signal
import subprocess
import sys
import tempfile
import time
from http.client import HTTPConnection
from pathlib import Path

import chart
import report
import startup
from environments import python, variables
from report import Figure
from roster import CLIENTS
from workloads import MEASURED, WORKLOADS

HERE = Path(__file__).parent
NAMES = [*MEASURED, *startup.COMMANDS]
CROWDS = 3
PROFILED = ("rounds", "crowd")


def arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-w", "--workloads", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument(
        "-c",
        "--clients",
        nargs="+",
        default=list(CLIENTS),
        metavar="NAME",
        help=f"of {', '.join(CLIENTS)}; a name without its ending stands for each",
    )
    parser.add_argument("--limit", type=float, default=10, help="seconds of CPU that stop a run")
    given = parser.parse_args()
    matches = [[k for k in CLIENTS if name in (k, k.rpartition("-")[0])] for name in given.clients]
    if not all(matches):
        parser.error(f"there is no client {given.clients[matches.index([])]!r}")
    keys = [key for key in CLIENTS if any(key in each for each in matches)]
    return keys, [name for name in NAMES if name in given.workloads], given.limit


def measure(key, names, limit, url, env):
    """After a run that was stopped, a new process takes the workloads that are left."""
    figures = {}
    while left := [name for name in names if name not in figures]:
        program = [python(CLIENTS[key].environment), HERE / "measure.py", key, url, str(limit)]
        done = subprocess.run([*program, *left], env=env, capture_output=True, timeout=600)
        for line in done.stdout.splitlines():
            if line.startswith(b'{"workload"'):
                measured = json.loads(line)
                figures[measured["workload"]] = Figure(measured["cpu"], measured["peak"])
        if done.returncode == -signal.SIGPROF:
            figures[next(name for name in left if name not in figures)] = Figure(limit)
        elif done.returncode:
            sys.exit(f"{key} failed:\n{done.stderr.decode()[-3000:]}")
    return figures


def measure_crowd(key, limit, url, env):
    """In a process of its own, so that the peak of memory is the crowd's."""
    figure = measure(key, ["crowd"], limit, url, env)["crowd"]
    (server := HTTPConnection(url.removeprefix("http://"))).request("GET", "/most-at-once")
    most = int(server.getresponse().read())
    server.close()
    is_short = figure.peak and most < WORKLOADS["crowd"].conversations
    return figure._replace(remark=f"({most} at once)" if is_short else "")


def measure_crowds(keys, limit, url, env):
    """The clients take turns, so that a slow minute of the machine does not fall on one alone."""
    runs = {key: [] for key in keys}
    for _ in range(CROWDS):
        for key, earlier in runs.items():
            if all(each.peak for each in earlier):
                earlier.append(measure_crowd(key, limit, url, env))
    return {key: min(own, key=lambda each: each.cpu) for key, own in runs.items()}


def profile(name, url, env):
    program = [sys.executable, HERE / "shares.py", url, name]
    return json.loads(subprocess.run(program, env=env, capture_output=True, check=True).stdout)


def main(keys, names, limit):
    environments = {CLIENTS[key].environment for key in keys}
    for environment in environments:
        python(environment)
    by_cpu = [name for name in names if name in MEASURED]
    by_clock = [name for name in names if name in startup.COMMANDS]
    figures, began = {}, time.monotonic()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        subprocess.Popen([sys.executable, HERE / "server.py"], **pipes) as server,
        tempfile.TemporaryDirectory() as home,
    ):
        url = server.stdout.readline().strip()
        env = variables(url, home)
        starts = startup.measure(by_clock, environments, env) if by_clock else {}
        for key in keys if by_cpu else ():
            figures[key] = measure(
                key, [name for name in by_cpu if name != "crowd"], limit, url, env
            )
            cells = ", ".join(
                f"{name} {each.cpu * 1000:.0f}" for name, each in figures[key].items()
            )
            print(f"{time.monotonic() - began:4.0f} s  {key}: {cells}", file=sys.stderr)
        if "crowd" in by_cpu:
            for key, crowd in measure_crowds(keys, limit, url, env).items():
                figures[key]["crowd"] = crowd
        profiled = [name for name in by_cpu if name in PROFILED and "turnkeep-async" in keys]
        shares = {name: profile(name, url, env) for name in profiled}
    parts = [report.comparison(figures, by_cpu)] if by_cpu else []
    parts += [report.start_times(starts, startup.IMPORT)] if by_clock else []
    print(text := "\n\n".join([*parts, report.machine()]))
    if shares:
        print(f"\n{report.profile(shares)}")
    if (keys, names) == (list(CLIENTS), NAMES):
        report.rewrite("comparison", text)
        report.rewrite("profile", report.profile(shares))
        (images := report.PAGE.parent / "images").mkdir(exist_ok=True)
        (images / "performance.svg").write_text(chart.svg(figures, by_cpu, starts), "utf-8")


if __name__ == "__main__":
    main(*arguments())
