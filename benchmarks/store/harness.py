"""What the store's benchmarks share: a fresh store, a model that calls tools, and victims."""

import os
import signal
import subprocess
import traceback
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import click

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


@contextmanager
def tool_using_model(rounds, calls):
    """It refuses what the API would. Each call's `job` names its prompt, round and place."""

    def respond(request):
        done = 0
        for message in reversed(request.body["messages"]):
            if message["role"] == "user" and message["content"][-1]["type"] == "text":
                prompt = message["content"][-1]["text"]
                break
            done += message["role"] == "assistant"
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
