"""The scripted server of the benchmarks: ready bytes, in a process of its own.

The prompt names the workload. It prints its URL, and ends when its input closes.
"""

import json
import socket
import sys
import threading
import time
from contextlib import suppress
from functools import cache

from workloads import WORKLOADS

from turnkeep.testing import Script, stream_events
from turnkeep.testing.script import frame

HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: %b\r\ntransfer-encoding: chunked\r\n\r\n"
MODELS = json.dumps({"data": [{"id": "claude-sonnet-4-6"}], "has_more": False}).encode()


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


@cache
def reply(name, round_number):
    workload = WORKLOADS[name]
    script = Script(workload.blocks(round_number), delta_size=workload.delta_size)
    message = script.message("claude-sonnet-4-6") | {"stop_sequence": None}
    return json.dumps(message).encode(), [
        frame(each) for each in stream_events(message, script.cut)
    ]


def answer(connection, body):
    name = next(name for name in WORKLOADS if f"workload:{name}.".encode() in body)
    whole, frames = reply(name, body.count(b'"tool_result"'))
    if b'"stream":true' not in body and b'"stream": true' not in body:
        connection.sendall(HEAD % b"application/json" + chunk(whole) + chunk(b""))
    elif gap := WORKLOADS[name].gap:
        connection.sendall(HEAD % b"text/event-stream")
        for each in frames[:-1]:
            connection.sendall(chunk(each))
            time.sleep(gap)
        connection.sendall(chunk(frames[-1]) + chunk(b""))
    else:
        connection.sendall(HEAD % b"text/event-stream" + chunk(b"".join(frames)) + chunk(b""))


def serve(connection):
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with suppress(OSError), connection, connection.makefile("rb") as reader:
        while request_line := reader.readline():
            headers = dict(line.lower().split(b":", 1) for line in iter(reader.readline, b"\r\n"))
            body = reader.read(int(headers.get(b"content-length", 0)))
            if request_line.startswith(b"GET"):
                connection.sendall(HEAD % b"application/json" + chunk(MODELS) + chunk(b""))
            else:
                answer(connection, body)


def accept(listener):
    while True:
        threading.Thread(target=serve, args=(listener.accept()[0],), daemon=True).start()


if __name__ == "__main__":
    listener = socket.create_server(("127.0.0.1", 0), backlog=2048)
    threading.Thread(target=accept, args=(listener,), daemon=True).start()
    print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    sys.stdin.read()
