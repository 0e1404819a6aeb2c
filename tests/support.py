"""What many test files share."""

import json
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from itertools import pairwise
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SHARED = Path(os.environ.get("TURNKEEP_TEST_RECORDINGS", ROOT.parent / "shared"))
WEATHER_TOOLS = str(ROOT / "examples" / "weather.py")

needs_recordings = pytest.mark.skipif(
    not (SHARED / "recordings").is_dir(), reason="the recordings are not beside this checkout"
)


def live_setting(variable, what):
    if value := os.environ.get(variable):
        return value
    if os.environ.get("TURNKEEP_TEST_STRICT"):
        pytest.fail(f"{variable} is not set")
    pytest.skip(f"needs {what}: set {variable}, as .ci/run does")


def recorded_exchanges(folder="recordings", path="/v1/messages"):
    """Pairs of a name and an exchange, for each recorded request to the path."""
    for file in sorted((SHARED / folder).glob("*/*.json")):
        for number, exchange in enumerate(json.loads(file.read_text("utf-8"))["exchanges"]):
            if exchange["request"]["path"].partition("?")[0].endswith(path):
                yield f"{file.parent.name}/{file.stem}#{number}", exchange


def get_weather(city: str) -> str:
    """Current weather in a city."""
    return f"18 °C in {city}"


def connection_of(database):
    """SQLite's one connection."""
    with database.transaction(write=False) as connection:
        return connection


def said(session):
    return [message["content"] for message in session.messages]


def flat(body):
    """A request's messages as (role, block) pairs, without cache marks."""
    return [
        (message["role"], {key: value for key, value in block.items() if key != "cache_control"})
        for message in body["messages"]
        for block in message["content"]
    ]


def results_in(body):
    return [block for _, block in flat(body) if block["type"] == "tool_result"]


def types_in(body):
    return [block["type"] for _, block in flat(body)]


def assert_append_only(bodies):
    for earlier, later in pairwise(bodies):
        assert flat(later)[: len(flat(earlier))] == flat(earlier)
        assert (later.get("system"), later.get("tools")) == (
            earlier.get("system"),
            earlier.get("tools"),
        )


def turnkeep_command(*arguments):
    return [sys.executable, "-m", "turnkeep", *map(str, arguments)]


def run_turnkeep(*arguments, stdin="", **options):
    """The command line in a process of its own."""
    command = turnkeep_command(*arguments)
    return subprocess.run(command, input=stdin, capture_output=True, encoding="utf-8", **options)


def within_rounds(stream):
    """Its events, without those that only mark a round's start and end."""
    return (event for event in stream if not event.type.startswith("round_"))


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.005)
    return value


def playing(endpoint, **plays):
    """A model that goes by the first prompt of each conversation, and by how far that has got."""
    from turnkeep.testing import Script

    def respond(request):
        messages = request.body["messages"]
        first = messages[0]["content"][0]["text"]
        play = plays[first.split()[0]]
        step = play[min(sum(each["role"] == "assistant" for each in messages), len(play) - 1)]
        return (
            step if isinstance(step, Script) else Script(step if isinstance(step, list) else [step])
        )

    endpoint.responder = respond


def text_of(events):
    """What a reader is left with, once it has dropped what was discarded."""
    rounds = {}
    for event in events:
        if event.type == "text":
            rounds[event.round] = rounds.get(event.round, "") + event.text
        elif event.type == "discard":
            rounds.pop(event.round, None)
    return "".join(rounds.values())


class Gate:
    """A tool that waits until the test lets it go."""

    def __init__(self):
        self.entered, self.opened, self.runs = threading.Event(), threading.Event(), 0

    def wait(self) -> str:
        self.runs += 1
        self.entered.set()
        assert self.opened.wait(60)
        return "Through."


def killed_in(function):
    """Runs it in a forked process, which it must end with `die()`."""
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    child.join(60)
    assert child.exitcode == -signal.SIGKILL


def die():
    os.kill(os.getpid(), signal.SIGKILL)
