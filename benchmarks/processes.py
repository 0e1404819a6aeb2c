"""The server and the clients, each in a process of its own, and how the clients take turns."""

import json
import signal
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from typing import NamedTuple

from environments import python, variables
from roster import CLIENTS, PARENTS
from store.harness import fresh_store
from workloads import WORKLOADS

HERE = Path(__file__).parent
_PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
_OUR_TABLES = """
    SELECT coalesce(sum(pg_total_relation_size(oid)), 0) FROM pg_class
    WHERE relkind = 'r' AND relnamespace = current_schema()::regnamespace
"""


class Figure(NamedTuple):
    cpu: float
    peak: int | None = None
    """None if the run was stopped, and `cpu` is the limit."""
    disk: int = 0
    remark: str = ""


@contextmanager
def scripted_server():
    with subprocess.Popen([sys.executable, HERE / "server.py"], **_PIPES) as server:
        yield server.stdout.readline().strip()


class Contender:
    """A client on a store of its own. Its process starts with its first run."""

    def __init__(self, key, url, postgres=None, interpreter=None):
        self.key, self.url, self.postgres = key, url, postgres
        self.interpreter = interpreter or python(CLIENTS[key].environment)
        self.process, self._stack = None, ExitStack()

    def run(self, name, limit):
        if not self.process:
            self._start()
        before = self._disk()
        figure = self._ask(name, limit)
        if not figure.peak:
            self.close()
            return figure
        return figure._replace(disk=self._disk() - before, remark=self._remark(name))

    def close(self):
        self.process = None
        self._stack.close()

    def _start(self):
        self.store, folder = self._stack.enter_context(fresh_store(self.postgres))
        self._errors = self._stack.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        program = [self.interpreter, HERE / "measure.py", self.key, self.url, self.store]
        place = {"env": variables(self.url, folder), "cwd": folder, "stderr": self._errors}
        self.process = self._stack.enter_context(subprocess.Popen(program, **place, **_PIPES))
        self._ask("children" if self.key in PARENTS else "warm-up")

    def _ask(self, name, limit=60):
        print(name, limit, file=self.process.stdin, flush=True)
        for line in self.process.stdout:
            if line.startswith('{"cpu"'):
                return Figure(**json.loads(line))
        if self.process.wait() != -signal.SIGPROF:
            self._errors.seek(0)
            sys.exit(f"{self.key} failed:\n{self._errors.read()[-3000:]}")
        return Figure(limit)

    def _disk(self):
        """The bytes of the tables and their indexes, without any log."""
        if self.postgres:
            import psycopg

            with psycopg.connect(self.store) as connection:
                return int(connection.execute(_OUR_TABLES).fetchone()[0])
        if not Path(self.store).exists():
            return 0
        with closing(sqlite3.connect(self.store)) as connection:
            size = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
            return connection.execute(size).fetchone()[0]

    def _remark(self, name):
        if (crowd := WORKLOADS[name].conversations) == 1:
            return ""
        with closing(HTTPConnection(self.url.removeprefix("http://"))) as server:
            server.request("GET", "/most-at-once")
            most = int(server.getresponse().read())
        return f"({most} at once)" if most < crowd else ""


def take_turns(contenders, name, repeats, limit=10, far=1.7):
    """The runs of each contender.

    They take turns, so that a slow minute of the machine does not fall on one alone. A peer that
    takes `far` times the CPU of the best peer runs once. `limit` seconds of CPU stop a run.
    """
    runs = {label: [] for label in contenders}
    for _ in range(repeats):
        peers = [label for label, each in contenders.items() if CLIENTS[each.key].role == "peer"]
        best = min((run.cpu for label in peers for run in runs[label]), default=limit)
        for label, contender in contenders.items():
            if any(not r.peak or (label in peers and r.cpu > far * best) for r in runs[label][:1]):
                continue
            # A second crowd would find the first one's connections open, with some clients.
            is_crowd = WORKLOADS[name].conversations > 1
            if is_crowd:
                contender.close()
            runs[label].append(contender.run(name, limit))
            if is_crowd:
                contender.close()
    return runs


def least(runs):
    """Noise only adds CPU. Memory and disk are the first run's, since later ones build on it."""
    return runs[0]._replace(cpu=min(run.cpu for run in runs))
