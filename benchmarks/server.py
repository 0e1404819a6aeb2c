"""The scripted server of the benchmarks: ready bytes, in a process of its own.

The prompt names the workload. It prints its URL, and ends when its input closes.
"""

import asyncio
import json
import os
import re
import sys
import time
import uuid
from contextlib import closing, suppress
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
        self.opened, self.waiting, self.most, self.timer = asyncio.Event(), 0, 0, None

    async def pass_with(self, crowd):
        self.waiting += 1
        if self.timer:
            self.timer.cancel()
        delay = 0 if self.waiting == crowd else PATIENCE
        self.timer = asyncio.get_running_loop().call_later(delay, self._open)
        await self.opened.wait()

    def _open(self):
        self.opened.set()
        self.most = max(self.most, self.waiting)
        self.opened, self.waiting = asyncio.Event(), 0

    def take_most(self):
        most, self.most = self.most, 0
        return most


gate = Gate()


def send_json(writer, data):
    writer.write(HEAD % b"application/json" + chunk(json.dumps(data).encode()) + chunk(b""))


async def answer(writer, head, body):
    name = next(name for name in WORKLOADS if prompt(name).encode() in body)
    new_id = {"id": f"msg_{uuid.uuid4().hex}"}  # Some clients keep replies by their ids.
    if b"/responses" in head:
        send_json(writer, response_of(name, body.count(b'"function_call_output"')) | new_id)
    elif b'"stream":true' in body or b'"stream": true' in body:
        await stream(writer, WORKLOADS[name], frames_of(name, body.count(b'"tool_result"')))
    else:
        send_json(writer, message_of(name, body.count(b'"tool_result"')) | new_id)


async def stream(writer, workload, frames):
    head = HEAD % b"text/event-stream"
    if not workload.gap:
        writer.write(head + chunk(b"".join(frames)) + chunk(b""))
        return
    writer.write(head + chunk(frames[0]))
    if is_crowd := workload.conversations > 1:
        await gate.pass_with(workload.conversations)
    for each in frames[1:-1]:
        writer.write(chunk(each))
        if is_crowd:
            await asyncio.sleep(workload.gap)
        else:
            time.sleep(workload.gap)  # The loop's timers are too coarse, and no one else waits.
        await writer.drain()
    writer.write(chunk(frames[-1]) + chunk(b""))


async def serve(reader, writer):
    with suppress(OSError, EOFError), closing(writer):
        while head := await reader.readuntil(b"\r\n\r\n"):
            if head.startswith(b"GET"):
                send_json(writer, gate.take_most() if b"/most" in head else MODELS)
            else:
                length = int(re.search(rb"(?i)content-length: (\d+)", head)[1])
                await answer(writer, head, await reader.readexactly(length))


async def main():
    server = await asyncio.start_server(serve, "127.0.0.1", 0, backlog=4096)
    print(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", flush=True)
    await asyncio.to_thread(sys.stdin.read)
    os._exit(0)


if __name__ == "__main__":
    asyncio.run(main())
