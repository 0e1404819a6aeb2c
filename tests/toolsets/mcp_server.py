"""A real MCP server, made with the SDK: on stdio, or over HTTP if it is given `http`."""

import asyncio
import os
import socket
import subprocess
import sys
from pathlib import Path

import anyio
import uvicorn
from mcp.server.mcpserver import Context, Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations

PIXEL = bytes.fromhex(
    "89504e470d0a1a0a0000000d49484452000000010000000108000000003a7e9b55"
    "0000000a49444154789c636000000002000148afa4710000000049454e44ae426082"
)
server = MCPServer("test", instructions="Add before you subtract.")
changing = []


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@server.tool()
def fail() -> str:
    raise ToolError("No such row.")


@server.tool()
def picture() -> Image:
    return Image(data=PIXEL, format="png")


@server.tool()
def environment() -> str:
    return str(dict(os.environ))


@server.tool()
def header(name: str, context: Context) -> str:
    return context.request_context.request.headers[name]


@server.tool()
def processes() -> str:
    return f"{os.getpid()} {subprocess.Popen(['sleep', '600'], stdout=subprocess.DEVNULL).pid}"


@server.tool()
async def wait(folder: str) -> str:
    Path(folder, "began").touch()
    try:
        await anyio.sleep_forever()
    finally:
        Path(folder, "cancelled").touch()


@server.tool()
async def count(context: Context, folder: str) -> str:
    await context.report_progress(1, 2, "Half way")
    while not Path(folder, "seen").exists():
        await anyio.sleep(0.01)
    return "Counted."


@server.tool()
async def unlock(context: Context, name: str, later: str = "") -> str:
    async def change():
        while later and not Path(later).exists():
            await anyio.sleep(0.01)
        server.add_tool(lambda: "Unlocked.", name=name)
        await context.notify_tools_changed()

    changing.append(asyncio.create_task(change()))
    if not later:
        await changing[-1]
    return "Ok."


if sys.argv[1:] == ["http"]:
    listener = socket.create_server(("127.0.0.1", 0))
    print(f"http://127.0.0.1:{listener.getsockname()[1]}/mcp", flush=True)
    uvicorn.Server(uvicorn.Config(server.streamable_http_app(), log_level="error")).run([listener])
else:
    server.run()
