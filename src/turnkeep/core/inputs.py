"""Names and files that users give. Any trouble with one is a ConfigError."""

import logging
from pathlib import Path

from turnkeep.core.errors import ConfigError
from turnkeep.util.decoding import Decoded, NotText, decode
from turnkeep.util.limits import MIB, read_within

log = logging.getLogger("turnkeep")


def checked_name(value: object, what: str, longest: int = 200) -> str:
    """For what is stored as a key: no database takes every character."""
    if isinstance(value, str) and 0 < len(value) <= longest and value.isprintable():
        return value
    raise ConfigError(f"{what} must be a string of 1 to {longest} printable characters.")


def read_named_file(path: Path, limit: int) -> bytes:
    try:
        data = read_within(path, limit)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    if data is None:
        raise ConfigError(f"{path} is over {limit // MIB} MiB. Is it the right file?")
    return data


def decode_named(data: bytes, name: object) -> Decoded:
    """`decode` for what a user brought. A guess is logged, and a failure is a ConfigError."""
    try:
        decoded = decode(data)
    except NotText as error:
        raise ConfigError(f"Cannot read {name}: {error}.") from None
    if decoded.caveat:
        log.warning("%s %s.", name, decoded.caveat)
    return decoded
