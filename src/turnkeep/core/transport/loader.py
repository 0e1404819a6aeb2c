"""An SDK takes seconds to import. So that waits for first use, and never blocks an event loop."""

import errno
import threading
from importlib import import_module

from turnkeep.core.errors import ProviderError
from turnkeep.core.transport.errors import NO_MORE_FILES
from turnkeep.util.threads import Workers

importer = Workers("turnkeep-import", limit=1)
"""One thread: the large libraries share modules, and must not be imported side by side."""


class Loader:
    """For the one module of a provider that imports its SDK."""

    def __init__(self, module: str) -> None:
        self._module, self._loaded = module, threading.Event()

    async def load(self) -> None:
        """After this, importing the module is free."""
        if not self._loaded.is_set():
            try:
                await importer.run(import_module, self._module)
            except OSError as error:
                if error.errno not in (errno.EMFILE, errno.ENFILE):
                    raise
                raise ProviderError(NO_MORE_FILES, category="connection", retryable=True) from None
            self._loaded.set()

    async def close_idle(self) -> None:
        if self._loaded.is_set():
            from turnkeep.core.transport.pool import pools

            await pools.close_idle()
