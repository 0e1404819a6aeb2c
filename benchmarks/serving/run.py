"""Serving: uv run --all-extras benchmarks/serving/run.py [cpu] [memory]

Each server is a process of its own, and only its CPU and memory count. Every reader must get the
whole answer, and every store must hold it.
"""

import asyncio
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

import aiohttp
import psutil
from environments import python, variables
from processes import scripted_server
from workloads import WORKLOADS, prompt

from turnkeep.core.listening import allow_sockets, listen, url_of

CONTENDERS = {"turnkeep": None, "pydantic_ai": "serving", "agno": "serving"}
# The workload, how many readers ask at once, and the turns of one run.
CASES = [("short", 1, 20), ("short", 16, 32), ("chat", 1, 2), ("chat", 16, 16)]
REPEATS = 3


class Server:
    def __init__(self, name, url, process, folder):
        self.name, self.url, self.process, self.folder = name, url, process, folder

    def cpu(self):
        return time.clock_gettime((~self.process.pid << 3) | 2)  # Linux's clock of that process.

    async def ask(self, http, workload):
        id, text = os.urandom(8).hex(), prompt(workload)
        if self.name == "agno":
            form = {"message": text, "stream": "true", "session_id": id, "user_id": "ann"}
            request = http.post(f"{self.url}/agents/agent/runs", data=form)
        else:
            message = {"id": f"m{id}", "role": "user", "parts": [{"type": "text", "text": text}]}
            body = {"id": id, "messages": [message], "trigger": "submit-message"}
            request = http.post(f"{self.url}/vercel", json=body, headers={"x-user": "ann"})
        async with request as response:
            body = await response.text()
        events = [json.loads(line[6:]) for line in body.splitlines() if line.startswith("data: {")]
        answer = "".join(
            each.get("delta") or each.get("content") or ""
            for each in events
            if each.get("type") == "text-delta" or each.get("event") == "RunContent"
        )
        assert answer == WORKLOADS[workload].answer, f"{self.name} gave {body[-1000:]}"

    async def load(self, workload, readers, turns):
        async def read(http):
            for _ in range(turns // readers):
                await self.ask(http, workload)

        options = {"connector": aiohttp.TCPConnector(limit=0), "timeout": aiohttp.ClientTimeout()}
        async with aiohttp.ClientSession(**options) as http:
            await asyncio.gather(*(read(http) for _ in range(readers)))

    def cpu_for_a_turn(self, workload, readers, turns):
        before = self.cpu()
        asyncio.run(self.load(workload, readers, turns))
        return (self.cpu() - before) / turns

    def check_stored(self, workload):
        answer = WORKLOADS[workload].answer.encode()[:60]
        files = Path(self.folder).glob("store.db*")
        assert any(answer in file.read_bytes() for file in files), f"{self.name} stored nothing"


@contextmanager
def started(name, model_url):
    with tempfile.TemporaryDirectory() as folder, listen("127.0.0.1", 0) as listener:
        program = [python(CONTENDERS[name]), Path(__file__).with_name("apps.py"), name, model_url]
        program += [f"{folder}/store.db", str(listener.fileno())]
        place = {"env": variables(model_url, folder), "cwd": folder}
        with subprocess.Popen(program, pass_fds=[listener.fileno()], **place) as process:
            try:
                server = Server(name, url_of(listener), psutil.Process(process.pid), folder)
                listener.close()
                asyncio.run(server.load("warm-up", 1, 4))
                yield server
            finally:
                process.kill()


def cpu(model_url):
    print("| CPU for a turn, ms |", " | ".join(CONTENDERS), "| Of the best peer |")
    with ExitStack() as stack:
        servers = [stack.enter_context(started(name, model_url)) for name in CONTENDERS]
        for workload, readers, turns in CASES:
            runs = [
                [each.cpu_for_a_turn(workload, readers, turns) for each in servers]
                for _ in range(REPEATS)
            ]
            ours, *peers = least = [min(own) for own in zip(*runs, strict=True)]
            figures = " | ".join(f"{1000 * each:.1f}" for each in least)
            title = f"{WORKLOADS[workload].title}, {readers} at once"
            print(f"| {title} | {figures} | {ours / min(peers):.0%} |", flush=True)
            for each in servers:
                each.check_stored(workload)


def memory(model_url):
    async def most_at_once():
        async with aiohttp.ClientSession() as http, http.get(f"{model_url}/most") as response:
            return await response.json()

    crowd = WORKLOADS["throng"].conversations
    with started("turnkeep", model_url) as server:
        seconds = server.cpu_for_a_turn("throng", crowd, crowd)
        status = Path(f"/proc/{server.process.pid}/status").read_text()
    peak = int(status.partition("VmHWM:")[2].split()[0]) / 1024
    print(
        f"{asyncio.run(most_at_once()):,} turns streamed at once, each to a reader: {peak:.0f} MiB "
        f"at the peak, and {1000 * seconds:.1f} ms of CPU for each."
    )


if __name__ == "__main__":
    allow_sockets(8192)
    with scripted_server() as url:
        for name in sys.argv[1:] or ("cpu", "memory"):
            {"cpu": cpu, "memory": memory}[name](url)
