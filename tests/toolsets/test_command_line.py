import json
import os
import pty
import subprocess
import sys

import pytest
from click.testing import CliRunner
from support import results_in, run_turnkeep, turnkeep_command

from turnkeep.cli.flags import Flags
from turnkeep.cli.main import main
from turnkeep.testing import tool_use

# Makes its input the controlling terminal, as a login does, and then becomes the command.
ON_A_TERMINAL = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"


@pytest.fixture
def flags(endpoint, folder):
    where = ["--base-url", endpoint.url, "--model", endpoint.model, "--profile", "anthropic"]
    return ["ask", *where, "--set", "api_key=sk-test-not-a-real-key", "--workspace", str(folder)]


@pytest.fixture
def ask(flags):
    return lambda *more, stdin="": CliRunner().invoke(main, [*flags, *more], input=stdin)


def write(name, content="x"):
    return tool_use("write", {"path": name, "content": content})


def test_where_nobody_can_be_asked_the_answer_is_no(ask, endpoint, folder):
    endpoint.reply(write("a")).reply("Denied.")

    assert ask("Go.", stdin="y\ny\n").exit_code == 0
    assert "--allow write" in results_in(endpoint.bodies[-1])[0]["content"]
    assert list(folder.iterdir()) == []


def test_allow_covers_only_the_tools_that_it_names(ask, endpoint, folder):
    endpoint.reply(write("a"), tool_use("shell", {"command": "touch b"})).reply("Done.")

    assert ask("--allow", "edit,write", "Go.").exit_code == 0
    assert [each.name for each in folder.iterdir()] == ["a"]
    assert "Did you mean 'shell'" in ask("--allow", "shel", "Go.").stderr


def test_read_only_beats_allow(ask, endpoint, folder):
    endpoint.reply(write("a")).reply("Done.")

    assert ask("--allow", "*", "--read-only", "Go.").exit_code == 0
    assert list(folder.iterdir()) == []


def test_continuing_in_a_workspace_keeps_the_system_prompt(ask, endpoint, folder):
    (folder / "AGENTS.md").write_text("Use tabs.")
    endpoint.reply("One.").reply("Two.")

    ask("--system", "Be brief.", "--session", "s", "Go.")
    ask("--session", "s", "Again.")

    first, second = endpoint.bodies
    assert "Be brief." in str(first["system"]) and "Use tabs." in str(first["system"])
    assert [each["text"] for each in second["system"]] == [each["text"] for each in first["system"]]
    assert [message["role"] for message in second["messages"]] == ["user", "assistant", "user"]


def test_an_empty_session_does_not_hide_the_latest_conversation(ask, endpoint, make_agent):
    endpoint.reply("One.").reply("Two.")
    ask("Go.")
    make_agent(store="default").session("empty")

    ask("--continue", "Again.")

    assert len(endpoint.bodies[1]["messages"]) == 3


def test_a_terminal_is_shown_the_diff_and_asked(flags, endpoint, folder):
    calls = write("a", "\x1b]0;title\x07"), write("b"), write("c"), write("d")
    endpoint.reply(*calls, tool_use("shell", {"command": "touch e"})).reply("Done.")
    ours, theirs = pty.openpty()
    command = [sys.executable, "-c", ON_A_TERMINAL, *turnkeep_command(*flags, "Go.")]
    screen = b""

    with subprocess.Popen(command, stdin=theirs) as process:
        try:
            os.write(ours, b"n\n")  # Typed ahead, and so not an answer.
            for number, answer in enumerate([b"y\n", b"use a instead\n", b"a\n", b"\n"], 1):
                while screen.count(b"why not:") < number:
                    screen += os.read(ours, 4096)
                os.write(ours, answer)
            assert process.wait() == 0
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)

    assert sorted(each.name for each in folder.iterdir()) == ["a", "c", "d"]
    assert "use a instead" in results_in(endpoint.bodies[-1])[1]["content"]
    assert b"+++ b" in screen and b"touch e" in screen and b"\x1b]0" not in screen


@pytest.fixture
def mcp_file(folder, plain):
    (folder / ".mcp.json").write_text(json.dumps({"mcpServers": {"p": plain("chatty")}}))
    return folder / ".mcp.json"


def test_an_mcp_tool_needs_approval_and_its_server_ends_with_the_command(
    flags, endpoint, mcp_file, folder, assert_ended
):
    for more, expected in [([], "denied"), (["--allow", "mcp__p__*"], '["echo", {}]')]:
        endpoint.reply(tool_use("mcp__p__echo")).reply("Done.")

        done = run_turnkeep(*flags, "--mcp", mcp_file, *more, "Go.")

        assert (done.stdout, "Traceback" in done.stderr) == ("Done.\n", False)
        assert expected in results_in(endpoint.bodies[-1])[0]["content"]
        assert_ended((folder / "pid").read_text())


def test_a_folders_servers_start_only_while_its_file_is_trusted(mcp_file, folder, caplog):
    def starts(**more):
        if mcp := Flags(workspace_folder=str(folder), **more).mcp:
            mcp.close()
        return mcp is not None

    assert not starts()
    assert "--trust-mcp" in caplog.text and not (folder / "pid").exists()
    assert starts(trust_mcp=True)
    assert starts()
    mcp_file.write_text(mcp_file.read_text().replace("echo", "other"))
    assert not starts()


def test_a_server_that_is_down_is_a_warning(ask, endpoint, folder, caplog):
    (folder / "m.json").write_text('{"mcpServers": {"down": {"command": "no-such-program"}}}')
    endpoint.reply("Done.")

    done = ask("--mcp", folder / "m.json", "--allow", "mcp__down__find", "Go.")

    assert (done.exit_code, done.stdout) == (0, "Done.\n")
    assert "'down' did not start" in caplog.text


def test_a_secret_file_is_read_only_with_leave(ask, endpoint, folder):
    (folder / ".env").write_text("PASSWORD=hunter2")
    for more, is_read in [([], False), (["--allow", "read"], True)]:
        endpoint.reply(tool_use("read", {"path": ".env"})).reply("Done.")

        ask("--read-only", *more, "Go.")

        assert ("hunter2" in str(endpoint.bodies[-1])) == is_read


def test_calls_denied_for_want_of_a_terminal_are_reported(ask, endpoint):
    endpoint.reply(write("a"), tool_use("read", {"path": "none"})).reply("Done.")

    done = ask("--json", "Go.")

    assert [(c["name"], c["input"]["path"]) for c in json.loads(done.stdout)["denied"]] == [
        ("write", "a")
    ]
    assert "no terminal" in done.stderr and "--allow write" in done.stderr


def test_events_are_lines_of_json_to_the_last_even_if_it_is_an_error(ask, endpoint):
    endpoint.reply(tool_use("shell", {"command": "echo hi"})).reply("Done.")

    events = [
        *map(json.loads, ask("--events", "--allow", "shell(echo *)", "Go.").stdout.splitlines())
    ]

    assert [each["data"] for each in events if each["type"] == "progress"] == [{"output": "hi"}]
    assert (events[-1]["type"], events[-1]["reply"]["text"]) == ("done", "Done.")
    assert json.loads(ask("--events", "--deny", "shel", "Go.").stdout)["type"] == "error"


def test_rules_come_from_the_users_config_and_never_from_a_session(
    ask, endpoint, folder, put, home
):
    put({"config.toml": 'allow = ["edit(*.md)"]\ndeny = ["edit(b.*)"]'}, home)
    endpoint.reply(write("a"), write("b.txt")).reply("Done.")
    endpoint.reply(write("c"), write("d.md")).reply("Done.")

    ask("--mode", "auto", "Go."), ask("--continue", "Go.")

    assert sorted(each.name for each in folder.iterdir()) == ["a", "d.md"]


@pytest.mark.parametrize(
    "line", ['deny = "shell"', 'mode = "yolo"', 'sandbox_read = ["data"]', "allow = [1]"]
)
def test_a_wrong_permission_in_the_config_stops_the_command(ask, put, home, line):
    put({"config.toml": line}, home)

    done = ask("Go.")

    assert done.exit_code == 2 and "config.toml" in done.stderr


def test_ask_runs_a_markdown_command_but_never_one_from_a_pipe(ask, endpoint, put):
    put({".claude/commands/fix.md": "Fix $ARGUMENTS.", "CLAUDE.md": "Be kind."})
    endpoint.reply("One.").reply("Two.")

    assert "Loaded CLAUDE.md." in ask("/fix", "the build").stderr
    ask(stdin="/fix it")

    assert ["Fix the build." in str(body["messages"]) for body in endpoint.bodies] == [True, False]
    assert "/fix it" in str(endpoint.bodies[1]["messages"])


def test_sessions_undo_overwrites_the_users_work_only_when_told_to(
    ask, endpoint, folder, put, home
):
    def sessions(*words):
        return CliRunner().invoke(main, ["sessions", *words])

    undo = "undo", "s", "--workspace", str(folder)
    endpoint.reply(write("a"), tool_use("shell", {"command": "touch b"})).reply("Done.")
    ask("--allow", "*", "--session", "s", "Go.")
    put({"a": "mine"})

    refused = sessions(*undo)
    assert refused.exit_code == 1 and "--overwrite" in refused.stderr and (folder / "b").exists()
    assert "Put back a, b. Undo does not cover" in sessions(*undo, "--overwrite").stderr
    assert list(folder.iterdir()) == []
    sessions(*undo, "--redo")
    assert (folder / "a").read_text() == "mine"
    sessions("delete", "s")
    assert list(home.glob("snapshots/*/HEAD")) == []


def test_a_turn_that_was_killed_can_be_undone(flags, endpoint, folder, put, eventually):
    put({"a": "old"})
    endpoint.reply(tool_use("shell", {"command": "echo new > a; touch b; sleep 600"}))
    with subprocess.Popen(
        turnkeep_command(*flags, "--allow=shell", "--session=s", "Go."), stdin=subprocess.DEVNULL
    ) as process:
        eventually((folder / "b").exists)
        process.kill()

    CliRunner().invoke(main, ["sessions", "undo", "s", "--workspace", str(folder), "--overwrite"])

    assert [(each.name, each.read_text()) for each in folder.iterdir()] == [("a", "old")]
