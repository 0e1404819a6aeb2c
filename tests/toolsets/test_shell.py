import io
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import results_in

from turnkeep import ProviderRequestCancelled
from turnkeep.testing import tool_use
from turnkeep.toolsets import run_shell
from turnkeep.toolsets.output import Output

STARTS = {
    "background": "sleep 600 &",
    "deaf": "trap '' TERM INT HUP; sleep 600 &",
    "own group": "set -m; sleep 600 &",
    "own session": f"{sys.executable} -c 'import os, time; os.setsid(); time.sleep(600)' &",
}
NOTE_PIDS = "echo $$ $! > draft; mv draft pids; wait"


@pytest.fixture
def pids(folder, eventually):
    return lambda: eventually((folder / "pids").exists) and (folder / "pids").read_text().split()


def test_output_and_status_reach_the_model(call, folder):
    assert call("shell", command="pwd; echo b >&2; cat; printf '\\xff'") == f"{folder}\nb\n\ufffd"
    assert call("shell", command="echo no; exit 3") == "error: no\n[exit status 3]"
    assert call("shell", command="true") == "[no output]"


async def test_output_is_bounded_and_keeps_both_ends(folder):
    result = await run_shell("echo first; yes | head -c 20000000; echo last", folder, 100)

    assert len(result.output) < 31_000
    assert result.output.startswith("first\n") and result.output.endswith("last\n")
    assert "19,970,011 bytes left out" in result.output


def test_time_is_bounded(call):
    answer = call("shell", command="sleep 600", timeout=0.1)

    assert answer.startswith("error: [stopped at its time limit] Give a timeout above 0.1")


@pytest.mark.parametrize("start", ["sleep 600 &", "set -m; sleep 600 &"])
async def test_a_background_job_neither_holds_up_the_call_nor_outlives_it(
    folder, assert_ended, start
):
    result = await run_shell(f"{start} echo $!", folder, 100)

    assert result.status == 0
    assert_ended(result.output)


@pytest.mark.parametrize("start", STARTS.values(), ids=STARTS)
def test_cancel_stops_the_shell_and_what_it_started(
    make_session, endpoint, tools, pids, assert_ended, start
):
    session = make_session(tools=tools, approve=lambda _: True)
    endpoint.reply(tool_use("shell", {"command": f"{start} {NOTE_PIDS}"})).reply("Fine.")

    with pytest.raises(ProviderRequestCancelled), session.stream("Go.") as stream:
        started = pids()
        stream.cancel()
        list(stream)

    assert_ended(*started)
    assert session.send("Never mind.").text == "Fine."
    assert "interrupted" in results_in(endpoint.bodies[-1])[0]["content"]


def test_the_shell_dies_with_a_killed_turnkeep(folder, pids, assert_ended):
    command = f"sleep 600 & {NOTE_PIDS}"
    program = f"import asyncio, turnkeep.toolsets as t; asyncio.run(t.run_shell({command!r}, '.'))"
    with subprocess.Popen([sys.executable, "-c", program], cwd=folder) as parent:
        started = pids()
        parent.kill()

    assert_ended(*started)


async def test_the_shell_inherits_no_key(make_agent, folder, home, monkeypatch):
    home.mkdir(exist_ok=True)
    (home / "config.toml").write_text("""
        gateway.upstreams.cluster.key_env = "OF_AN_UPSTREAM"
        [presets.unused]
        api_key_env = "OF_A_PRESET"
        mcp_connectors.wiki.token_env = "OF_A_CONNECTOR"
    """)
    variables = {
        "ANTHROPIC_API_KEY": "hidden-1-hidden-1-hidden",
        "A_COPY": "Bearer hidden-1-hidden-1-hidden",
        "ANTHROPIC_AUTH_TOKEN": "hidden-2",
        "OF_A_PRESET": "hidden-3",
        "OF_A_SESSION": "hidden-4",
        "PASSED_BY_VALUE": "hidden-5",
        "OF_AN_UPSTREAM": "hidden-6",
        "OF_A_CONNECTOR": "hidden-7",
        "ORDINARY": "shown",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    make_agent(api_key="hidden-5").session().configure(api_key_env="OF_A_SESSION")

    result = await run_shell("; ".join(f"echo ${name}" for name in variables), folder, 100)

    assert result.output.split() == ["shown"]


def test_the_shell_lacks_the_stores_password_but_not_the_users_tokens(
    make_agent, call, monkeypatch
):
    url = "postgres://me:hidden%2Fword-9@127.0.0.1:1/chats"
    variables = {
        "PGPASSWORD": "hidden",
        "DATABASE_URL": url,
        "GITHUB_TOKEN": "ghp_0123456789abcdef",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    make_agent(store=url)

    lengths = call("shell", command="; ".join(f"echo ${{#{name}}}" for name in variables))

    assert lengths.split() == ["0", "0", "20"]


def test_the_middle_of_a_long_output_can_be_had_without_running_it_again(call):
    saved = re.search(r"read or grep (.+)\]", call("shell", command="seq 100000"))[1]

    assert call("read", path=saved, offset=50_000, limit=1).startswith("50000\t50000\n")
    assert call("grep", path=saved, pattern="^54321$").endswith(":54321:54321")
    assert "outside" in call("list", path=str(Path(saved).parent))


def test_a_warning_survives_thousands_of_redraws(call):
    bar = r"for n in $(seq 3000); do printf '\r\033[K\033[32mFetching %s\033[0m' $n; done"

    assert call("shell", command=f"{bar}; echo; echo 'Disk is low'; {bar}") == (
        "Fetching 3000\nDisk is low\nFetching 3000"
    )


@pytest.mark.parametrize(
    ("printed", "shown"),
    [
        (b"\x1b[1;31mred\x1b(B\x1b[m\x1b[K\r\nnext\r\r\n", "red\nnext\n"),
        (b"\x1b]8;;http://a\x1b\\link\x1b]8;;\x07 \xc3\xa9", "link é"),
        (b"top\n1%\r2%\r\ndone", "top\n2%\ndone"),
        (b"top\na 1\nb 1\n\x1b[2A\x1b[2Ka 2\n\x1b[2Kb 2\n", "top\na 2\nb 2\n"),
        (b"top\na 1\nb 1\n" + b"\x1b[2A\ra 2\r\x1b[2B" * 3, "top\na 2\nb 1\n"),
        (b"wait |\b/\b-\bok", "wait ok"),
        (b"1%\rwarning: low\r2%\r3%", "warning: low\n3%"),
    ],
)
def test_output_is_what_a_terminal_would_show_however_it_arrives(printed, shown):
    class Dribble(io.BytesIO):
        def read(self, _):
            return super().read(1)

    for pipe in (io.BytesIO(printed), Dribble(printed)):
        (output := Output()).read(pipe)
        assert output.text() == shown
