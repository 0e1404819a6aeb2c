"""Starting the child that serves a local model, once for each model and process."""

import asyncio
import atexit
import secrets
import subprocess
import sys
import tempfile
import threading
from concurrent import futures
from importlib.util import find_spec
from pathlib import Path

from turnkeep.core.errors import ConfigError, ProviderError
from turnkeep.core.events import Emit, NoticeEvent
from turnkeep.core.paths import expanded
from turnkeep.core.secrets import Secret
from turnkeep.util.forks import reset_after_fork
from turnkeep.util.jsonio import Json, dumps, loads
from turnkeep.util.text import one_line

BUILT_IN = "granite-4.0-350m"
_POLL_SECONDS = 0.1


async def serve(model: str | None, window: int | None, emit: Emit | None) -> Json:
    """The settings that reach the model, once it is up."""
    if find_spec("xllamacpp") is None:
        raise ConfigError(
            "The local model needs the `local` extra. In turnkeep's folder, run "
            '`pip install ".[local]"`, or add `--extra local` to `uv run`.'
        )
    child, told = _children.get(_gguf_file(model), window), None
    while not child.ready.done():
        if emit and child.progress is not told:
            told = child.progress
            emit(NoticeEvent("progress", told["progress"], told))
        await asyncio.sleep(_POLL_SECONDS)
    return child.ready.result()


def _gguf_file(model: str | None) -> Path | None:
    if model in (None, BUILT_IN):
        return None
    path = expanded(str(model)).absolute()
    if not path.is_file():
        raise ConfigError(
            f"A local model is a .gguf file, and there is no file {model}. Check the path, leave "
            "the model out for the built-in one, or set local=false."
        )
    return path


class _Child:
    def __init__(self, path: Path | None, window: int | None) -> None:
        self.ready: futures.Future[Json] = futures.Future()
        self.progress: Json = {"progress": "Starting the local model"}
        self._name = path.stem if path else BUILT_IN
        self._key = Secret(secrets.token_hex(16))  # Other users of this machine can reach loopback.
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "turnkeep.local.child"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            bufsize=0,
            start_new_session=True,  # Ctrl-C cancels a turn; it must not end the server.
        )
        assert self.process.stdin
        order = {"path": path and str(path), "name": self._name, "window": window}
        self.process.stdin.write(dumps(order | {"key": self._key.reveal()}) + b"\n")
        threading.Thread(target=self._listen, name="turnkeep-local", daemon=True).start()

    def _listen(self) -> None:
        assert self.process.stdout
        problem = None
        for line in self.process.stdout:
            report = loads(line)
            if "progress" in report:
                self.progress = report
            elif "error" in report:
                problem = report["error"]
            else:
                endpoint = {"base_url": report["url"], "api_key": self._key, "model": self._name}
                return self.ready.set_result(endpoint)
        self.process.wait()
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").splitlines()
        cause = problem or next((each for each in lines if "error" in each.lower()), "it ended")
        words = f"The local model did not start: {one_line(cause, 400)}"
        return self.ready.set_exception(ProviderError(words, category="local"))


class _Children:
    def __init__(self) -> None:
        self._running: dict[tuple[Path | None, int | None], _Child] = {}
        self.reset()
        reset_after_fork(self)
        atexit.register(self._stop_all)

    def reset(self) -> None:
        # A child ends when its input closes, so a forked process must not hold that open.
        for child in self._running.values():
            if child.process.stdin:
                child.process.stdin.close()
        self._running = {}
        self._lock = threading.Lock()

    def get(self, path: Path | None, window: int | None) -> _Child:
        with self._lock:
            child = self._running.get((path, window))
            if child is None or child.process.poll() is not None:
                child = self._running[path, window] = _Child(path, window)
            return child

    def _stop_all(self) -> None:
        for child in self._running.values():
            child.process.kill()
            child.process.wait()


_children = _Children()
