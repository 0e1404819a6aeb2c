"""`turnkeep acp`: it runs in the worker, and this process is its editor."""

import json
import os
import sys
from base64 import b64encode
from multiprocessing import Pipe

from wide import command_line
from wide.jobs import require
from wide.meter import metered

ACTIONS = ("turn", "read")


def perform(worker, order):
    # A folder of its own, or each snapshot would take in the store.
    (folder := order.folder / "project").mkdir(exist_ok=True)
    flags = [each for each in command_line.agent_flags(order) if not each.startswith("--attach")]
    (its_input, sending), (receiving, its_output) = Pipe(duplex=False), Pipe(duplex=False)
    running = worker.start(_serve, its_input, its_output, ["--store", order.store, *flags])

    def request(method, **params):
        """The text that the editor is shown before the result."""
        sent = {"jsonrpc": "2.0", "id": method, "method": method, "params": params}
        print(json.dumps(sent), file=writer, flush=True)
        pieces = []
        while (message := json.loads(reader.readline())).get("id") != method:
            match message["params"]:
                case {"update": {"content": {"text": text}}}:
                    pieces.append(text)
        require("error" not in message, message)
        return "".join(pieces)

    with sending, _opened(sending, "w") as writer, _opened(receiving, "r") as reader:
        request("initialize", protocolVersion=1)
        session = {"sessionId": order.session, "cwd": order.workspace or str(folder)}
        with metered(worker.pid) as cost:
            method = "session/load" if order.action == "read" else "session/resume"
            shown = request(method, **session, mcpServers=[])
            if order.action == "turn":
                prompt = [*_images(order), {"type": "text", "text": order.text}]
                shown = request("session/prompt", sessionId=order.session, prompt=prompt)
    require(not running.result(60), "the command failed")
    return shown, cost


def _opened(connection, mode):
    return os.fdopen(connection.fileno(), mode, encoding="utf-8", closefd=False)


def _images(order):
    for name in order.attachments:
        data = b64encode((order.folder / name).read_bytes()).decode()
        yield {"type": "image", "mimeType": "image/jpeg", "data": data}


def _serve(given, printed, flags):
    """In the worker."""
    for standard, connection in enumerate((given, printed)):
        os.dup2(connection.fileno(), standard)
    sys.stdin, sys.stdout = os.fdopen(0, closefd=False), os.fdopen(1, "w", closefd=False)
    return command_line.turnkeep("acp", *flags)
