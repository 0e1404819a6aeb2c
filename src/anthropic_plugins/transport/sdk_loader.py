"""The SDK takes seconds to import. So that waits for first use, and never blocks an event loop."""

import errno
import threading
from importlib import import_module

from anthropic_plugins.errors import NO_MORE_FILES
from turnkeep.core.errors import ProviderError
from turnkeep.util.threads import Workers

_loaded = threading.Event()
_importer = Workers("turnkeep-import", limit=1)


def is_loaded() -> bool:
    return _loaded.is_set()


async def load() -> None:
    """After this, `from anthropic_plugins.transport import calls` is free."""
    if not _loaded.is_set():
        try:
            await _importer.run(import_module, "anthropic_plugins.transport.calls")
        except OSError as error:
            if error.errno not in (errno.EMFILE, errno.ENFILE):
                raise
            raise ProviderError(NO_MORE_FILES, category="connection", retryable=True) from None
        _loaded.set()
