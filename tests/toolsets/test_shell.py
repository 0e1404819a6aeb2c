import subprocess
import sys

import pytest
from support import results_in

from turnkeep import ProviderRequestCancelled
from turnkeep.testing import tool_use
from turnkeep.toolsets import run_shell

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
    assert call("shell", command="sleep 600", timeout=0.1) == "error: [stopped at its time limit]"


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
