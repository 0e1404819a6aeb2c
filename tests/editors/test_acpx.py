"""With acpx, a real client that is not written in Python."""

import json
import os
import shlex
import subprocess

import pytest
from support import live_setting, results_in

from turnkeep.testing import thinking, tool_use

EDIT = {"path": "a.txt", "old_text": "two", "new_text": "three"}


@pytest.fixture
def acpx(command, folder, tmp_path):
    program = live_setting("TURNKEEP_TEST_ACPX", "acpx")

    def run(*arguments):
        given = [program, "--agent", shlex.join(command), "--cwd", folder, "--format", "json"]
        done = subprocess.run(
            [*given, *arguments],
            env=os.environ | {"HOME": str(tmp_path)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
        )
        assert "Traceback" not in done.stderr and "Error handling" not in done.stderr
        return done.returncode, [json.loads(line) for line in done.stdout.splitlines()]

    return run


@pytest.mark.parametrize(
    ("policy", "status", "text"), [("--approve-all", 0, "three"), ("--deny-all", 5, "two")]
)
def test_an_edit_is_made_only_if_acpx_allows_it(acpx, endpoint, folder, policy, status, text):
    endpoint.models.append({"type": "model", "id": "claude-opus-5-5"})
    endpoint.reply(thinking("Look first."), tool_use("read", {"path": "a.txt"}))
    endpoint.reply(tool_use("edit", EDIT)).reply("Done.")

    code, lines = acpx(policy, "--model", "claude-opus-5-5", "exec", "Change it.")

    [asked] = [each for each in lines if each.get("method") == "session/request_permission"]
    assert asked["params"]["toolCall"]["content"][-1]["newText"] == "one\nthree\n"
    assert (code, (folder / "a.txt").read_text()) == (status, f"one\n{text}\n")
    assert {"stopReason": "end_turn"} in [each.get("result") for each in lines]
    assert results_in(endpoint.bodies[-1])[-1].get("is_error", False) == bool(status)
    assert endpoint.bodies[0]["model"] == "claude-opus-5-5"


def test_acpx_goes_on_with_a_session_in_a_new_process(acpx, endpoint, make_agent):
    endpoint.reply("Hello, Ada.").reply("Ada.")

    try:
        _, [made] = acpx("sessions", "new")
        make_agent().session(made["acpxSessionId"], create=False).send("I am Ada.")
        assert acpx("prompt", "Who am I?")[0] == 0
    finally:
        acpx("sessions", "close")

    assert "Hello, Ada." in str(endpoint.bodies[1])
