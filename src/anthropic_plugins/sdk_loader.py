"""The SDK takes seconds to import. So that waits for first use, and never blocks an event loop."""

import threading
from importlib import import_module

from turnkeep.core.threads import Workers

_loaded = threading.Event()
_importer = Workers("turnkeep-import", limit=1)


def is_loaded() -> bool:
    return _loaded.is_set()


async def load() -> None:
    """After this, `from anthropic_plugins import transport` is free."""
    if not _loaded.is_set():
        await _importer.run(import_module, "anthropic_plugins.transport")
        _loaded.set()
