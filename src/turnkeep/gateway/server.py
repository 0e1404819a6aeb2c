"""Running the gateway: the listening socket, the workers, and the drain on SIGTERM."""

import os
import signal
import socket
import tempfile

import uvicorn
from uvicorn.supervisors import Multiprocess

from turnkeep.core.listening import BACKLOG, KEEP_ALIVE_SECONDS, allow_sockets
from turnkeep.gateway.app import Gateway
from turnkeep.gateway.metrics import SHARED_FOLDER_VARIABLE
from turnkeep.gateway.settings import Settings

_WORKER_SILENCE_SECONDS = 60
_LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "handlers": {"stderr": {"class": "logging.StreamHandler"}},
    "loggers": {
        "turnkeep.gateway": {"handlers": ["stderr"], "level": "INFO", "propagate": False},
        "uvicorn": {"handlers": ["stderr"], "level": "WARNING", "propagate": False},
    },
}


class _Workers(Multiprocess):
    def terminate_all(self) -> None:
        # While the parent holds the socket, new clients would wait in a queue that no one takes.
        for listener in self.sockets:
            listener.close()
        super().terminate_all()


def configure(settings: Settings) -> uvicorn.Config:
    options = settings.options
    return uvicorn.Config(
        Gateway(settings),
        interface="asgi3",
        lifespan="on",
        ws="none",
        workers=options.workers,
        backlog=BACKLOG,
        log_config=_LOGGING,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=options.drain_seconds,
        timeout_worker_healthcheck=_WORKER_SILENCE_SECONDS,
    )


def serve(settings: Settings, listener: socket.socket) -> None:
    """Returns after SIGTERM or Ctrl-C, once the requests under way have ended."""
    options = settings.options
    allow_sockets(2 * options.max_requests)
    config = configure(settings)
    if options.workers > 1:
        # Whichever worker is asked for the metrics reads those of all from here.
        with tempfile.TemporaryDirectory(prefix="turnkeep-metrics-") as folder:
            os.environ[SHARED_FOLDER_VARIABLE] = folder
            _Workers(config, [listener]).run()
        return
    server = uvicorn.Server(config)
    # After its drain uvicorn raises the signal again. With a handler in place, the exit is clean.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, server.handle_exit)
    server.run([listener])
