"""The child process. It takes its order on standard input, and reports in JSON lines.

It is a process of its own because llama.cpp logs freely and a native crash would end its host.
"""

import json
import os
import sys
import threading
from pathlib import Path
from typing import Any

import psutil

from turnkeep.util.jsonio import Json

_DEFAULT_WINDOW = 8192


def main() -> None:
    order = json.loads(sys.stdin.readline())
    reports = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Whatever the libraries print goes to the log.
    watcher = threading.Thread(target=_end_with_parent)
    watcher.start()

    def report(**fields: Any) -> None:
        reports.write(json.dumps(fields) + "\n")

    try:
        if order["path"]:
            path = Path(order["path"])
        else:
            from turnkeep.local.built_in import obtain

            path = obtain(report)
        report(progress=f"Loading {order['name']}")
        server = _serve(path, order)
        report(url=server.listening_address)
    except Exception as error:
        report(error=str(error))
        os._exit(1)
    watcher.join()


def _end_with_parent() -> None:
    """The system closes the pipe however the parent ends, `kill -9` included."""
    sys.stdin.read()
    os._exit(0)


def _serve(path: Path, order: Json) -> Any:
    import xllamacpp

    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise ValueError(f"{path} is not a GGUF file.")
    params = xllamacpp.CommonParams()
    params.model.path, params.model_alias = str(path), {order["name"]}
    params.n_ctx, params.n_parallel = order["window"] or _DEFAULT_WINDOW, 1
    params.hostnames, params.port, params.api_keys = ["127.0.0.1"], 0, [order["key"]]
    params.offline, params.ui = True, False
    if not order["path"]:
        params.sampling.temp = 0.0  # A model this small calls tools reliably only when greedy.
    # With every core in use, llama.cpp slows tenfold as soon as anything else runs.
    threads = max(1, min(8, (psutil.cpu_count(logical=False) or 2) - 1))
    params.cpuparams.n_threads = params.cpuparams_batch.n_threads = threads
    return xllamacpp.Server(params)


if __name__ == "__main__":
    main()
