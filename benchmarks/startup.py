"""Wall time of whole commands, each in a new process, beside the import of the SDK."""

import subprocess
import sys
import time
from pathlib import Path

from environments import python
from workloads import MODEL, WORKLOADS, prompt

IMPORT = 'python -c "import anthropic"'
REPEATS = 5
_ANSWER = WORKLOADS["short"].answer
_ASK = [prompt("short"), "-m"]
# By workload: the title, the environment, the command, and what its output must hold.
COMMANDS = {
    "cold": [
        ("turnkeep ask", None, ["turnkeep", "ask", *_ASK, MODEL, "--profile=anthropic"], _ANSWER),
        ("llm", "llm", ["llm", *_ASK, f"anthropic/{MODEL}"], _ANSWER),
    ],
    "help": [
        ("turnkeep --help", None, ["turnkeep", "--help"], "Usage"),
        ("llm --help", "llm", ["llm", "--help"], "Usage"),
        ("turnkeep sessions list", None, ["turnkeep", "sessions", "list"], prompt("short")),
        ("llm logs list", "llm", ["llm", "logs", "list"], prompt("short")),
    ],
}


def measure(names, environments, variables):
    """The least seconds of each command, by title. They take turns, to share any noise."""

    def of(names):
        return [each for name in names for each in COMMANDS[name] if each[1] in environments]

    for command in of(["cold"]):  # So that there is a session to list.
        _time(*command, variables)
    commands = [(IMPORT, None, ["python", "-c", "import anthropic"], ""), *of(names)]
    rounds = [[_time(*command, variables) for command in commands] for _ in range(REPEATS)]
    return {command[0]: min(each[at] for each in rounds) for at, command in enumerate(commands)}


def _time(title, environment, command, expected, variables):
    program = Path(python(environment)).with_name(command[0])
    began = time.perf_counter()
    done = subprocess.run(
        [program, *command[1:]], env=variables, input="", capture_output=True, text=True, timeout=60
    )
    seconds = time.perf_counter() - began
    if done.returncode or expected not in done.stdout:
        sys.exit(f"{title} went wrong:\n{done.stdout}{done.stderr}")
    return seconds
