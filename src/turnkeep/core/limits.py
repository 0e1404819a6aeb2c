"""Sizes past which input is refused. Each lies well above real use; docs/reliability.md has why."""

from pathlib import Path

MIB = 1024 * 1024

MAX_JSON_DEPTH = 128
MAX_EVENT_BYTES = 32 * MIB
MAX_REPLY_BYTES = 256 * MIB
MAX_PROMPT_BYTES = 128 * MIB
MAX_TOOL_RESULT_BYTES = 32 * MIB
MAX_IMPORT_BYTES = 1024 * MIB


def read_within(path: Path, limit: int) -> bytes | None:
    """None if the file is over the limit. It counts bytes, since a pipe or device has no size."""
    with path.open("rb") as file:
        data = file.read(limit + 1)
    return data if len(data) <= limit else None
