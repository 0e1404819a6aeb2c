"""The child process. It takes its order on standard input, and reports in JSON lines.

It is a process of its own because llama.cpp logs freely and a native crash would end its host.
"""

import json
import os
import shutil
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
from filelock import FileLock

from turnkeep.core import paths
from turnkeep.util.jsonio import Json

REPOSITORY = "ibm-granite/granite-4.0-350m"
REVISION = "bd8a1497065c0d6ba1ef19af6b0d2b14bacf71c2"
_FILES = ("config.json", "tokenizer.json", "chat_template.jinja", "model.safetensors")

Report = Callable[..., None]
_DEFAULT_WINDOW = 8192


def _built_in(report: Report) -> Path:
    """Downloaded and converted once. It appears whole or not at all, so a run may be cut short."""
    folder = paths.cache_folder() / "local"
    model = folder / f"granite-4.0-350m-{REVISION[:8]}-q8_0.gguf"
    if model.exists():
        return model
    folder.mkdir(parents=True, exist_ok=True)
    report(progress=f"Fetching {REPOSITORY} from Hugging Face (700 MB, once)")
    with FileLock(folder / "lock"):
        if not model.exists():
            from turnkeep.local.granite import write_gguf

            download, draft = folder / "download", folder / "draft.gguf"
            _download(download, report)
            report(progress="Converting the model (once)")
            write_gguf(download, draft)
            draft.replace(model)
            shutil.rmtree(download)
    return model


def _download(folder: Path, report: Report) -> None:
    from huggingface_hub import hf_hub_download
    from tqdm import tqdm

    class Progress(tqdm):  # type: ignore[misc]
        def __init__(self, *arguments: Any, **options: Any) -> None:
            options.pop("name", None)
            super().__init__(*arguments, **options | {"disable": False})

        def display(self, *_: Any, **__: Any) -> None:
            if (self.total or 0) > 10**8:
                words = f"Downloading {REPOSITORY}: {self.n // 10**6} of {self.total // 10**6} MB"
                report(progress=words, done=self.n, total=self.total)

    try:
        for name in _FILES:
            hf_hub_download(
                REPOSITORY, name, revision=REVISION, local_dir=folder, tqdm_class=Progress
            )
    except Exception as error:
        raise OSError(
            f"cannot download {REPOSITORY} ({type(error).__name__}). Check the network and the "
            f"space in {folder}, then run it again."
        ) from None


def main() -> None:
    order = json.loads(sys.stdin.readline())
    reports = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Whatever the libraries print goes to the log.
    watcher = threading.Thread(target=_end_with_parent)
    watcher.start()

    def report(**fields: Any) -> None:
        reports.write(json.dumps(fields) + "\n")

    try:
        path = Path(order["path"]) if order["path"] else _built_in(report)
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
