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
    assert second["system"] == first["system"]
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
