"""The two gateways, each as one process with its defaults, on loopback and with made-up keys."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import psutil

from turnkeep.core import paths

LITELLM_VERSION = "1.108.22"
KEY = "sk-benchmark-key-that-opens-nothing"
_START_SECONDS = 600


@dataclass
class Server:
    url: str
    process: psutil.Process

    def _family(self):
        return [self.process, *self.process.children(recursive=True)]

    def cpu_seconds(self):
        return sum(sum(each.cpu_times()[:2]) for each in self._family())

    def resident_mib(self):
        return sum(each.memory_info().rss for each in self._family()) / 2**20


def peer_environment():
    """LiteLLM's own virtual environment, on this Python. It is made once, and kept."""
    folder = paths.cache_folder() / "benchmarks" / f"litellm-{LITELLM_VERSION}"
    if not folder.exists():
        subprocess.run(["uv", "venv", "-q", "--python", sys.executable, folder], check=True)
    # With httptools, uvicorn parses HTTP as quickly for LiteLLM as it does for turnkeep.
    packages = [f"litellm[proxy]=={LITELLM_VERSION}", "httptools"]
    subprocess.run(["uv", "pip", "install", "-q", "--python", folder, *packages], check=True)
    return folder


def turnkeep(upstream, folder):
    command = [sys.executable, "-m", "turnkeep", "serve", "--upstream", upstream, "--key", KEY]
    return _running(command, {"TURNKEEP_HOME": str(folder)}, folder / "turnkeep.log")


def litellm(upstream, folder):
    model = {"model": "hosted_vllm/scripted", "api_base": upstream, "api_key": "unused"}
    config = {
        "model_list": [{"model_name": "scripted", "litellm_params": model}],
        "general_settings": {"master_key": KEY},
    }
    (folder / "litellm.yaml").write_text(json.dumps(config))
    command = [peer_environment() / "bin" / "litellm", "--config", folder / "litellm.yaml"]
    offline = {
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
        "LITELLM_MODE": "PRODUCTION",
    }
    return _running([*command, "--telemetry", "False"], offline, folder / "litellm.log")


@contextmanager
def _running(command, variables, log):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    # None of this shell's keys or proxies.
    env = {"PATH": os.environ["PATH"], "HOME": str(log.parent), **variables}
    with (
        log.open("w") as output,
        subprocess.Popen(command, env=env, cwd=log.parent, stdout=output, stderr=output) as process,
    ):
        try:
            _wait_for(port, process, log)
            yield Server(f"http://127.0.0.1:{port}", psutil.Process(process.pid))
        finally:
            process.kill()


def _wait_for(port, process, log):
    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.2)
    sys.exit(f"The server did not start:\n{log.read_text()[-3000:]}")
