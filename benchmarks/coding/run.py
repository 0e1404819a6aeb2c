"""What the sandbox and snapshots add, and the search beside ripgrep, in a small and a large folder.

    python benchmarks/coding/run.py [sandbox] [search] [snapshots]

Each figure is the median of whole turns against a scripted endpoint, with the cases interleaved.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from turnkeep import Agent
from turnkeep.testing import ScriptedEndpoint, tool_use
from turnkeep.toolsets import Workspace

ROUNDS = 15


def make_repository(folder, files):
    for number in range(files):
        path = folder / f"package{number // 1000}/module{number // 20}/file{number}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(f"def f{number}_{n}(x):\n    return x + {n}\n" for n in range(60)))
    (folder / ".gitignore").write_text("__pycache__/\n*.py[cod]\n*.log\nbuild/\n.env\n")
    (folder / ".env").write_text("PASSWORD=none\n")
    (folder / "package0/notes.txt").write_text("needle\n")
    subprocess.run(["git", "init", "-q"], cwd=folder, check=True)
    time.sleep(1)  # Git reads again what was written within a second of its index.


def turn(endpoint, workspace, name, arguments, expected, hooks=False):
    parts = {"tools": workspace.tools, "hooks": workspace.hooks * hooks}
    agent = Agent(**endpoint.config, **parts, store="default")

    def run():
        endpoint.reply(tool_use(name, arguments)).reply("Done.")
        with agent.session(os.urandom(8).hex()).stream("Go.") as stream:
            (result,) = (event for event in stream if event.type == "tool_result")
        assert expected in result.content, result.content

    return run


def medians(*cases):
    times = [[] for _ in cases]
    for _ in range(ROUNDS):
        for case, own in zip(cases, times, strict=True):
            start = time.perf_counter()
            case()
            own.append(1000 * (time.perf_counter() - start))
    return [statistics.median(own) for own in times]


def sandbox(endpoint, folder):
    call = "shell", {"command": "echo ran"}, "ran"
    bare, boxed = medians(
        turn(endpoint, Workspace(folder, allow=["shell"]), *call),
        turn(endpoint, Workspace(folder, mode="auto"), *call),
    )
    print(f"  the sandbox adds {boxed - bare:.0f} ms to {bare:.0f}")


def search(endpoint, folder):
    def ripgrep(*words):
        return lambda: subprocess.run(
            ["rg", *words, "."], cwd=folder, capture_output=True, check=True
        )

    workspace = Workspace(folder)
    for name, arguments, words in [
        ("grep", {"pattern": "needle"}, ["-n", "needle"]),
        ("grep", {"pattern": r"n\w+dle$"}, ["-n", r"n\w+dle$"]),
        ("list", {"glob": "*.txt"}, ["--files", "-g", "*.txt"]),
    ]:
        ours, theirs = medians(
            turn(endpoint, workspace, name, arguments, "notes.txt"), ripgrep(*words)
        )
        print(f"  {name} {arguments}: {ours:.0f} ms, ripgrep {theirs:.0f} ({ours / theirs:.1f}x)")


def snapshots(endpoint, folder):
    workspace = Workspace(folder, allow=["shell"])
    call = "shell", {"command": "date +%N | tee stamp; echo ran"}, "ran"
    plain, recorded = (turn(endpoint, workspace, *call, hooks) for hooks in (False, True))
    plain()
    start = time.perf_counter()
    turn(endpoint, workspace, "list", {}, "package0", hooks=True)()
    answered = time.perf_counter()
    recorded()
    print(
        f"  the first snapshot takes {time.perf_counter() - start:.1f} s; "
        f"a turn that only reads meanwhile, {1000 * (answered - start):.0f} ms"
    )
    without, with_them = medians(plain, recorded)
    print(f"  later, the two around a command add {with_them - without:.0f} ms to its turn")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, ScriptedEndpoint() as endpoint:
        os.environ["TURNKEEP_HOME"] = f"{scratch}/home"
        for files in (500, 50_000):
            print(f"{files:,} files")
            make_repository(folder := Path(scratch, str(files)), files)
            for name in sys.argv[1:] or ["sandbox", "search", "snapshots"]:
                globals()[name](endpoint, folder)
