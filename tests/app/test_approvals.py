"""Nothing is changed or run until the user says so."""

import json
import sys

import pytest
from support import ROOT, results_in

from turnkeep import Tool
from turnkeep.app import approvals, chat
from turnkeep.testing import tool_use
from turnkeep.toolsets import McpTools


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
        await user.sees("Edit a.txt?", "1 - red", "1 + green")
        assert path.read_text() == "red\n"
        await user.press("enter")
        await user.sees("1 - green", "1 + blue")
        await user.press("1")
        await user.sees("Painted")

    assert path.read_text() == "blue\n"


async def test_allowance_holds_for_one_rule_and_one_session(work, endpoint, folder):
    endpoint.reply(touch("a")).reply(touch("b"))
    endpoint.reply(tool_use("write", {"path": "c", "content": "c"})).reply(touch("d"))
    async with work() as user:
        await user.send("Go")
        await user.sees("Run a command?", "touch a")
        await user.press("2")
        await user.sees("Allow edits")
        await user.press("escape")
        await user.sees("Stopped.")
        await user.send("/new")
        await user.no_longer_sees("Stopped.")
        await user.send("Go")
        await user.sees("Run a command?", "touch d")

    assert sorted(path.name for path in folder.iterdir()) == ["a", "b"]


async def test_denial_gives_the_model_the_reason(work, endpoint, folder):
    endpoint.reply(touch("a")).reply("Understood")
    async with work() as user:
        await user.send("Go")
        await user.sees("Run a command?")
        await user.press("3")
        await user.sees("Deny shell")
        await user.press("escape")
        await user.sees("Run a command?")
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
        await user.sees("Run a command?")
    async with work(allow=["shell"]) as user:
        await user.sees("? shell  touch a → waits for approval", "/retry asks")
        assert not (folder / "a").exists()
        await user.ask("/retry", "Done")
        assert user.screen.count("touch a") == 1

    assert (folder / "a").exists()


async def test_read_only_mode_refuses_without_asking(work, endpoint, folder):
    ran = []
    deploy = Tool(lambda: ran.append(True), name="deploy", approval=True)
    endpoint.reply(touch("a"), tool_use("deploy")).reply("I could not")
    async with work([deploy], allow=["*"]) as user:
        await user.send("/readonly")
        await user.sees("read-only mode")
        await user.ask("Go", "I could not")
        assert "read-only" in user.screen.split("\n")[-1]

    assert [result["is_error"] for result in results_in(endpoint.bodies[1])] == [True, True]
    assert (ran, list(folder.iterdir())) == ([], [])


async def test_a_secret_file_is_asked_about_in_read_only_mode(work, endpoint, folder):
    (folder / ".env").write_text("PASSWORD=hunter2")
    endpoint.reply(tool_use("read", {"path": ".env"})).reply("Done")
    async with work(mode="read-only") as user:
        await user.send("Go")
        await user.sees("Read .env?", "may hold secrets")
        await user.press("1")
        await user.sees("Done")

    assert "hunter2" in results_in(endpoint.bodies[1])[0]["content"]


async def test_mcp_tool_that_only_reads_is_still_asked_about_in_read_only_mode(work, endpoint):
    listed = [{"name": "look", "annotations": {"readOnlyHint": True}}, {"name": "drop"}]
    program = ROOT / "tests" / "toolsets" / "plain_server.py"
    server = {
        "command": sys.executable,
        "args": [str(program)],
        "env": {"TOOLS": json.dumps(listed)},
    }
    endpoint.reply(tool_use("mcp__db__drop"), tool_use("mcp__db__look", {"row": 7})).reply("Done")
    async with McpTools({"db": server}) as mcp, work(mcp.tools, mcp=mcp) as user:
        await user.send("/readonly")
        await user.sees("read-only mode")
        await user.send("Go")
        await user.sees("Use mcp__db__look?", '"row": 7')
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
        await user.sees("Run a command?")
        await user.press("1", "2", "enter", "escape")
        await user.sees("Stopped.")

    assert not (folder / "a").exists()


async def test_end_of_a_long_command_is_never_hidden_in_silence(work, endpoint):
    endpoint.reply(tool_use("shell", {"command": "echo hi" + "\n" * 30 + "echo the end"}))
    async with work() as user:
        await user.send("Go")
        await user.sees("Run a command?", "more below", "3  Deny")
        await user.press(*["pagedown"] * 6)
        await user.sees("│ echo the end")


async def test_always_allow_outlasts_the_app_and_covers_only_its_rule(work, endpoint, folder):
    endpoint.reply(touch("a")).reply("One").reply(touch("b"))
    endpoint.reply(tool_use("shell", {"command": "touch c; rm a"}))
    async with work() as user:
        await user.send("Go")
        await user.sees("4  Always allow `touch *` in this project")
        await user.press("4")
        await user.sees("One")
    async with work() as user:
        await user.send("Go on")
        await user.sees("Run a command?", "touch c; rm a")

    assert sorted(path.name for path in folder.iterdir()) == ["a", "b"]


@pytest.mark.parametrize(("mode", "questions"), [("ask", 1), ("auto", 0)])
async def test_rename_in_four_files_takes_one_approval_or_none(
    work, endpoint, folder, mode, questions
):
    for name in "abcd":
        (folder / name).write_text("old\n")
    endpoint.reply(*(tool_use("read", {"path": name}) for name in "abcd"))
    change = {"old_text": "old", "new_text": "new"}
    endpoint.reply(*(tool_use("edit", {"path": name, **change}) for name in "abcd")).reply("Done")
    async with work(mode=mode) as user:
        await user.send("Rename")
        for _ in range(questions):
            await user.sees("2  Allow edits")
            await user.press("2")
        await user.sees("Done")

    assert [path.read_text() for path in folder.iterdir()] == ["new\n"] * 4


async def test_question_leaves_the_reason_in_view_on_a_small_screen(work, endpoint):
    writes = (tool_use("write", {"path": f"f{n}", "content": "x\n" * 99}) for n in range(12))
    endpoint.reply("Long ago.\n\n" * 30 + "This is why.", *writes)
    async with work() as user:
        await user.send("Go")
        await user.sees("This is why.", "? write  f0", "1 + x", "4  Always", "ask mode")

        assert user.screen.index("This is why.") < user.screen.index("Allow once")
        assert user.app.title.startswith("Needs you")


async def test_auto_settles_the_question_but_not_on_the_way_to_read_only(
    work, endpoint, folder, monkeypatch
):
    endpoint.reply(tool_use("write", {"path": "a", "content": "a"})).reply("Done")
    async with work() as user:
        await user.send("Go")
        await user.sees("Allow once")
        monkeypatch.setattr(chat, "SETTLE_SECONDS", 3600)
        for mode in ("auto", "read-only", "ask"):
            await user.press("shift+tab")
            await user.sees(f"{mode} mode")
        assert not (folder / "a").exists()

        monkeypatch.setattr(chat, "SETTLE_SECONDS", 0)
        await user.press("shift+tab")
        await user.sees("Done", "Ask anything")

    assert (folder / "a").exists()


async def test_words_sent_just_before_a_question_take_its_place(
    work, endpoint, folder, monkeypatch
):
    monkeypatch.setattr(approvals, "PAUSE_SECONDS", 3600)
    endpoint.reply(touch("a")).reply("As you wish")
    async with work() as user:
        await user.send("Go")
        await user.sees("Waiting for you")
        await user.send("No, leave it")
        await user.sees("Steering: No, leave it")
        monkeypatch.setattr(approvals, "PAUSE_SECONDS", 0)
        await user.sees("> No, leave it", "As you wish")

    assert not (folder / "a").exists()


async def test_nobody_is_asked_about_an_edit_that_cannot_succeed(work, endpoint, folder):
    (folder / "a").write_text("red\n")
    edits = [
        tool_use("edit", {"path": "a", "old_text": old, "new_text": new})
        for old, new in (("pink", "grey"), ("red", "green"), ("red", "blue"))
    ]
    endpoint.reply(tool_use("read", {"path": "a"})).reply(*edits).reply("Done")
    async with work() as user:
        await user.send("Go")
        await user.sees("1 + green")
        await user.press("1")
        await user.sees("Done")

    assert [bool(r.get("is_error")) for r in results_in(endpoint.bodies[2])][-3:] == [1, 0, 1]


async def test_sub_agent_asks_through_the_same_question(work, endpoint, folder):
    (folder / ".env").write_text("PASSWORD=hunter2")
    endpoint.reply(tool_use("task", {"task": "Look"})).reply(tool_use("read", {"path": ".env"}))
    endpoint.reply("Refused").reply("Done")
    async with work() as user:
        await user.send("Go")
        await user.sees("? task  Look → waits for approval", "Read .env?")
        await user.press("2")
        await user.sees("Deny read")
        await user.ask("No", "Done")
        await user.sees("✓ task  Look → 1 call")
        await user.press("ctrl+o")
        await user.sees("- read  .env", "Refused")

    assert "hunter2" not in str(endpoint.bodies)


async def test_answers_stay_in_view_when_the_terminal_shrinks(work, endpoint):
    endpoint.reply("Why.", tool_use("write", {"path": "a", "content": "x\n" * 99}))
    async with work(size=(80, 50)) as user:
        await user.send("Go")
        await user.sees("25 + x")
        await user.pilot.resize_terminal(80, 20)
        await user.sees("Why.", "4  Always", "ask mode")
