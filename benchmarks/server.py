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

from workloads import MODEL, WORKLOADS, prompt

from turnkeep.testing import Script, stream_events
from turnkeep.testing.script import frame

HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: %b\r\ntransfer-encoding: chunked\r\n\r\n"
MODELS = json.dumps({"data": [{"id": MODEL}], "has_more": False}).encode()
PATIENCE = 3


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


@cache
def reply(name, round_number):
    workload = WORKLOADS[name]
    script = Script(workload.blocks(round_number), delta_size=workload.delta_size)
    message = script.message(MODEL) | {"stop_sequence": None}
    return [frame(each) for each in stream_events(message, script.cut)]


class Gate:
    """Holds the streams of a crowd until all are open, or until no more seem to come."""

    def __init__(self):
        self.lock = threading.Lock()
        self.opened, self.waiting, self.arrived, self.most = threading.Event(), 0, 0.0, 0

    def pass_with(self, crowd):
        with self.lock:
            opened, self.arrived = self.opened, time.monotonic()
            self.waiting += 1
        while not opened.is_set():
            with self.lock:
                is_due = self.waiting == crowd or time.monotonic() - self.arrived > PATIENCE
                if is_due and opened is self.opened:
                    self.most = max(self.most, self.waiting)
                    self.opened, self.waiting = threading.Event(), 0
                    opened.set()
            opened.wait(1)

    def take_most(self):
        most, self.most = self.most, 0
        return most


gate = Gate()


def answer(connection, body):
    name = next(name for name in WORKLOADS if prompt(name).encode() in body)
    if b'"stream":true' not in body and b'"stream": true' not in body:
        raise OSError("Every client must ask for a stream.")
    workload, frames = WORKLOADS[name], reply(name, body.count(b'"tool_result"'))
    head = HEAD % b"text/event-stream"
    if not workload.gap:
        connection.sendall(head + chunk(b"".join(frames)) + chunk(b""))
        return
    connection.sendall(head + chunk(frames[0]))
    if workload.conversations > 1:
        gate.pass_with(workload.conversations)
    for each in frames[1:-1]:
        connection.sendall(chunk(each))
        time.sleep(workload.gap)
    connection.sendall(chunk(frames[-1]) + chunk(b""))


def serve(connection):
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with suppress(OSError), connection, connection.makefile("rb") as reader:
        while request_line := reader.readline():
            headers = dict(line.lower().split(b":", 1) for line in iter(reader.readline, b"\r\n"))
            body = reader.read(int(headers.get(b"content-length", 0)))
            if request_line.startswith(b"GET"):
                data = b"%d" % gate.take_most() if b"/most-at-once" in request_line else MODELS
                connection.sendall(HEAD % b"application/json" + chunk(data) + chunk(b""))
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
