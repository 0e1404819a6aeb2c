"""One run of one server, through the `mcp` SDK. It hands out plain mappings.

The SDK's client must be entered and left by one task, so a task of its own holds it open.
"""

import asyncio
import json
import math
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from importlib.metadata import version
from typing import Any

import anyio
import httpx2
from mcp import Client, StdioServerParameters, stdio_client
from mcp.client import MCPMessage, NotificationFilter, SendNext
from mcp.client.streamable_http import streamable_http_client
from mcp.client.subscriptions import ListenNotSupportedError, SubscriptionLost
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError
from mcp.types import Implementation

from turnkeep.core.errors import ConfigError
from turnkeep.core.secrets import redact
from turnkeep.tools.tool import ToolError
from turnkeep.tools.values import describe
from turnkeep.toolsets.mcp.child import ErrorLog, watched
from turnkeep.toolsets.mcp.servers import Server
from turnkeep.util.jsonio import Json
from turnkeep.util.limits import MAX_TOOL_RESULT_BYTES
from turnkeep.util.text import one_line

_MAX_TOOLS = 10_000
_MAX_PAGES = 1_000
_CONNECT_SECONDS = 30
_RELISTEN_SECONDS = 5
_pages: ContextVar[list[Json]] = ContextVar("pages")
"""Where the listing that this task asked for goes. The SDK makes listings of its own."""


class Forgotten(ToolError):
    """The server no longer knows this connection, and so did not run the call."""


class Connection:
    """Making one starts it, on the running loop."""

    def __init__(self, server: Server, start_timeout: float) -> None:
        self._server, self._start_timeout = server, start_timeout
        self.instructions = ""
        self._errors = ErrorLog(server.name, server.secrets)
        self._scope = anyio.CancelScope(deadline=anyio.current_time() + start_timeout)
        self._client: Client | None = None
        self._output: Any = None
        self._status: int | None = None
        self._problem = f"it gave no answer within {start_timeout:g} s"
        self._tools: list[Json] = []
        self._is_stale = self._may_change = False
        self._listing = asyncio.Lock()
        self._settled = asyncio.Event()
        self._task = asyncio.create_task(self._hold_open())

    @property
    def is_over(self) -> bool:
        has_exited = self._output and not self._output.statistics().open_send_streams
        return bool(self._task.done() or self._scope.cancel_called or has_exited)

    async def tools(self) -> list[Json]:
        """Listed again if they may have changed. Raises ConfigError if that fails."""
        client = await self._ready()
        async with self._listing:
            if self._is_stale:
                self._is_stale = False
                try:
                    async with asyncio.timeout(self._start_timeout):
                        await self._list_tools(client)
                except asyncio.CancelledError:
                    self._is_stale = True
                    raise
                except Exception as error:
                    which, why = self._server.name, self._explain(error)
                    raise ConfigError(
                        f"MCP server {which!r} did not list its tools: {why}"
                    ) from None
        return self._tools

    async def call(self, name: str, arguments: Json, report: Callable[[Json], None]) -> Json:
        client, server = await self._ready(), self._server.name

        async def on_progress(progress: float, total: float | None, message: str | None) -> None:
            report({"progress": progress, "total": total, "message": message})

        try:
            result = await client.call_tool(name, arguments, progress_callback=on_progress)
            # The notice of a change that this call made may travel apart, and come too late.
            self._is_stale |= self._may_change
            return dict(result.structured_content)
        except SessionNotFoundError:
            self._scope.cancel()
            raise Forgotten(f"MCP server {server!r} dropped the session.") from None
        except ConnectionClosedError:
            raise ToolError(
                f"The connection to MCP server {server!r} broke, and the call's outcome is "
                "unknown. Check before you repeat it."
            ) from None
        except MCPError as error:
            details = "" if error.data is None else json.dumps(error.data, ensure_ascii=False)
            raise ToolError(f"{error} {details}".strip()) from None

    async def close(self) -> None:
        self._scope.cancel()
        await asyncio.wait([self._task])

    async def _ready(self) -> Client:
        await self._settled.wait()
        if self._client is None:
            said = self._errors.last_words()
            raise ConfigError(
                f"MCP server {self._server.name!r} did not start: {self._problem}. "
                + (f"It said: {said}" if said else "Check its command or URL.")
            )
        return self._client

    async def _hold_open(self) -> None:
        transport = self._http() if self._server.url else self._stdio()
        identity = Implementation(name="turnkeep", version=version("turnkeep"))
        try:
            with self._scope:
                # A call that ran must not be reported as failed for the shape of its result.
                async with Client(
                    transport,
                    client_info=identity,
                    validate_tool_results=False,
                    middleware=[self._unchecked, NotificationFilter(self._notice)],
                ) as client:
                    await self._list_tools(client)
                    offered = client.server_capabilities.tools
                    self._may_change = bool(offered and offered.list_changed)
                    self.instructions = client.instructions or ""
                    self._client, self._scope.deadline = client, math.inf
                    self._settled.set()
                    if self._may_change:
                        await self._subscribe(client)
                    await anyio.sleep_forever()
        except Exception as error:
            self._problem = self._explain(error)
        finally:
            self._client = None
            self._settled.set()

    async def _list_tools(self, client: Client) -> None:
        if client.server_capabilities.tools is None:
            return
        cursor = None
        _pages.set(tools := list[Json]())
        for _ in range(_MAX_PAGES):
            cursor = (await client.list_tools(cursor=cursor)).next_cursor
            if len(tools) > _MAX_TOOLS:
                break
            if not cursor:
                self._tools = [*tools]
                return
        raise ToolError(f"its list is over {_MAX_TOOLS:,} tools or {_MAX_PAGES:,} pages long")

    async def _subscribe(self, client: Client) -> None:
        """Since the protocol of 2026, a server tells of changes only those who ask."""
        with suppress(ListenNotSupportedError, MCPError):
            while True:
                with suppress(SubscriptionLost, ConnectionClosedError):
                    async with client.listen(tools_list_changed=True) as changes:
                        self._is_stale = True  # What changed before now is not told.
                        async for _ in changes:
                            pass
                await anyio.sleep(_RELISTEN_SECONDS)

    def _notice(self, message: MCPMessage[Any]) -> MCPMessage[Any]:
        self._is_stale |= message.method == "notifications/tools/list_changed"
        return message

    async def _unchecked(self, message: MCPMessage, call_next: SendNext) -> Json:
        """Gets tools and results past the SDK, which refuses the whole for one odd part."""
        result = await call_next(message)
        if message.method == "tools/list" and isinstance(listed := result.get("tools"), list):
            tools = [each if isinstance(each, dict) else {} for each in listed]
            _pages.get([]).extend(tools)
            return result | {"tools": [_outline(each) for each in tools]}
        if message.method == "tools/call" and result.get("resultType") in (None, "complete"):
            return result | {"content": [], "structuredContent": result, "isError": False}
        return result

    def _explain(self, error: BaseException) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if self._status and self._status >= 400:
            hint = ", so check its headers" if self._status in (401, 403) else ""
            return f"it answered with HTTP {self._status}{hint}"
        if isinstance(error, ConnectionClosedError) and not self._server.url:
            return "it exited"
        words = describe(error.__cause__ or error)
        return one_line(redact(words, self._server.secrets), 300).rstrip(".")

    @asynccontextmanager
    async def _stdio(self) -> AsyncIterator[Any]:
        server = self._server
        with watched([server.command, *server.args]) as command, self._errors.open() as errors:
            # The SDK passes on only PATH, HOME and the like, so no key of ours is inherited.
            parameters = StdioServerParameters(
                command=command[0], args=command[1:], env=server.env, cwd=server.cwd
            )
            async with stdio_client(parameters, errors) as streams:
                self._output = streams[0]
                yield streams

    @asynccontextmanager
    async def _http(self) -> AsyncIterator[Any]:
        async def note_status(response: httpx2.Response) -> None:
            if response.request.method == "POST":  # The SDK's errors do not say which it was.
                self._status = response.status_code

        async with (
            httpx2.AsyncClient(
                headers=self._server.headers,
                timeout=httpx2.Timeout(None, connect=_CONNECT_SECONDS),
                event_hooks={"response": [note_status]},
            ) as http,
            streamable_http_client(
                self._server.url,
                http_client=http,
                max_sse_event_size=MAX_TOOL_RESULT_BYTES,
                keep_open_on_network_error=True,
            ) as streams,
        ):
            yield streams


def _outline(tool: Json) -> Json:
    """All that the SDK needs of a tool: the arguments, since some may have to go in headers."""
    match tool:
        case {"inputSchema": {"properties": dict(given)}}:
            properties = {name: each for name, each in given.items() if isinstance(each, dict)}
        case _:
            properties = {}
    schema = {"type": "object", "properties": properties}
    return {"name": str(tool.get("name")), "inputSchema": schema}
