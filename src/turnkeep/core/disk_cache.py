"""Small facts that are worth keeping between processes, and that can be lost at no harm."""

import hashlib
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from turnkeep.core import paths
from turnkeep.util.jsonio import dumps

T = TypeVar("T")


def place(kind: str, identity: Any) -> Path:
    return paths.cache_folder() / kind / f"{hashlib.sha256(dumps(identity)).hexdigest()[:32]}.json"


def read(path: Path, type: type[T]) -> T | None:
    with suppress(OSError, ValueError):
        return msgspec.json.decode(path.read_bytes(), type=type)
    return None


def write(path: Path, value: Any) -> None:
    with suppress(OSError):
        paths.write_private(path, dumps(value))


def prune(folder: Path, max_age: float) -> None:
    """At most once in `max_age`: a service may have a file here for each of its tenants."""
    mark, oldest = folder.with_suffix(".pruned"), time.time() - max_age
    with suppress(OSError):
        if mark.exists() and mark.stat().st_mtime > oldest:
            return
        mark.touch(mode=0o600)
        for path in folder.iterdir():
            if path.stat().st_mtime < oldest:
                path.unlink()
