"""Work on a project: its rows, undo, jobs, sub-agents, and what the project itself supplies."""

import json

from support import flat

from turnkeep.testing import Script, tool_use


def write(name, content):
    return tool_use("write", {"path": name, "content": content})


def shell(command, **more):
    return tool_use("shell", {"command": command, **more})


async def test_edit_is_a_numbered_diff_now_and_still_a_diff_in_the_next_run(work, endpoint, folder):
    lines = ["old" if number in (36, 1335) else f"line {number}" for number in range(1, 1400)]
    (folder / "a.txt").write_text("\n".join(lines) + "\n")
    change = {"path": "a.txt", "old_text": "old", "new_text": "new", "replace_all": True}
    endpoint.reply(tool_use("read", {"path": "a.txt"})).reply(tool_use("edit", change)).reply(
        "Done"
    )
    async with work(mode="auto") as user:
        await user.ask("Go", "Done")
        await user.sees("✓ edit  a.txt → +2 -2", "36 - old", "36 + new", "1335 - old", "1335 + new")
        rows = [user.app.transcript.render_line(y) for y in range(18)]
        changed = [row for row in rows if "36 " in row.text]
        assert len({list(row)[-1].style.bgcolor for row in [*changed, rows[0]]}) == 3

        await user.press("ctrl+o")
        await user.sees("1336   line 1336")
    async with work() as user:
        await user.sees("✓ edit  a.txt", "- old", "+ new")


async def test_slow_command_shows_its_output_and_keeps_it_when_stopped(work, endpoint):
    endpoint.reply(shell("seq 70 79; sleep 600"))
    async with work(allow=["shell"]) as user:
        await user.send("Go")
        await user.sees("│ 76", "│ 79", "Running")
        assert "│ 75" not in user.screen
        await user.press("escape")
        await user.sees("Stopped.", "│ 79")


async def test_command_shows_its_exit_status_and_last_lines(work, endpoint):
    endpoint.reply(shell("echo $((6 * 7))"), shell("seq 50; exit 3")).reply("Done")
    async with work(allow=["shell"]) as user:
        await user.ask("Go", "Done")
        await user.sees(
            "→ exit status 0", "│ 42", "✗ shell  seq 50; exit 3 → exit status 3", "│ 50"
        )


async def test_undo_brings_back_uncommitted_work_and_can_be_undone(work, endpoint, folder):
    (notes := folder / "notes.txt").write_text("mine\n")
    endpoint.reply(shell("echo theirs > notes.txt"), write("new.txt", "x\n")).reply("Done")
    async with work(allow=["shell", "write"]) as user:
        await user.ask("Go", "Done")
    async with work() as user:
        await user.send("/diff")
        await user.sees("2 files", "new.txt (new)", "1 - mine", "1 + theirs")
        await user.press("escape")
        await user.ask("/undo", "/redo takes this back")
        assert [path.read_text() for path in folder.iterdir()] == ["mine\n"]

        await user.send("/redo")
        await user.until((folder / "new.txt").exists)
        await user.app.turns.idle.wait()
        assert notes.read_text() == "theirs\n"


async def test_undo_asks_before_it_overwrites_what_the_user_changed_since(work, endpoint, folder):
    endpoint.reply(write("a", "1"), write("b", "1")).reply("Done")
    async with work(mode="auto") as user:
        await user.ask("Go", "Done")
        (folder / "a").write_text("mine")
        await user.send("/undo")
        await user.sees("not by the agent: a.")
        await user.press("escape")
        await user.sees("No file was changed")
        assert (folder / "b").exists()

        await user.app.turns.idle.wait()
        await user.send("/undo")
        await user.sees("Keep those")
        await user.ask("", "/redo")

    assert [path.read_text() for path in folder.iterdir()] == ["mine"]


async def test_rewind_and_edit_offer_to_put_back_the_files_of_their_turns(work, endpoint, folder):
    for name in "abc":
        endpoint.reply(write(name, "x")).reply(f"Wrote {name}")
    endpoint.reply("Anew")
    async with work(mode="auto") as user:
        for name in "abc":
            await user.ask(f"Make {name}", f"Wrote {name}")
        await user.send("/rewind")
        await user.sees("3. Make c")
        await user.press("down", "enter")
        await user.sees("Those turns changed b, c.")
        await user.ask("", "Rewound")
        assert [path.name for path in folder.iterdir()] == ["a"]

        await user.send("/edit")
        await user.sees("1. Make a")
        await user.ask("", "Sending replaces")
        await user.press("enter")
        await user.sees("Those turns changed a.")
        await user.press("down", "enter")
        await user.sees("as those turns left them", "Anew")
        assert (folder / "a").exists()


async def test_job_is_counted_and_can_be_read_and_stopped(work, endpoint):
    endpoint.reply(shell("echo port $((8000 + 80)); sleep 600", background=True)).reply("Started")
    async with work(allow=["shell"]) as user:
        await user.ask("Serve", "Started")
        await user.sees("→ job 1", "· 1 job")
        await user.send("/jobs")
        await user.sees("─ Jobs", "running")
        await user.press("enter")
        await user.sees("port 8080", "[running]")
        await user.press("s")
        await user.sees("Stopped job 1")
        await user.no_longer_sees("· 1 job")


async def test_each_sub_agent_is_one_live_row_that_opens(work, endpoint, folder):
    (folder / "a.txt").write_text("needle\n")

    def answer(request):
        messages = request.body["messages"]
        if "Search" in json.dumps(messages[0]):
            return Script([tool_use("task", {"task": f"Find {each}"}) for each in ("one", "two")])
        if len(messages) == 1:
            return Script([tool_use("grep", {"pattern": "needle"})])
        return Script(["The child's words"], fault="stall", at="content_block_stop")

    endpoint.responder = answer
    async with work() as user:
        await user.send("Search")
        await user.sees("task  Find one → 1 call", "task  Find two → 1 call", "✓ grep  needle")
        assert "child's words" not in user.screen
        row = next(y for y, line in enumerate(user.screen.split("\n")) if "Find two" in line)
        await user.pilot.click(offset=(5, row))
        await user.sees("The child's words")


async def test_what_the_project_supplies_is_shown_and_its_commands_run(work, endpoint, folder):
    files = {
        "AGENTS.md": "Be brief.",
        "sub/AGENTS.md": "Be briefer.",
        "sub/a.txt": "a",
        ".agents/skills/tidy/SKILL.md": "---\nname: tidy\ndescription: Tidies up\n---\nSweep.",
        ".agents/skills/torn/SKILL.md": "---\nname: [\n---\n",
        ".claude/commands/fix-bug.md": "---\ndescription: Mends one\n---\nMend bug $ARGUMENTS.",
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)
    endpoint.reply(tool_use("read", {"path": "sub/a.txt"})).reply("Mended")
    async with work(size=(140, 40)) as user:
        await user.sees("Loaded AGENTS.md, 1 skill, 1 command", "torn")
        await user.type("/fix-")
        await user.sees("Mends one")
        await user.press("tab")
        await user.ask("12", "Mended")
        await user.sees("> /fix-bug 12", "Loaded sub/AGENTS.md")
        await user.send("/project")
        await user.sees("/tidy  Tidies up", "ask: edits ask first")

    assert flat(endpoint.bodies[0])[-1][1]["text"] == "Mend bug 12."
    assert "Be briefer" in str(endpoint.bodies[1])
