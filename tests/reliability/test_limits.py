"""Past a limit comes a clear refusal, within 1 GiB of memory. Below it, nothing is lost."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from turnkeep import Tool
from turnkeep.testing import tool_use
from turnkeep.util.limits import MAX_EVENT_BYTES, MAX_JSON_DEPTH, MIB

TOO_MUCH = "ProtocolError: .*limit of"
EXPECTED = {
    "line": TOO_MUCH,
    "event": TOO_MUCH,
    "event of tiny lines": TOO_MUCH,
    "reply": TOO_MUCH,
    "ordinary reply": TOO_MUCH,
    "compressed reply": TOO_MUCH,
    "error body": "ProviderError: The endpoint answered 400.{,700}$",
    "compressed error body": "(Provider|Protocol)Error: .{,700}$",
    "nested reply": "ProtocolError: ",
    "nested arguments": "The arguments are not a valid JSON object, so the call did not run",
    "nested result": "The tool ran, but its result cannot be sent",
    "text result": r"x+\n\[truncated: [\d,]+ characters left out\]\nx+$",
    "block result": "The tool ran, but its result cannot be sent: .*larger than 32 MiB",
    "prompt": "ConfigError: The prompt is over 128 MiB",
    "attachment": "ConfigError: .* 128 MiB",
    "import": r"ConfigError: .*(1,?024 MiB|1 GiB)",
    "nested import": "ConfigError: .*nests deeper than 128",
    "import of one line": "ConfigError: .*line 1 is longer than",
    "nested history": "ConfigError: .*nests deeper than 128",
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("oversize")
    command = [sys.executable, Path(__file__).with_name("oversize.py"), folder]
    env = os.environ | {"TURNKEEP_HOME": str(folder)}
    done = subprocess.run(command, stdout=subprocess.PIPE, env=env)
    return dict(map(json.loads, done.stdout.splitlines()))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap on memory")
@pytest.mark.parametrize("case", EXPECTED)
def test_input_past_a_limit_is_refused_under_a_cap_on_memory(outcomes, case):
    assert re.match(EXPECTED[case], outcomes[case]), outcomes[case][:300]


def test_event_just_below_the_limit_is_kept_whole(endpoint, make_agent, streaming):
    words = "x" * (MAX_EVENT_BYTES - MIB)
    endpoint.reply(words, delta_size=len(words))

    assert len(make_agent(streaming=streaming).session().send("Hi").text) == len(words)


def test_arguments_nested_just_below_the_limit_survive_a_restart(endpoint, make_session):
    depth = MAX_JSON_DEPTH - 8
    arguments = json.loads(f'{{"a": {"[" * depth}{"]" * depth}}}')
    tools = [Tool(lambda a: "Ran", name="take")]
    endpoint.reply(tool_use("take", arguments)).reply("Done").reply("Fine")
    make_session(tools=tools).send("Go")

    make_session(tools=tools).send("Again")

    _, call, result, *_ = endpoint.bodies[-1]["messages"]
    assert (call["content"][0]["input"], result["content"][0]["content"]) == (arguments, "Ran")
