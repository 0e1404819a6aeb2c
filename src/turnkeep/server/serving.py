"""Running the app on uvicorn, with a drain before the connections close."""

import asyncio
import signal
import socket

import uvicorn

from turnkeep.core.listening import BACKLOG, KEEP_ALIVE_SECONDS
from turnkeep.server.app import App

_CLOSING_SECONDS = 5


class Server(uvicorn.Server):
    """Left to itself, uvicorn would wait for every stream while the worker took more turns."""

    def __init__(self, app: App) -> None:
        config = uvicorn.Config(
            app,
            lifespan="on",
            ws="none",
            backlog=BACKLOG,
            log_config=None,
            access_log=False,
            server_header=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_CLOSING_SECONDS,
        )
        super().__init__(config)
        self._app = app

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for server in self.servers:
            server.close()
        draining = asyncio.create_task(self._app.drain())
        while not (draining.done() or self.force_exit):  # That is a second Ctrl-C.
            await asyncio.wait([draining], timeout=0.1)
        await super().shutdown(sockets)


def serve(app: App, listener: socket.socket) -> None:
    """Returns after SIGTERM or Ctrl-C."""
    server = Server(app)
    # After its drain uvicorn raises the signal again. With a handler in place, the exit is clean.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, server.handle_exit)
    server.run([listener])
