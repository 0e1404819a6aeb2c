"""The socket of a server, for the gateway and for an agent's API alike."""

import socket
import sys
from contextlib import suppress

from turnkeep.core.errors import ConfigError

BACKLOG = 2048
# Longer than load balancers keep an idle connection, or they would reuse one as it closes.
KEEP_ALIVE_SECONDS = 75
_SPARE_FILES = 1024


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=BACKLOG)
    except (OSError, TypeError) as error:
        raise ConfigError(
            f"Cannot listen on {host}, port {port}: {error}. Choose another --host or --port."
        ) from None


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"


def allow_sockets(count: int) -> None:
    """The usual limit of 1,024 open files would end at 500 requests."""
    if sys.platform != "win32":
        import resource

        wanted, (soft, hard) = count + _SPARE_FILES, resource.getrlimit(resource.RLIMIT_NOFILE)
        allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        if 0 <= soft < allowed:
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
