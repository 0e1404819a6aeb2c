"""Nothing is changed or run until the user says so."""

import json
import sys

import pytest
from support import ROOT, results_in

from turnkeep import Tool
from turnkeep.app import approvals
from turnkeep.testing import tool_use
from turnkeep.toolsets import McpTools, Workspace


@pytest.fixture
def work(chat, make_agent, folder):
    def start(**options):
        workspace = Workspace(folder)
        return chat(make_agent(tools=workspace.tools), workspace=workspace, **options)

    return start


def touch(name):
    return tool_use("shell", {"command": f"touch {name}"})


async def test_each_edit_shows_its_diff_and_is_allowed_once(work, endpoint, folder):
    (path := folder / "a.txt").write_text("red\n")
    edits = [
        tool_use("edit", {"path": "a.txt", "old_text": old, "new_text": new})
        for old, new in (("red", "green"), ("green", "blue"))
    ]
    endpoint.reply(tool_use("read", {"path": "a.txt"})).reply(*edits).reply("Painted")
    async with work() as user:
        await user.send("Paint it")
        await user.sees("Allow edit?", "-red", "+green")
        assert path.read_text() == "red\n"
        await user.press("enter")
        await user.sees("-green", "+blue")
        await user.press("1")
        await user.sees("Painted")

    assert path.read_text() == "blue\n"


async def test_allowance_holds_for_one_tool_and_one_session(work, endpoint, folder):
    endpoint.reply(touch("a")).reply(touch("b"))
    endpoint.reply(tool_use("write", {"path": "c", "content": "c"})).reply(touch("d"))
    async with work() as user:
        await user.send("Go")
        await user.sees("Allow shell?", "touch a")
        await user.press("2")
        await user.sees("Allow write?")
        await user.press("escape")
        await user.sees("Stopped.")
        await user.send("/new")
        await user.no_longer_sees("Stopped.")
        await user.send("Go")
        await user.sees("Allow shell?", "touch d")

    assert sorted(path.name for path in folder.iterdir()) == ["a", "b"]


async def test_denial_gives_the_model_the_reason(work, endpoint, folder):
    endpoint.reply(touch("a")).reply("Understood")
    async with work() as user:
        await user.send("Go")
        await user.sees("Allow shell?")
        await user.press("3")
        await user.sees("Deny shell")
        await user.press("escape")
        await user.sees("Allow shell?")
        await user.press("3")
        await user.sees("Deny shell")
        await user.send("Use make instead")
        await user.sees("Understood")

    assert "Use make instead" in str(results_in(endpoint.bodies[1]))
    assert not (folder / "a").exists()


async def test_call_left_waiting_does_not_run_when_the_app_opens_again(work, endpoint, folder):
    endpoint.reply(touch("a")).reply("Done")
    async with work() as user:
        await user.send("Go")
        await user.sees("Allow shell?")
    async with work(allows=lambda name: name == "shell") as user:
        await user.sees("shell waits for approval")
        assert not (folder / "a").exists()
        await user.ask("/retry", "Done")

    assert (folder / "a").exists()


async def test_read_only_mode_refuses_without_asking(chat, make_agent, endpoint, folder):
    ran, workspace = [], Workspace(folder)
    deploy = Tool(lambda: ran.append(True), name="deploy", approval=True)
    endpoint.reply(touch("a"), tool_use("deploy")).reply("I could not")
    agent = make_agent(tools=[*workspace.tools, deploy])
    async with chat(agent, workspace=workspace, allows=lambda _: True) as user:
        await user.send("/readonly")
        await user.sees("Read-only")
        await user.ask("Go", "I could not")
        assert "read-only" in user.screen.split("\n")[-1]

    assert [result["is_error"] for result in results_in(endpoint.bodies[1])] == [True, True]
    assert (ran, list(folder.iterdir())) == ([], [])


async def test_a_secret_file_is_asked_about_in_read_only_mode(work, endpoint, folder):
    (folder / ".env").write_text("PASSWORD=hunter2")
    endpoint.reply(tool_use("read", {"path": ".env"})).reply("Done")
    async with work(read_only=True) as user:
        await user.send("Go")
        await user.sees("Allow read?", "may hold secrets")
        await user.press("1")
        await user.sees("Done")

    assert "hunter2" in results_in(endpoint.bodies[1])[0]["content"]


async def test_mcp_tool_that_only_reads_is_still_asked_about_in_read_only_mode(
    chat, make_agent, endpoint
):
    listed = [{"name": "look", "annotations": {"readOnlyHint": True}}, {"name": "drop"}]
    program = ROOT / "tests" / "toolsets" / "plain_server.py"
    server = {
        "command": sys.executable,
        "args": [str(program)],
        "env": {"TOOLS": json.dumps(listed)},
    }
    endpoint.reply(tool_use("mcp__db__drop"), tool_use("mcp__db__look", {"row": 7})).reply("Done")
    async with McpTools({"db": server}) as mcp, chat(make_agent(tools=mcp.tools), mcp=mcp) as user:
        await user.send("/readonly")
        await user.sees("Read-only")
        await user.send("Go")
        await user.sees("Allow mcp__db__look?", '"row": 7')
        await user.press("1")
        await user.sees("Done")

    assert [bool(each.get("is_error")) for each in results_in(endpoint.bodies[1])] == [True, False]


async def test_keys_meant_for_the_composer_never_approve(work, endpoint, folder, monkeypatch):
    monkeypatch.setattr(approvals, "PAUSE_SECONDS", 3600)
    monkeypatch.setattr(approvals, "DEAF_SECONDS", 3600)
    endpoint.reply(touch("a"))
    async with work() as user:
        await user.send("Go")
        await user.sees("Waiting for you")
        await user.type("12")
        await user.until(lambda: user.app.composer.text == "12")

        monkeypatch.setattr(approvals, "PAUSE_SECONDS", 0)
        await user.sees("Allow shell?")
        await user.press("1", "2", "enter", "escape")
        await user.sees("Stopped.")

    assert not (folder / "a").exists()


async def test_end_of_a_long_command_is_never_hidden_in_silence(work, endpoint):
    endpoint.reply(tool_use("shell", {"command": "echo hi" + "\n" * 30 + "echo the end"}))
    async with work() as user:
        await user.send("Go")
        await user.sees("Allow shell?", "more below", "3  Deny")
        await user.press("pagedown", "pagedown")
        await user.sees("  echo the end")
