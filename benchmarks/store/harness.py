"""What the store's benchmarks share: a fresh store, a model that calls tools, and victims."""

import os
import random
import signal
import subprocess
import time
import traceback
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from turnkeep.store.store import Store
from turnkeep.testing import Script, ScriptedEndpoint, tool_use

_POSTGRES_SCRIPT = Path(__file__).parents[2] / ".ci" / "servers" / "postgres.sh"

postgres_option = click.option(
    "--postgres", metavar="URL", help="Use a schema of its own on this server, and not SQLite."
)


@contextmanager
def throwaway_postgres():
    """Its URL, and a function that kills it and starts it again."""
    # Under root, the server runs as another user, who must be able to reach its folder.
    with TemporaryDirectory(dir="/tmp") as folder:
        Path(folder).chmod(0o755)

        def server(action):
            env = os.environ | {"POSTGRES_FOLDER": folder}
            return subprocess.check_output([_POSTGRES_SCRIPT, action], env=env, text=True).strip()

        try:
            yield server("up"), lambda: server("restart")
        finally:
            server("down")


@contextmanager
def fresh_store(postgres):
    """A store's location, and a folder for other files."""
    with TemporaryDirectory() as folder:
        if not postgres:
            yield f"{folder}/sessions.db", Path(folder)
            return
        import psycopg

        schema = f"benchmark_{os.urandom(4).hex()}"
        with psycopg.connect(postgres, autocommit=True) as connection:
            connection.execute(f"CREATE SCHEMA {schema}")
        try:
            joint = "&" if "?" in postgres else "?"
            yield f"{postgres}{joint}options=-csearch_path%3D{schema}", Path(folder)
        finally:
            with psycopg.connect(postgres, autocommit=True) as connection:
                connection.execute(f"DROP SCHEMA {schema} CASCADE")


def place_in_turn(request):
    """The latest prompt, and how many replies it has had."""
    done = 0
    for message in reversed(request.body["messages"]):
        if message["role"] == "user" and message["content"][-1]["type"] == "text":
            return message["content"][-1]["text"], done
        done += message["role"] == "assistant"
    raise ValueError("The request has no prompt.")


@contextmanager
def tool_using_model(rounds, calls):
    """It refuses what the API would. Each call's `job` names its prompt, round and place."""

    def respond(request):
        prompt, done = place_in_turn(request)
        if done >= rounds or prompt.startswith("plain"):
            return Script([f"Answer to {prompt}"], delta_size=64)
        jobs = (f"{prompt}/{done}/{place}" for place in range(calls))
        return Script([tool_use("work", {"job": job}) for job in jobs], delta_size=64)

    with ScriptedEndpoint() as endpoint:
        endpoint.cautious, endpoint.responder = True, respond
        yield endpoint


class Ledger:
    """Lines that any process appends, and that outlive it."""

    def __init__(self, path):
        self._path = path
        self._descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def add(self, line):
        os.write(self._descriptor, f"{line}\n".encode())

    def lines(self):
        return self._path.read_text().splitlines()


def work_tool(ledger):
    def work(job: str) -> str:
        """Do a job that must not be done twice."""
        ledger.add(job)
        return f"Did {job}"

    return work


def forked(function):
    """A child has the SDK loaded already, and so starts in milliseconds."""
    if pid := os.fork():
        return pid
    try:
        function()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def kill(pid):
    """Whether the signal is what ended it."""
    os.kill(pid, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if status > 0:
        raise click.ClickException("A child failed by itself.")
    return status < 0


def kill_within(turn, commits, chance):
    """Run it in a child, and kill that. Whether it was hit, and the entries it had committed."""
    reading, writing = os.pipe()
    pid = forked(partial(_reporting, turn, writing))
    os.close(writing)
    with os.fdopen(reading) as reports:
        # Counted in commits, so that the kills cover the whole turn on a machine of any speed.
        lines = [reports.readline() for _ in range(chance.randint(1, commits))]
        time.sleep(chance.choice((0.001, 0.005)) * chance.random())
        return kill(pid), " ".join([*lines, reports.read()]).split()


def _reporting(turn, pipe):
    """Reports that it is about to write, then the ids of each commit as soon as it is made."""
    write, claim = Store.write_steps, Store.claim_steps

    def reporting_claim(*arguments, **options):
        os.write(pipe, b"\n")
        return claim(*arguments, **options)

    def reporting_write(store, claim, row, change, **options):
        outcome = yield from write(store, claim, row, change, **options)
        os.write(pipe, f"{' '.join(entry.id for entry in change.entries)}\n".encode())
        return outcome

    Store.write_steps, Store.claim_steps = reporting_write, reporting_claim
    turn()


def is_allowed(job):
    """What the person who approves calls says to this one."""
    return random.Random(job).random() < 0.8
