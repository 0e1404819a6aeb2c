import json
import sys
import time
from pathlib import Path

import psutil
import pytest
from support import results_in

from turnkeep.testing import tool_use
from turnkeep.toolsets import Workspace


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "project").mkdir()
    return folder


@pytest.fixture
def workspace(folder):
    return Workspace(folder)


@pytest.fixture
def tools(workspace):
    return workspace.tools


@pytest.fixture
def caller(make_agent, endpoint):
    """The model makes one call, which is approved. Gives its result, with any error marked."""

    def for_tools(tools, **options):
        agent = make_agent(tools=tools, approve=lambda _: True, **options)

        def run(name, /, session="test", **arguments):
            endpoint.reply(tool_use(name, arguments)).reply("Done.")
            agent.session(session).send("Go.")
            result = results_in(endpoint.bodies[-1])[-1]
            return f"error: {result['content']}" if result.get("is_error") else result["content"]

        return run

    return for_tools


@pytest.fixture
def call(caller, tools):
    return caller(tools)


@pytest.fixture
def eventually():
    def wait(condition):
        deadline = time.monotonic() + 60
        while not (value := condition()):
            assert time.monotonic() < deadline
            time.sleep(0.01)
        return value

    return wait


@pytest.fixture
def assert_ended(eventually):
    def has_ended(pid):
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return lambda *pids: eventually(lambda: all(has_ended(int(pid)) for pid in pids))


@pytest.fixture
def plain(folder):
    """An entry for a server that starts fast, and notes its id in the folder."""

    def entry(*arguments, tools=({"name": "echo"},)):
        program = str(Path(__file__).with_name("plain_server.py"))
        how = {"args": [program, *arguments], "env": {"TOOLS": json.dumps(tools)}}
        return {"command": sys.executable, "cwd": str(folder), **how}

    return entry
