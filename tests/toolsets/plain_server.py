"""An MCP server of the older protocol, without the SDK, so that it can misbehave.

It lists the tools in $TOOLS, one a page, and answers a call with the call itself.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

TOOLS = json.loads(os.environ.get("TOOLS", '[{"name": "echo"}]'))


def result(method, given):
    if method == "initialize":
        about = {"serverInfo": {"name": "plain", "version": "1"}, "capabilities": {"tools": {}}}
        return {"protocolVersion": "2025-06-18", "instructions": os.getenv("SAYS"), **about}
    if method == "tools/list" and TOOLS:
        at = int(given.get("cursor") or 0)
        more = {"nextCursor": str(at + 1)} if at + 1 < len(TOOLS) else {}
        return {"tools": [{"inputSchema": {"type": "object"}, **TOOLS[at]}], **more}
    if method != "tools/call":
        return None
    if given["arguments"].get("crash"):
        with Path("crashes").open("a") as file:
            file.write("x")
        sys.exit(1)
    if "tools" in given["arguments"]:
        TOOLS[:] = given["arguments"]["tools"]
        print(json.dumps({"jsonrpc": "2.0", "method": "notifications/tools/list_changed"}))
    echo = json.dumps([given["name"], given["arguments"]])
    return given["arguments"].get("result", {"content": [{"type": "text", "text": echo}]})


if __name__ == "__main__":
    Path("pid").write_text(str(os.getpid()))
    if "chatty" in sys.argv:
        print("A banner that is not JSON.", flush=True)
    for request in map(json.loads, sys.stdin):
        if "id" in request:
            value = result(request["method"], request.get("params", {}))
            unknown = {"error": {"code": -32601, "message": "Method not found"}}
            answer = unknown if value is None else {"result": value}
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **answer}), flush=True)
    if "stubborn" in sys.argv:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        time.sleep(600)
