"""The real command in a real terminal."""

import os
import shlex
import shutil
import subprocess
import sys
import time
from contextlib import suppress

import pytest
from support import WEATHER_TOOLS, run_turnkeep, turnkeep_command

from turnkeep import Agent
from turnkeep.testing import tool_use

needs_tmux = pytest.mark.skipif(not shutil.which("tmux"), reason="needs tmux")


class Tmux:
    """A server of its own. `output` has every byte that the app wrote to the terminal."""

    def __init__(self, folder):
        self._folder = folder
        self._name = f"turnkeep-test-{os.urandom(4).hex()}"

    def __call__(self, *arguments):
        command = ["tmux", "-u", "-f", os.devnull, "-L", self._name, *map(str, arguments)]
        # Importing readline puts LINES and COLUMNS in the environment, and they would fix the size.
        variables = {k: v for k, v in os.environ.items() if k not in ("LINES", "COLUMNS")}
        return subprocess.check_output(command, env=variables, encoding="utf-8")

    def start(self, *flags, rows=24, command=("chat",)):
        chat = shlex.join(turnkeep_command(*command, *flags))
        script = f'{chat}; echo "Exit status $?"; read _'
        self("new-session", "-d", "-x", 80, "-y", rows, "-c", self._folder, "sh", "-c", script)
        self("pipe-pane", f"cat >> {shlex.quote(str(self._folder / 'output'))}")

    @property
    def output(self):
        return (self._folder / "output").read_bytes()

    def sees(self, *words):
        deadline = time.monotonic() + 90
        while not all(each in (screen := self("capture-pane", "-p")) for each in words):
            assert time.monotonic() < deadline, screen
            time.sleep(0.1)

    def send(self, text):
        self("send-keys", "-l", text)
        self("send-keys", "Enter")


@pytest.fixture
def tmux(folder):
    yield (terminal := Tmux(folder))
    with suppress(subprocess.CalledProcessError):  # A test that was skipped started none.
        terminal("kill-server")


@needs_tmux
@pytest.mark.parametrize("live", ["ollama"], indirect=True)
def test_conversation_with_ollama_goes_on_after_an_unused_launch(tmux, live, folder, monkeypatch):
    (editor := folder / "editor.py").write_text(
        "import sys\nopen(sys.argv[1], 'w').write(input('The editor asks: '))"
    )
    monkeypatch.setenv("VISUAL", shlex.join([sys.executable, str(editor)]))
    flags = "--base-url", live["base_url"], "--profile", "ollama", "--model", "scripted"
    tmux.start(*flags, "--tools", WEATHER_TOOLS)
    tmux.sees("Ask anything")
    tmux.send("Weather in Paris?")
    tmux.sees("Reasoning", "✓ get_weather  Paris", "It is 18 degrees and sunny.", "tok/s")
    tmux("send-keys", "C-q")
    tmux.sees("To go on: turnkeep chat --session", "Exit status 0")

    tmux.start(*flags)
    tmux.sees("Ask anything")
    tmux("send-keys", "C-d")
    tmux.sees("Exit status 0")
    assert len(Agent(store="default").sessions.list()) == 1

    tmux.start("--continue")
    tmux.sees("It is 18 degrees and sunny.")
    tmux("send-keys", "C-g")
    tmux.sees("The editor asks:")
    tmux.send("Tell me of Oslo")
    tmux.sees("│ Tell me of Oslo")
    tmux("send-keys", "Enter")
    tmux.sees("Oslo is the capital of Norway.")


@needs_tmux
def test_stream_neither_clears_the_screen_nor_gets_an_escape_sequence_through(tmux, endpoint):
    code = "".join(f"value_{number} = 1\n" for number in range(200))
    reply = f"```python\n{code}```\n\n\x1b]0;owned\x07\x1b[2J The end"
    endpoint.reply(reply, delta_delay=0.01, fault="stall", at="content_block_stop")
    tmux.start("--base-url", endpoint.url, "--model", endpoint.model, "Go", rows=15)
    tmux.sees("value_")
    tmux("resize-window", "-x", 50, "-y", 15)
    tmux("send-keys", "-l", "still usable")
    tmux.sees("still usable", "The end")
    tmux("send-keys", "Escape")
    tmux.sees("The end", "Stopped.")

    assert endpoint.requests[0].hung_up.wait(60)
    assert b"value_199" in tmux.output
    assert "\x1b]2;Working · ".encode() in tmux.output
    assert b"\x1b]0;owned" not in tmux.output
    assert b"\x1b[2J" not in tmux.output


def test_without_a_terminal_it_points_to_ask():
    done = run_turnkeep("chat")

    assert (done.returncode, "turnkeep ask" in done.stderr) == (2, True)


@needs_tmux
def test_alt_enter_is_a_new_line_and_continue_passes_over_a_one_off(tmux, endpoint):
    endpoint.reply("From the app").reply("From a pipe")
    flags = "--base-url", endpoint.url, "--model", endpoint.model
    tmux.start(*flags)
    tmux.sees("Ask anything")
    tmux("send-keys", "a", "M-Enter", "b", "Enter")
    tmux.sees("From the app", "tok/s")
    tmux("send-keys", "C-q")
    tmux.sees("Exit status 0")
    assert endpoint.bodies[0]["messages"][0]["content"][0]["text"] == "a\nb"

    Agent(store="default", base_url=endpoint.url, model=endpoint.model).session("once").send("Hi")
    tmux.start("--continue")
    tmux.sees("From the app")

    first_letters = Agent(store="default").sessions.list()[1]["id"][:5]
    assert "From the app" in run_turnkeep("sessions", "show", first_letters).stdout


@needs_tmux
def test_question_rings_and_names_itself_in_the_title_and_the_folder_is_asked_about_once(
    tmux, endpoint, folder
):
    (folder / ".git").mkdir()
    endpoint.reply(tool_use("write", {"path": "a", "content": "a"}))
    flags = "--base-url", endpoint.url, "--model", endpoint.model
    tmux.start(*flags, command=())
    tmux.sees("[Y/n]")
    tmux.send("y")
    tmux.sees("ask mode")
    tmux("send-keys", "C-q")
    tmux.sees("Exit status 0")

    tmux.start(*flags, "Go", command=())
    tmux.sees("Allow once")
    assert tmux("display-message", "-p", "#{pane_title}").startswith("Needs you")
    tmux("send-keys", "C-q")
    tmux.sees("--workspace", "Exit status 0")
    assert b"\a" in tmux.output
