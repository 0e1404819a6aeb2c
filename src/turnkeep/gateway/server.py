"""Running the gateway: the listening socket, the workers, and the drain on SIGTERM."""

import os
import signal
import socket
import sys
import tempfile
from contextlib import suppress

import uvicorn
from uvicorn.supervisors import Multiprocess

from turnkeep.core.errors import ConfigError
from turnkeep.gateway.app import Gateway
from turnkeep.gateway.metrics import SHARED_FOLDER_VARIABLE
from turnkeep.gateway.settings import Options, Settings

_BACKLOG = 2048
# Longer than load balancers keep an idle connection, or they would reuse one as it closes.
_KEEP_ALIVE_SECONDS = 75
_WORKER_SILENCE_SECONDS = 60
_SPARE_FILES = 1024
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


def listen(options: Options) -> socket.socket:
    family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
    try:
        return socket.create_server((options.host, options.port), family=family, backlog=_BACKLOG)
    except (OSError, TypeError) as error:
        raise ConfigError(
            f"Cannot listen on {options.host}, port {options.port}: {error}. "
            "Choose another --host or --port."
        ) from None


def configure(settings: Settings) -> uvicorn.Config:
    options = settings.options
    return uvicorn.Config(
        Gateway(settings),
        interface="asgi3",
        lifespan="on",
        ws="none",
        workers=options.workers,
        backlog=_BACKLOG,
        log_config=_LOGGING,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=options.drain_seconds,
        timeout_worker_healthcheck=_WORKER_SILENCE_SECONDS,
    )


def serve(settings: Settings, listener: socket.socket) -> None:
    """Returns after SIGTERM or Ctrl-C, once the requests under way have ended."""
    options = settings.options
    _allow_open_files(2 * options.max_requests + _SPARE_FILES)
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


def _allow_open_files(wanted: int) -> None:
    """A request takes two sockets, and the usual limit of 1,024 would end at 500 of them."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        if 0 <= soft < allowed:
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
