"""The CPU of whole commands, each in a new process, beside the import of the SDK."""

import resource
import subprocess
import sys
from pathlib import Path

from environments import python
from workloads import MODEL, WORKLOADS, prompt

IMPORT = 'python -c "import anthropic"'
REPEATS = 3
_ANSWER = WORKLOADS["short"].answer
_ASK = [prompt("short"), "-m"]
# The title, the environment, the command, and what its output must hold.
COMMANDS = [
    (IMPORT, None, ["python", "-c", "import anthropic"], ""),
    ("turnkeep ask", None, ["turnkeep", "ask", *_ASK, MODEL, "--profile=anthropic"], _ANSWER),
    ("llm", "llm", ["llm", *_ASK, f"anthropic/{MODEL}"], _ANSWER),
    ("turnkeep --help", None, ["turnkeep", "--help"], "Usage"),
    ("llm --help", "llm", ["llm", "--help"], "Usage"),
    ("turnkeep sessions list", None, ["turnkeep", "sessions", "list"], prompt("short")),
    ("llm logs list", "llm", ["llm", "logs", "list"], prompt("short")),
]


def measure(variables):
    """The least seconds of each command, by title. They take turns, to share any noise."""
    rounds = [[_time(*command, variables) for command in COMMANDS] for _ in range(REPEATS)]
    return {command[0]: min(each[at] for each in rounds) for at, command in enumerate(COMMANDS)}


def _cpu_of_children():
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def _time(title, environment, command, expected, variables):
    program = Path(python(environment)).with_name(command[0])
    began = _cpu_of_children()
    done = subprocess.run(
        [program, *command[1:]],
        env=variables,
        input="",
        capture_output=True,
        text=True,
        timeout=300,
    )
    seconds = _cpu_of_children() - began
    if done.returncode or expected not in done.stdout:
        sys.exit(f"{title} went wrong:\n{done.stdout}{done.stderr}")
    return seconds
