"""What a stdio server needs beyond the SDK: an end that is certain, and a quiet standard error."""

import logging
import os
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from turnkeep.core.secrets import Secret, redact
from turnkeep.util.text import one_line

_log = logging.getLogger("turnkeep.mcp")

# The SDK leaves the children of a server that exits by itself, and all of them if we are killed.
# A watcher in the server's process group reads a named pipe that only we write to. A line ends
# the group at once. The end of the file means that we died, and the server gets a moment.
_WATCHED = (
    'exec 4<>"$0" 3<"$0" 4>&-; '
    "( (read _ <&3 || sleep 2; kill -KILL 0) </dev/null >/dev/null 2>&1 & ); "
    'exec "$@" 3<&-'
)


@contextmanager
def watched(command: list[str]) -> Iterator[list[str]]:
    """A command whose processes all end with the block. It must run in a session of its own."""
    if sys.platform == "win32":  # There the SDK's job object does this.
        yield command
        return
    with tempfile.TemporaryDirectory(prefix="turnkeep-", ignore_cleanup_errors=True) as folder:
        os.mkfifo(lifeline := Path(folder, "mcp"), 0o600)
        with lifeline.open("r+b", buffering=0) as ours:
            try:
                yield ["/bin/sh", "-c", _WATCHED, str(lifeline), *command]
            finally:
                ours.write(b"\n")


class ErrorLog:
    """A server's standard error: logged at debug level, and its end kept to explain a failure."""

    def __init__(self, name: str, secrets: list[Secret]) -> None:
        self._name, self._secrets = name, secrets
        self._last: deque[str] = deque(maxlen=3)
        self._reader: threading.Thread | None = None

    def open(self) -> TextIO:
        ours, theirs = os.pipe()
        self._reader = threading.Thread(target=self._read, args=(ours,), daemon=True)
        self._reader.start()
        return os.fdopen(theirs, "w")

    def last_words(self) -> str:
        if self._reader:
            self._reader.join(1)
        return " | ".join(self._last.copy())

    def _read(self, descriptor: int) -> None:
        with os.fdopen(descriptor, errors="replace") as pipe:
            while text := pipe.readline(65536):
                if line := one_line(redact(text, self._secrets), 300):
                    self._last.append(line)
                    _log.debug("%s: %s", self._name, line)
