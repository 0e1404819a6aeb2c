"""examples/temporal, against a real Temporal server and through that server's own command line."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, live_setting, playing, results_in, wait_until

from turnkeep.testing import tool_use

TURNS = ("killed", "paused", "running")
# The example's worker, with a refund that takes effect and then hangs.
WORKER = """
import asyncio, json, sys, worker
from turnkeep import Agent, Tool

async def refund(order: str) -> str:
    worker.refund(order)
    await asyncio.Event().wait()

agent = Agent(tools=[Tool(refund, approval=True)], **json.loads(sys.argv[1]))
asyncio.run(worker.serve(agent, sys.argv[2]))
"""


@pytest.fixture
def spawn(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "examples" / "temporal"), prepend=os.pathsep)
    started = []
    yield lambda *command: started.append(subprocess.Popen(command)) or started[-1]
    for process in started:
        process.kill()
        process.wait()


def test_worker_killed_in_a_tool_repeats_no_effect_and_a_cancel_stops_the_turn(
    endpoint, store, make_agent, spawn
):
    program = live_setting("TURNKEEP_TEST_TEMPORAL", "the path of Temporal's command line")
    agent = make_agent()
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{(port := free.getsockname()[1])}"
    spawn(program, "server", "start-dev", "--headless", "--ip", "127.0.0.1", "--port", str(port))

    def temporal(*words):
        command = [program, *words, "--address", address, "-o", "json"]
        done = subprocess.run(command, capture_output=True, text=True)
        return not done.returncode and (json.loads(done.stdout or "{}") or True)

    def start_worker():
        options = json.dumps({"store": store, **endpoint.config})
        return spawn(sys.executable, "-c", WORKER, options, address)

    def run_until_it_asks(name):
        turn = json.dumps({"session": name, "prompt": name})
        assert temporal("workflow", "start", "--type=Chat", "-t=turnkeep", "-w", name, "-i", turn)
        wait_until(lambda: agent.session(name).pending)
        wait_until(lambda: name in str(temporal("workflow", "query", "-w", name, "--name=pending")))

    def approve(name):
        decision = "--name=decide", "-i", f'"toolu_{name}"', "-i", "true"
        assert temporal("workflow", "signal", "-w", name, *decision)
        wait_until(lambda: name in refunds.read_text())

    calls = {name: tool_use("refund", {"order": name}, id=f"toolu_{name}") for name in TURNS}
    playing(endpoint, **{name: [call, "Please check."] for name, call in calls.items()})
    (refunds := Path("refunds.txt")).touch()
    wait_until(lambda: temporal("workflow", "list"))
    doomed = start_worker()
    run_until_it_asks("killed")
    assert refunds.read_text() == ""
    approve("killed")
    doomed.kill()
    start_worker()

    assert temporal("workflow", "result", "-w", "killed")["result"] == "Please check."
    assert "outcome is unknown" in str(results_in(endpoint.bodies[-1]))

    run_until_it_asks("paused")
    run_until_it_asks("running")
    approve("running")
    for name in ("paused", "running"):
        assert temporal("workflow", "cancel", "-w", name)
        wait_until(lambda name=name: agent.session(name).status == "stopped")

    assert refunds.read_text().split() == ["killed", "running"]
