import json
import os
import subprocess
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


@pytest.fixture(autouse=True)
def user_home(tmp_path, monkeypatch):
    """No test sees the user's own instructions, skills or ignore rules."""
    (path := tmp_path / "user").mkdir()
    monkeypatch.setenv("HOME", str(path))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    return path


@pytest.fixture
def workspace(folder):
    return Workspace(folder)


@pytest.fixture
def put(folder):
    def put(files, where=folder):
        for name, text in files.items():
            (where / name).parent.mkdir(parents=True, exist_ok=True)
            (where / name).write_bytes(text if isinstance(text, bytes) else text.encode())

    return put


@pytest.fixture
def git(folder):
    def git(*words, where=folder):
        author = "-c", "user.name=Test", "-c", "user.email=test@example.com"
        return subprocess.check_output(["git", *author, *words], cwd=where, text=True)

    return git


@pytest.fixture
def sandbox(workspace):
    if problem := workspace.sandbox_problem:
        (pytest.fail if os.environ.get("TURNKEEP_TEST_STRICT") else pytest.skip)(problem)


class Coder:
    """An equipped session, whose model makes the calls that it is given."""

    def __init__(self, workspace, agent, endpoint, session_id):
        self.workspace, self.endpoint = workspace, endpoint
        self.asked, self.answer = [], False
        self.agent = workspace.equip(agent.derive(approve=self.approve))
        self.session = self.agent.session(session_id)

    def approve(self, call):
        self.asked.append(self.workspace.review(call))
        return self.answer(call) if callable(self.answer) else self.answer

    def turn(self, *calls):
        self.endpoint.reply(*calls).reply("Done.")
        with self.session.stream("Go.") as stream:
            self.events = list(stream)
        results = [event for event in self.events if event.type == "tool_result"]
        return [f"error: {each.content}" if each.is_error else each.content for each in results]

    def call(self, name, /, **arguments):
        return self.turn(tool_use(name, arguments))[0]

    def sh(self, command, **arguments):
        return self.call("shell", command=command, **arguments)


@pytest.fixture
def coder(make_agent, endpoint, folder):
    made = []

    def make(where=folder, *, tools=(), session="test", **options):
        made.append(Workspace(where, **options))
        return Coder(made[-1], make_agent(tools=tools), endpoint, session)

    yield make
    for workspace in made:
        workspace.close()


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
