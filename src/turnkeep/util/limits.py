"""Sizes past which input is refused. Each lies well above real use; docs/reliability.md has why."""

import io
import os
from contextlib import suppress
from pathlib import Path
from typing import IO

MIB = 1024 * 1024

MAX_JSON_DEPTH = 128
MAX_EVENT_BYTES = 32 * MIB
MAX_REPLY_BYTES = 256 * MIB
MAX_PROMPT_BYTES = 128 * MIB
MAX_STEERING_BYTES = MIB
MAX_TOOL_RESULT_BYTES = 32 * MIB
MAX_IMPORT_BYTES = 1024 * MIB


def read_within(path: Path, limit: int) -> bytes | None:
    """None if the file is over the limit. It counts bytes, since a pipe or device has no size."""
    with path.open("rb") as file:
        return read_rest(file, limit)


def known_size(file: IO[bytes]) -> int:
    """How much is left to read, or 0 where that cannot be told, as of a pipe."""
    with suppress(OSError, AttributeError):
        return os.fstat(file.fileno()).st_size - file.tell()
    return 0


def read_rest(file: IO[bytes], limit: int) -> bytes | None:
    """None if it is over the limit. In pieces, since one read would reserve all of the limit."""
    if known_size(file) > limit:
        return None
    data = io.BytesIO()
    while data.tell() <= limit and (piece := file.read(MIB)):
        data.write(piece)
    return data.getvalue() if data.tell() <= limit else None
