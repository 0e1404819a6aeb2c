"""The terminal app, timed from outside: a real process on a pseudo-terminal of 120 by 40.

    python benchmarks/app/run.py [launch] [keys]

A key counts as handled when the terminal has been sent its character.
"""

import fcntl
import multiprocessing
import os
import pty
import select
import statistics
import struct
import subprocess
import sys
import tempfile
import termios
import time
from contextlib import contextmanager
from itertools import cycle

from turnkeep import Agent
from turnkeep.testing import Script, ScriptedEndpoint

ROUNDS = 7
LETTERS = [chr(code) for code in range(0x410, 0x450)]  # No reply has any of these.
PARAGRAPH = "The **journal** commits each entry before the next step `depends` on it. " * 4
CODE = "def step(entry: Entry, tries: int = 3) -> str:\n    return f'{entry.id}'  # its name\n"
MIXED = f"## A part\n\n{PARAGRAPH}\n\n- one point\n- another\n\n```python\n{CODE * 6}```\n\n"
LENGTH = 120_000
REPLIES = {
    "mixed": MIXED * (LENGTH // len(MIXED)),
    "code": f"```python\n{CODE * (LENGTH // len(CODE))}```\n\n",
    "paragraph": PARAGRAPH * (LENGTH // len(PARAGRAPH)) + "\n\n",
    "flood": MIXED * (5 * LENGTH // len(MIXED)),
}
LAST_WORD, LAST_STORED_WORD = "Finis", "Hitherto"


def serve(urls):
    def answer(request):
        name = request.body["messages"][-1]["content"][0]["text"]
        delay = 0 if name == "flood" else 0.0005
        return Script([REPLIES[name] + LAST_WORD], delta_size=4, delta_delay=delay)

    with ScriptedEndpoint(checks=False) as endpoint:
        endpoint.responder = answer
        urls.put(endpoint.url)
        time.sleep(3600)


class Terminal:
    def __init__(self, descriptor):
        self._descriptor = descriptor
        self.output = b""

    def type(self, text):
        os.write(self._descriptor, text.encode())

    def read(self, seconds):
        if select.select([self._descriptor], [], [], seconds)[0]:
            self.output += os.read(self._descriptor, 1 << 20)

    def wait_for(self, text, start=0):
        deadline = time.monotonic() + 30
        while self.output.find(text.encode(), start) < 0:
            assert time.monotonic() < deadline, f"{text!r} never appeared: {self.output[-3000:]}"
            self.read(1)

    def idle(self, seconds):
        until = time.monotonic() + seconds
        while (left := until - time.monotonic()) > 0:
            self.read(left)

    def echo(self, letter):
        """Seconds until the letter is on the screen."""
        start, began = len(self.output), time.perf_counter()
        self.type(letter)
        self.wait_for(letter, start)
        return time.perf_counter() - began


@contextmanager
def app(url, session):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 40, 120, 0, 0))
    flags = "--base-url", url, "--model", "scripted", "--session", session
    command = [sys.executable, "-m", "turnkeep", "chat", *flags]
    process = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs)
    try:
        yield Terminal(ours)
    finally:
        process.kill()
        process.wait()
        os.close(ours)
        os.close(theirs)


def store_session(name, count):
    with Agent(store="default") as agent:
        agent.session(name).extend(
            {"role": "assistant", "content": MIXED + LAST_STORED_WORD}
            if number % 2
            else {"role": "user", "content": f"Question {number}"}
            for number in range(count)
        )


def time_launch(url, session):
    began = time.perf_counter()
    with app(url, session) as terminal:
        terminal.wait_for(LAST_STORED_WORD)
        terminal.echo(LETTERS[0])
        return time.perf_counter() - began


def time_import():
    began = time.perf_counter()
    subprocess.run([sys.executable, "-c", "import anthropic, os; os._exit(0)"], check=True)
    return time.perf_counter() - began


def launch(url):
    rounds = [
        (time_import(), time_launch(url, "short"), time_launch(url, "long")) for _ in range(ROUNDS)
    ]
    medians = [statistics.median(each) for each in zip(*rounds, strict=True)]
    names = "import anthropic", "launch, 10 messages", "launch, 2,000 messages"
    print(f"To the session on screen and a key echoed, median of {ROUNDS}")
    for name, seconds in zip(names, medians, strict=True):
        print(f"  {name:24} {seconds:5.2f} s  {seconds / medians[0]:4.0%}")


def keys(url):
    print("A key's delay in ms, during a long reply that follows 2,000 messages")
    print(f"  {'':10} deltas/s  keys  median  p99  worst  first third  last third")
    while_loading = []
    for name, reply in REPLIES.items():
        store_session(name, 2000)
        with app(url, name) as terminal:
            terminal.wait_for(LAST_STORED_WORD)
            # The dropdown appears once the SDK has loaded.
            while_loading += type_until(terminal, "▾")
            terminal.type("\x15")
            terminal.type(f"{name}\r")
            terminal.wait_for("Writing")
            terminal.idle(0.2)
            began, delays = time.perf_counter(), type_until(terminal, LAST_WORD)
            report(name, delays, len(reply) / 4 / (time.perf_counter() - began + 0.2))
    report("SDK import", while_loading, 0)


def type_until(terminal, words):
    """The delay of each key in ms, at about twelve keys a second."""
    delays = []
    for letter in cycle(LETTERS):
        if words.encode() in terminal.output:
            break
        terminal.output = b""
        if letter in (LETTERS[0], LETTERS[32]):
            terminal.type("\x15")  # Ctrl+U
            terminal.idle(0.05)
        delays.append(terminal.echo(letter) * 1000)
        terminal.idle(0.07)
    return delays


def report(name, delays, rate):
    third, median = len(delays) // 3, statistics.median
    p99 = statistics.quantiles(delays, n=100, method="inclusive")[-1]
    print(
        f"  {name:10} {rate:8,.0f} {len(delays):5} {median(delays):7.0f} {p99:4.0f}"
        f" {max(delays):6.0f} {median(delays[:third]):12.0f} {median(delays[-third:]):11.0f}"
    )


def main():
    urls = multiprocessing.Queue()
    multiprocessing.Process(target=serve, args=(urls,), daemon=True).start()
    url = urls.get()
    with tempfile.TemporaryDirectory() as home:
        os.environ |= {"TURNKEEP_HOME": home, "TERM": "xterm-256color", "COLORTERM": "truecolor"}
        store_session("short", 10)
        store_session("long", 2000)
        for name in sys.argv[1:] or ("launch", "keys"):
            {"launch": launch, "keys": keys}[name](url)
    print(f"Load average: {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")


if __name__ == "__main__":
    main()
