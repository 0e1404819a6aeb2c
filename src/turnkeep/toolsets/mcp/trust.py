"""Which `.mcp.json` files may start programs without being named each time.

Trust is for one path with one content: a file that a pull or a model changes loses it.
"""

import hashlib
import os
from pathlib import Path

from turnkeep.core import paths
from turnkeep.core.errors import ConfigError


def _mark(path: Path, data: bytes) -> Path:
    digest = hashlib.sha256(os.fsencode(path.absolute()) + b"\0" + data).hexdigest()
    return paths.data_folder() / "trusted-mcp" / digest


def is_trusted(path: Path, data: bytes) -> bool:
    return _mark(path, data).is_file()


def trust(path: Path, data: bytes) -> None:
    mark = _mark(path, data)
    try:
        mark.parent.parent.mkdir(0o700, parents=True, exist_ok=True)
        mark.parent.mkdir(0o700, exist_ok=True)
        mark.write_bytes(os.fsencode(path.absolute()) + b"\n")
    except OSError as error:
        raise ConfigError(f"Cannot write to {mark.parent}: {error.strerror}.") from None
