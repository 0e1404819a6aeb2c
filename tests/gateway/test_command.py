"""`turnkeep serve` as a process of its own."""

import json
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import pytest
from gateway.rig import DONE, HOLD, KEY, PATIENCE, UPSTREAM_KEY, Client, delta, finish, user
from support import run_turnkeep, turnkeep_command

needs_signals = pytest.mark.skipif(sys.platform == "win32", reason="sends SIGTERM")


@contextmanager
def serving(upstream, *flags):
    command = turnkeep_command("serve", "--upstream", upstream.url, "--port", 0, *flags)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as process:
        try:
            client = Client(process.stdout.readline().split()[-1])
            with client.http:
                yield process, client
        finally:
            process.terminate()


def wait_until_closed(port):
    while True:
        try:
            socket.create_connection(("127.0.0.1", port)).close()
        except ConnectionError:
            return
        time.sleep(0.05)


@needs_signals
@pytest.mark.parametrize("workers", [1, 2])
def test_sigterm_lets_a_stream_finish_and_takes_no_new_one(upstream, workers):
    go_on = threading.Event()
    upstream.stream(delta(content="So"), go_on, finish(), DONE)

    with serving(upstream, "--key", KEY, "--workers", workers) as (process, client):
        with client.listen() as events:
            process.send_signal(signal.SIGTERM)
            wait_until_closed(client.http.base_url.port)
            go_on.set()
            assert list(events)[-1]["type"] == "message_stop"

        assert process.wait(PATIENCE) == 0
        assert [json.loads(line)["status"] for line in process.stderr] == [200]


@needs_signals
def test_stream_that_outlasts_the_drain_ends_in_an_error(upstream):
    upstream.stream(delta(content="So"), HOLD)

    with serving(upstream, "--key", KEY, "--drain-seconds", 0) as (process, client):
        with client.listen() as events:
            process.send_signal(signal.SIGTERM)
            assert list(events)[-1]["error"]["type"] == "overloaded_error"

        assert process.wait(PATIENCE) == 0
        assert "Traceback" not in process.stderr.read()


@needs_signals
def test_generated_key_works_and_the_log_has_one_clean_line_a_request(upstream):
    upstream.stream(delta(content="private"), finish() | {"usage": {"completion_tokens": 3}})
    upstream.answer({"error": f"Cannot take private with {UPSTREAM_KEY}"}, 400)

    with serving(upstream, "--upstream-key", UPSTREAM_KEY) as (process, client):
        key = process.stdout.readline().split()[-1]
        responses = [client.post()]
        client.http.headers["x-api-key"] = key
        responses += [client.post(messages=[user("private")], model="a\n\x1b[2J") for _ in range(2)]
        responses += [client.post(private=1), client.http.get(f"/{key}?key={key}")]
        process.terminate()
        log = process.stderr.read()

    lines = [json.loads(line) for line in log.splitlines()]
    assert [line["status"] for line in lines] == [401, 200, 400, 400, 404]
    assert [line["id"] for line in lines] == [each.headers["request-id"] for each in responses]
    assert lines[1]["output_tokens"] == 3
    assert [word for word in ("private", key, KEY, UPSTREAM_KEY, "\x1b") if word in log] == []


def test_metrics_add_up_over_the_workers(upstream):
    with serving(upstream, "--key", KEY, "--workers", 2) as (_, client):
        for _ in range(8):
            client.http.post("/v1/other", headers={"connection": "close"})
        counted = 'requests_total{key="default",model="other",status="404"} 8.0'
        # A request is counted just after its last byte.
        assert any(counted in client.http.get("/metrics").text for _ in range(200))


def test_port_in_use_is_a_plain_message(upstream):
    result = run_turnkeep("serve", "--upstream", upstream.url, "--port", upstream.server_port)

    assert result.returncode == 2
    assert "Cannot listen" in result.stderr and "Traceback" not in result.stderr


def test_gateway_loads_neither_the_sdk_nor_the_provider():
    code = "import sys, turnkeep.gateway.server; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()

    assert not {"anthropic", "anthropic_plugins", "pypdf"} & set(loaded)
