"""Short runs of the commands in benchmarks/store."""

import json
import subprocess
import sys

import pytest
from support import ROOT

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the victims are forked")


def run(script, *arguments):
    command = [sys.executable, "-m", f"benchmarks.store.{script}", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout)


def test_kill_at_any_moment_loses_nothing_and_runs_no_tool_again(store):
    found = run("kills", "--kills", "20", *(["--postgres", store] if "://" in store else []))

    assert (found["kills"], found["stuck"], found["lost"], found["run_again"]) == (20, 0, 0, 0)
    assert found["committed"] and found["tool_runs"]


def test_kill_in_a_tree_of_sub_agents_repeats_no_tool_and_no_request():
    found = run("trees", "--kills", "8")

    assert (found["stuck"], found["lost"], found["run_again"], found["asked_again"]) == (0, 0, 0, 0)
    assert found["sub_agents"] and found["tool_runs"]


@pytest.mark.skipif(sys.platform != "linux", reason="it starts a server of its own")
def test_workers_and_server_are_killed_and_nothing_interleaves(postgres):
    found = run("rivals", "--sessions", "12", "--kills", "3")

    assert (found["turns"], found["lost"], found["interleaved"]) == (36, 0, 0)
