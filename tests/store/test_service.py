"""examples/service, as two workers on one store."""

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack

import httpx2
import pytest
from support import ROOT

pytest.importorskip("uvicorn")


@pytest.fixture
def workers(endpoint, postgres):
    """Each on a port of its own, so that a test can choose between them."""
    settings = {
        "STORE": postgres,
        "ANTHROPIC_BASE_URL": endpoint.url,
        "ANTHROPIC_API_KEY": endpoint.config["api_key"],
    }
    command = [sys.executable, "-m", "uvicorn", "--app-dir", ROOT / "examples/service", "app:app"]
    with ExitStack() as stack:

        def start():
            with socket.create_server(("127.0.0.1", 0)) as listener:
                url, fd = f"http://127.0.0.1:{listener.getsockname()[1]}", listener.fileno()
                worker = subprocess.Popen(
                    [*command, "--fd", str(fd)], env=os.environ | settings, pass_fds=[fd]
                )
            stack.enter_context(worker)
            stack.callback(worker.kill)
            client = httpx2.Client(base_url=url, headers={"x-user": "ann"}, timeout=100)
            return stack.enter_context(client)

        yield start(), start()


def events(response):
    return [json.loads(line[6:]) for line in response.read().decode().splitlines() if line]


def test_any_worker_streams_refuses_and_cancels(endpoint, workers):
    one, other = workers
    endpoint.reply("Hello from afar").reply("Endless", fault="stall")

    streamed = events(one.post("/sessions/s/turns", json={"prompt": "Hi"}))
    assert "".join(e["text"] for e in streamed if e["type"] == "text") == "Hello from afar"

    with other.stream("POST", "/sessions/s/turns", json={"prompt": "More"}) as stalled:
        for worker in workers:
            assert worker.post("/sessions/s/turns", json={"prompt": "Me"}).status_code == 409
        cancelled = one.post(f"/requests/{stalled.headers['x-request-id']}/cancel")
        assert cancelled.json() == {"cancelled": True}
        assert events(stalled)[-1]["category"] == "cancelled"

    assert [each["id"] for each in one.get("/sessions?q=afar").json()] == ["s"]
    assert one.get("/sessions/s").json()[2]["content"] == "More"
    assert one.get("/sessions/s", headers={"x-user": "bob"}).status_code == 404
    assert one.post("/sessions/s/turns", content=b"[").status_code == 400
