"""`turnkeep acp`: it runs in the worker, and this process is its editor."""

import json
import os
import socket
import sys
from base64 import b64encode

from wide import command_line
from wide.meter import metered

ACTIONS = ("turn", "read")


def perform(worker, order):
    # A folder of its own, or each snapshot would take in the store.
    (folder := order.folder / "project").mkdir(exist_ok=True)
    flags = [each for each in command_line.agent_flags(order) if not each.startswith("--attach")]
    ours, theirs = socket.socketpair()
    running = worker.start(_serve, theirs, ["--store", order.store, *flags])
    with ours, theirs, ours.makefile("rw", encoding="utf-8") as pipe:
        ours.settimeout(300)
        _request(pipe, "initialize", protocolVersion=1)
        session = {"sessionId": order.session, "cwd": order.workspace or str(folder)}
        with metered(worker.pid) as cost:
            method = "session/load" if order.action == "read" else "session/resume"
            shown = _request(pipe, method, **session, mcpServers=[])
            if order.action == "turn":
                prompt = [*_images(order), {"type": "text", "text": order.text}]
                shown = _request(pipe, "session/prompt", sessionId=order.session, prompt=prompt)
        ours.shutdown(socket.SHUT_WR)
        if running.result(60):
            raise AssertionError("The editor's agent failed.")
    return shown, cost


def _images(order):
    for name in order.attachments:
        data = b64encode((order.folder / name).read_bytes()).decode()
        yield {"type": "image", "mimeType": "image/jpeg", "data": data}


def _request(pipe, method, **params):
    """The text that the editor is shown before the result."""
    request = {"jsonrpc": "2.0", "id": method, "method": method, "params": params}
    print(json.dumps(request), file=pipe, flush=True)
    pieces = []
    while (message := json.loads(pipe.readline())).get("id") != method:
        match message["params"]:
            case {"update": {"content": {"text": text}}}:
                pieces.append(text)
    if "error" in message:
        raise AssertionError(message["error"])
    return "".join(pieces)


def _serve(connection, flags):
    """In the worker."""
    with connection:
        for standard in (0, 1):
            os.dup2(connection.fileno(), standard)
    sys.stdin, sys.stdout = os.fdopen(0, closefd=False), os.fdopen(1, "w", closefd=False)
    return command_line.turnkeep("acp", *flags)
