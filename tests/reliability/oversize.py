"""Input past each limit, met by a process whose memory is capped. It prints what came of each."""

import json
import resource
import socket
import sys
import threading
import zlib
from contextlib import suppress
from functools import reduce
from itertools import chain, repeat
from pathlib import Path

from turnkeep import Agent, Tool, TurnkeepError
from turnkeep.testing import Raw, Script, ScriptedEndpoint, tool_use
from turnkeep.testing.script import frame
from turnkeep.util.limits import MAX_IMPORT_BYTES, MAX_PROMPT_BYTES, MAX_TOOL_RESULT_BYTES, MIB

MEMORY_CAP = 1024 * MIB
SSE = "200 OK\r\ncontent-type: text/event-stream"
GZIP = "\r\ncontent-encoding: gzip"
FILLER = b"x" * MIB
DEEP = "[" * 100_000 + "]" * 100_000
OPENING = [
    frame({"type": "message_start", "message": {"content": []}}),
    frame({"type": "content_block_start", "index": 0, "content_block": {"type": "text"}}),
]


def gzipped_for_ever():
    """A thousand bytes for each that is sent."""
    packer = zlib.compressobj(wbits=31)
    first, again = (packer.compress(FILLER) + packer.flush(zlib.Z_FULL_FLUSH) for _ in range(2))
    return chain([first], repeat(again * 256))


def endless(head, chunks):
    """The case of a server that answers with these bytes for as long as anyone reads."""

    def serve(listener):
        with suppress(OSError):
            while True:
                with suppress(ConnectionError), listener.accept()[0] as connection:
                    if connection.recv(65536).startswith(b"POST"):
                        connection.sendall(f"HTTP/1.1 {head}\r\n\r\n".encode())
                        for chunk in chunks:
                            connection.sendall(chunk)

    def case(agent, endpoint, folder):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            threading.Thread(target=serve, args=(listener,), daemon=True).start()
            agent.session().send("Hi", base_url=f"http://127.0.0.1:{listener.getsockname()[1]}")

    return case


def result_of(call, make_value=lambda: "Ran"):
    def case(agent, endpoint, folder):
        endpoint.reply(call, delta_size=MIB)
        session = agent.derive(tools=[Tool(make_value, name="make")]).session()
        session.send("Go")
        return next(each["content"] for each in session.messages if each["role"] == "tool")

    return case


def nested(depth):
    return reduce(lambda inner, _: [inner], range(depth), [])


def sparse_file(folder, size):
    with (path := folder / f"{size}.txt").open("wb") as file:
        file.truncate(size)
    return path


def deep_reply(agent, endpoint, folder):
    endpoint.play(Raw(f'{{"stop_reason": "end_turn", "content": [{{"type": "x", "x": {DEEP}}}]}}'))
    agent.session().send("Hi")


def delta(words):
    piece = {"type": "text_delta", "text": words}
    return frame({"type": "content_block_delta", "index": 0, "delta": piece})


def document(size):
    return {"type": "search_result", "source": "x" * size, "title": "", "content": []}


CASES = {
    "line": endless(SSE, chain([b"data: "], repeat(FILLER))),
    "event": endless(SSE, repeat(b"data: " + FILLER[:1000] + b"\n")),
    "event of tiny lines": endless(SSE, repeat(b"ab\n" * 100_000)),
    "reply": endless(SSE, chain(OPENING, repeat(delta(FILLER.decode())))),
    "ordinary reply": endless("200 OK\r\ncontent-type: application/json", repeat(FILLER)),
    "compressed reply": endless(SSE + GZIP, gzipped_for_ever()),
    "error body": endless("400 Bad Request", repeat(FILLER)),
    "compressed error body": endless("400 Bad Request" + GZIP, gzipped_for_ever()),
    "nested reply": deep_reply,
    "nested arguments": result_of(tool_use("make", f'{{"a": {DEEP}}}')),
    "nested result": result_of(tool_use("make"), lambda: nested(100_000)),
    "text result": result_of(tool_use("make"), lambda: "x" * 4 * MAX_TOOL_RESULT_BYTES),
    "block result": result_of(tool_use("make"), lambda: document(MAX_TOOL_RESULT_BYTES)),
    "prompt": lambda agent, *_: agent.session().send("x" * (MAX_PROMPT_BYTES + 1)),
    "attachment": lambda agent, _, folder: agent.session().send(
        "Read", attachments=[sparse_file(folder, 4 * MEMORY_CAP)]
    ),
    "import": lambda agent, _, folder: agent.sessions.import_(
        sparse_file(folder, MAX_IMPORT_BYTES + 1)
    ),
    "nested import": lambda agent, *_: agent.sessions.import_('{"a":' + "[" * 1_000_000),
    "import of one line": lambda agent, _, folder: agent.sessions.import_(
        sparse_file(folder, MAX_IMPORT_BYTES - 1)
    ),
    "nested history": lambda agent, *_: agent.session().extend(
        [{"role": "user", "content": [{"type": "x", "x": nested(100_000)}]}]
    ),
}


def main(folder):
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
    with ScriptedEndpoint() as endpoint:
        endpoint.responder = lambda _: Script(["Fine"])
        agent = Agent(**endpoint.config, store=folder / "sessions.db", max_retries=0)
        for name, case in CASES.items():
            try:
                outcome = case(agent, endpoint, folder)
            except TurnkeepError as error:
                outcome = f"{type(error).__name__}: {error}"
            except (MemoryError, RecursionError) as error:
                outcome = repr(error)
            print(json.dumps([name, outcome]), flush=True)
            endpoint.requests.clear()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
