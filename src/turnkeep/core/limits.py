"""Sizes past which input is refused. Each lies well above real use; docs/reliability.md has why."""

from pathlib import Path

from turnkeep.core.errors import ConfigError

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


def read_named_file(path: Path, limit: int) -> bytes:
    """One that the user named, so any trouble is a ConfigError."""
    try:
        data = read_within(path, limit)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    if data is None:
        raise ConfigError(f"{path} is over {limit // MIB} MiB. Is it the right file?")
    return data
