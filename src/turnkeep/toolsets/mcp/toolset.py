"""MCP servers as tools, for the sync and the async API alike.

All connections live on one loop in a thread of its own, so a turn on any loop can use them.
"""

from __future__ import annotations

import asyncio
import atexit
import logging
import os
import threading
from collections.abc import Callable, Coroutine, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

from turnkeep.core import paths
from turnkeep.core.errors import ConfigError
from turnkeep.core.messages import ToolCall
from turnkeep.core.secrets import redact
from turnkeep.tools.tool import Tool, ToolContext, ToolError, Toolset, with_context
from turnkeep.toolsets.mcp import content, servers, specs
from turnkeep.toolsets.mcp.servers import Server
from turnkeep.util.forks import reset_after_fork
from turnkeep.util.jsonio import Json
from turnkeep.util.text import one_line
from turnkeep.util.threads import in_thread

if TYPE_CHECKING:
    from turnkeep.toolsets.mcp.connection import Connection

T = TypeVar("T")
Source = str | os.PathLike[str] | Mapping[str, Any] | Server

_log = logging.getLogger("turnkeep.mcp")
_MAX_DESCRIPTION_CHARACTERS = 50_000
_READ_ONLY = "Read-only mode is on, and this tool may change something. The call did not run."


@dataclass(frozen=True)
class _Offer:
    """What a server last said, and the tools made from that."""

    listing: list[Json]
    instructions: str
    tools: dict[str, Tool]


class McpTools(Toolset):
    """Use it in a `with` or `async with` block, or call `connect`. Put it in an Agent's `tools`."""

    def __init__(
        self,
        *sources: Source,
        approval: bool | Callable[..., bool] = True,
        read_only: bool = False,
        timeout: float = 600,
        start_timeout: float = 60,
        skip_failed: bool = False,
    ) -> None:
        """A source is the path of a `.mcp.json`, or a mapping of servers by name."""
        if find_spec("mcp") is None:
            raise ConfigError('MCP needs an extra. In turnkeep\'s folder: pip install ".[mcp]"')
        for name, seconds in (("timeout", timeout), ("start_timeout", start_timeout)):
            if not (isinstance(seconds, int | float) and seconds > 0):
                raise ConfigError(f"{name} must be a positive number of seconds.")
        self._servers: dict[str, Server] = {}
        for server in (server for source in sources for server in _read(source)):
            if self._servers.setdefault(server.name, server) != server:
                raise ConfigError(f"Two MCP servers are named {server.name!r}. Rename one.")
        self.read_only = read_only
        """While set, only the tools that their server marks as read-only run."""
        self.warnings: list[str] = []
        """Which servers and tools were left out, and why."""
        self.failed: list[str] = []
        """The servers that did not start, which `skip_failed` allows."""
        self._skip_failed = skip_failed
        # Of all servers, since one that reads files could come upon another's.
        secrets = [secret for server in self._servers.values() for secret in server.secrets]
        self._redact = partial(redact, secrets=secrets)
        self._approval, self._timeout, self._start_timeout = approval, timeout, start_timeout
        self._offers: dict[str, _Offer] | None = None
        super().__init__(self._offered)
        self.reset()
        reset_after_fork(self)

    def reset(self) -> None:
        """Forget the connections, which in a forked process are the parent's."""
        self._connections: dict[str, Connection] = {}
        self._closing: set[asyncio.Task[None]] = set()

    def __repr__(self) -> str:
        return f"McpTools({sorted(self._servers)})"

    @property
    def tools(self) -> list[Tool]:
        """As last listed. An Agent that is given this list does not see it change."""
        tools = [tool for offer in self._connected().values() for tool in offer.tools.values()]
        return sorted(tools, key=lambda tool: tool.name)

    def connect(self) -> Self:
        """Start all servers side by side. Without `skip_failed`, one that fails stops them all."""
        connecting = _submit(self._connect())
        try:
            connecting.result()
        finally:
            connecting.cancel()
        return self

    async def aconnect(self) -> Self:
        await asyncio.wrap_future(_submit(self._connect()))
        return self

    def close(self) -> None:
        """Stop the servers. This happens at exit too; a later call starts its server again."""
        if self._connections or self._closing:
            _submit(self._close()).result()

    async def aclose(self) -> None:
        await asyncio.wrap_future(_submit(self._close()))

    def __enter__(self) -> Self:
        return self.connect()

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return await self.aconnect()

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def _connected(self) -> dict[str, _Offer]:
        if self._offers is None:
            raise ConfigError("Connect first: `with McpTools(...) as mcp:`, or call connect().")
        return self._offers

    async def _offered(self, context: ToolContext[Any]) -> list[Tool | str]:
        await asyncio.wrap_future(_submit(self._refresh()))
        instructions = [
            f"The MCP server {server!r} says of its tools:\n\n{self._shown(offer.instructions)}"
            for server, offer in sorted(self._connected().items())
            if offer.instructions.strip()
        ]
        return [*self.tools, *instructions]

    def _shown(self, words: str) -> str:
        kept = (words := self._redact(words))[:_MAX_DESCRIPTION_CHARACTERS]
        return words if kept == words else f"{kept} [truncated]"

    def _tool(self, server: str, listed: Json) -> Tool:
        name, hints = listed.get("name"), listed.get("annotations")
        if not (name and isinstance(name, str)):
            raise ValueError("it has no name")
        description = self._shown(str(listed.get("description") or listed.get("title") or ""))
        only_reads = isinstance(hints, dict) and hints.get("readOnlyHint") is True

        def is_refused() -> bool:
            return self.read_only and not only_reads

        def needs_approval(call: ToolCall, context: ToolContext[Any]) -> bool:
            ask = self._approval
            return not is_refused() and (with_context(ask, context)(call) if callable(ask) else ask)

        # An argument that shared this parameter's name would be dropped.
        async def run(_turnkeep_context: ToolContext[Any], /, **arguments: Any) -> Any:
            def report(step: Json) -> None:
                said = step["message"] and _turnkeep_context.redact(self._shown(step["message"]))
                _turnkeep_context.emit(step | {"message": said})

            if is_refused():
                raise ToolError(_READ_ONLY)
            try:
                calling = _submit(self._call(server, name, arguments, report))
                result = await asyncio.wrap_future(calling)
            except ToolError as error:
                raise ToolError(self._redact(str(error))) from None
            return await in_thread(content.tool_result, result, self._redact)

        return Tool(
            run,
            name=specs.tool_name(server, name),
            description=description,
            input_schema=specs.input_schema(listed.get("inputSchema")),
            timeout=self._timeout,
            approval=needs_approval,
        )

    # On the connections' loop

    async def _connect(self) -> None:
        self.warnings, self.failed = [], []
        try:
            offers = await asyncio.gather(*map(self._first_offer, self._servers))
        except BaseException:
            await self._close()
            raise
        self._offers = dict(zip(self._servers, offers, strict=True))

    async def _first_offer(self, server: str) -> _Offer:
        try:
            return await self._offer(server, self._open(server))
        except ConfigError as error:
            if not self._skip_failed:
                raise
            self.failed.append(server)
            self._warn(f"{str(error).rstrip('.')}. Its tools are left out.")
            return _Offer([], "", {})

    async def _refresh(self) -> None:
        """A server that is down keeps its tools, since a call starts it again."""

        async def renew(server: str, connection: Connection) -> None:
            try:
                offers[server] = await self._offer(server, connection, offers[server])
            except ConfigError as error:
                self._warn(f"{str(error).rstrip('.')}. Its tools stay as they were.")

        offers = self._connected()
        await asyncio.gather(*(renew(s, c) for s, c in self._connections.items() if not c.is_over))

    async def _offer(
        self, server: str, connection: Connection, last: _Offer | None = None
    ) -> _Offer:
        listing = await connection.tools()
        if last and (last.listing, last.instructions) == (listing, connection.instructions):
            return last
        tools: dict[str, Tool] = {}
        for listed in listing:
            try:
                tool = self._tool(server, listed)
                if tools.setdefault(tool.name, tool) is not tool:
                    raise ValueError("another tool has its name")
            except (ValueError, RecursionError) as error:
                which = f"{one_line(str(listed.get('name')), 80)!r} of MCP server {server!r}"
                self._warn(one_line(f"Left out {which}: {error}.", 400))
        return _Offer(listing, connection.instructions, tools)

    def _warn(self, words: str) -> None:
        if words not in self.warnings:
            self.warnings.append(words)
            _log.warning("%s", words)

    async def _call(
        self, server: str, name: str, arguments: Json, report: Callable[[Json], None]
    ) -> Json:
        from turnkeep.toolsets.mcp.connection import Forgotten

        try:
            return await self._open(server).call(name, arguments, report)
        except Forgotten:  # The one failure after which the call is known not to have run.
            return await self._open(server).call(name, arguments, report)

    def _open(self, server: str) -> Connection:
        from turnkeep.toolsets.mcp.connection import Connection

        if server in self._connections and self._connections[server].is_over:
            self._retire(server)
        if server not in self._connections:
            self._connections[server] = Connection(self._servers[server], self._start_timeout)
            _open_toolsets.add(self)
        return self._connections[server]

    def _retire(self, server: str) -> None:
        self._closing.add(closing := asyncio.create_task(self._connections[server].close()))
        closing.add_done_callback(self._closing.discard)
        del self._connections[server]

    async def _close(self) -> None:
        for server in list(self._connections):
            self._retire(server)
        if self._closing:
            await asyncio.wait(self._closing)
        if not self._connections:
            _open_toolsets.discard(self)


def _read(source: Source) -> list[Server]:
    if isinstance(source, Server):
        return [source]
    if isinstance(source, Mapping):
        return servers.from_mapping(source, Path.cwd())
    if not isinstance(source, str | os.PathLike):
        raise ConfigError(
            f"An MCP source is a path or a mapping of servers, not a {type(source).__name__}. "
            "Give several as separate arguments."
        )
    path = paths.expanded(source)
    return servers.from_file(path, servers.read_file(path))


_open_toolsets: set[McpTools] = set()
_starting = threading.Lock()


def _submit(work: Coroutine[Any, Any, T]) -> Future[T]:
    with _starting:
        loop = _loop(os.getpid())
    return asyncio.run_coroutine_threadsafe(work, loop)


@cache
def _loop(_pid: int) -> asyncio.AbstractEventLoop:
    # Not the sync API's loop: uvloop forks to start a process, which is unsafe beside threads.
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="turnkeep-mcp", daemon=True).start()
    return loop


@atexit.register
def _close_at_exit() -> None:
    for toolset in list(_open_toolsets):
        toolset.close()
