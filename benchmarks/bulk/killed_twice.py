"""Run `turnkeep map --job` against a server with a rate limit, and kill it twice on the way.

Prints a report as JSON, and fails unless each input ends with exactly one result, its own.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

from turnkeep.testing import Raw, Script, ScriptedEndpoint


class Limited:
    """A bucket that holds one second's requests, and a `retry-after` in whole seconds."""

    def __init__(self, rate):
        self.answered, self.refused = Counter(), 0
        self._rate = self._tokens = rate
        self._filled, self._lock = time.monotonic(), threading.Lock()

    def __call__(self, request):
        prompt = request.body["messages"][0]["content"][0]["text"]
        with self._lock:
            now = time.monotonic()
            self._tokens = min(self._rate, self._tokens + (now - self._filled) * self._rate)
            self._filled = now
            if self._tokens < 1:
                self.refused += 1
                wait = str(math.ceil((1 - self._tokens) / self._rate))
                return Raw.error(429, "rate_limit_error", "Slow down", {"retry-after": wait})
            self._tokens -= 1
            self.answered[prompt] += 1
        return Script([prompt.upper()])


def run(command, home, kill_after=None):
    """The lines that one run printed."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith("ANTHROPIC_")}
    environment["TURNKEEP_HOME"] = home
    lines = []
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
        for line in process.stdout:
            lines.append(json.loads(line))
            if len(lines) == kill_after:
                process.kill()
                break
    return lines


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--inputs", type=int, default=5000)
    parser.add_argument("--rate", type=float, default=20, help="requests a second")
    options = parser.parse_args()
    size, server = options.inputs, Limited(options.rate)
    with ScriptedEndpoint() as endpoint, tempfile.TemporaryDirectory() as home:
        endpoint.responder = server
        inputs = Path(home, "inputs.jsonl")
        inputs.write_text("".join(f'"prompt {key}"\n' for key in range(1, size + 1)))
        settings = [f"--set={key}={value}" for key, value in endpoint.config.items()]
        command = [sys.executable, "-m", "turnkeep", "map", inputs, "--job", "proof", *settings]
        began, when_printed = time.monotonic(), {}
        for kill_after in (size // 3, 2 * size // 3, None):
            lines = run(command, home, kill_after)
            for prompt in (f"prompt {line['key']}" for line in lines):
                when_printed.setdefault(prompt, server.answered[prompt])
    right = {line["key"] for line in lines if line.get("text") == f"PROMPT {line['key']}"}
    asked_again = sum(server.answered[prompt] - count for prompt, count in when_printed.items())
    report = {
        "results": len(lines),
        "distinct and right": len(right),
        "asked again after its result was printed": asked_again,
        "answered twice, in flight at a kill": server.answered.total() - len(server.answered),
        "refused with 429": server.refused,
        "seconds": round(time.monotonic() - began, 1),
        "seconds that the limit allows at best": round(size / options.rate, 1),
    }
    print(json.dumps(report, indent=2))
    sys.exit(not (len(lines) == len(right) == size and asked_again == 0))


if __name__ == "__main__":
    main()
