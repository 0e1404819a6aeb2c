"""The scripted server of the benchmarks: ready bytes, in a process of its own.

The prompt names the workload. It prints its URL, and ends when its input closes.
"""

import json
import socket
import sys
import threading
import time
import uuid
from contextlib import suppress
from functools import cache

from workloads import MODEL, WORKLOADS, prompt

from turnkeep.testing import Script, stream_events
from turnkeep.testing.script import frame

HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: %b\r\ntransfer-encoding: chunked\r\n\r\n"
MODELS = {"data": [{"id": MODEL}], "has_more": False}
PATIENCE = 3


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def script_of(name, results):
    workload = WORKLOADS[name]
    return Script(workload.blocks(results), delta_size=workload.delta_size)


@cache
def message_of(name, results):
    return script_of(name, results).message(MODEL) | {"stop_sequence": None}


@cache
def frames_of(name, results):
    events = stream_events(message_of(name, results), script_of(name, results).cut)
    return [frame(each) for each in events]


def response_of(name, results):
    """The same reply in OpenAI's Responses API."""
    [block] = WORKLOADS[name].blocks(results)
    if isinstance(block, str):
        content = [{"type": "output_text", "text": block, "annotations": []}]
        item = {"type": "message", "role": "assistant", "content": content}
    else:
        item = {"type": "function_call", "call_id": block["id"], "name": block["name"]}
        item["arguments"] = json.dumps(block["input"])
    output = [{**item, "id": f"item_{uuid.uuid4().hex}", "status": "completed"}]
    return {"object": "response", "model": MODEL, "status": "completed", "output": output}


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


def send_json(connection, data):
    connection.sendall(HEAD % b"application/json" + chunk(json.dumps(data).encode()) + chunk(b""))


def answer(connection, request_line, body):
    name = next(name for name in WORKLOADS if prompt(name).encode() in body)
    new_id = {"id": f"msg_{uuid.uuid4().hex}"}  # Some clients keep replies by their ids.
    if b"/responses" in request_line:
        send_json(connection, response_of(name, body.count(b'"function_call_output"')) | new_id)
    elif b'"stream":true' in body or b'"stream": true' in body:
        stream(connection, WORKLOADS[name], frames_of(name, body.count(b'"tool_result"')))
    else:
        send_json(connection, message_of(name, body.count(b'"tool_result"')) | new_id)


def stream(connection, workload, frames):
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
                send_json(connection, gate.take_most() if b"/most" in request_line else MODELS)
            else:
                answer(connection, request_line, body)


def accept(listener):
    while True:
        threading.Thread(target=serve, args=(listener.accept()[0],), daemon=True).start()


if __name__ == "__main__":
    listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
    threading.Thread(target=accept, args=(listener,), daemon=True).start()
    print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    sys.stdin.read()
