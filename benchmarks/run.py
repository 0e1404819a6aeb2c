"""Client CPU of turnkeep beside the SDK's stream helper: uv run benchmarks/run.py [WORKLOAD...]"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from clients import CLIENTS
from workloads import WORKLOADS

HERE = Path(__file__).parent
REPEATS = "3"


def main(names):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        subprocess.Popen([sys.executable, HERE / "server.py"], **pipes) as server,
        tempfile.TemporaryDirectory() as home,
    ):
        url, env = (
            server.stdout.readline().strip(),
            os.environ | {"TURNKEEP_HOME": home, "TMPDIR": home},
        )
        seconds = {
            client: json.loads(
                subprocess.check_output(
                    [sys.executable, HERE / "clients.py", client, url, REPEATS, *names], env=env
                )
            )
            for client in CLIENTS
        }
    print(f"| CPU, ms | {' | '.join(CLIENTS)} | sync | async |\n|{'---|' * (len(CLIENTS) + 3)}")
    for name in names:
        cells = [f"{seconds[client][name] * 1000:.0f}" for client in CLIENTS]
        for way in ("sync", "async"):
            cells.append(
                f"{seconds[f'SDK helper {way}'][name] / seconds[f'turnkeep {way}'][name]:.1f}x"
            )
        print(f"| {WORKLOADS[name].title} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main(sys.argv[1:] or [name for name in WORKLOADS if name != "warm-up"])
