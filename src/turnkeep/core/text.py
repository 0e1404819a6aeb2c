"""Making outside text fit to be shown."""

import re

from turnkeep.core.errors import ConfigError

# C0 and C1 controls but tab and line ends, and the marks that reverse the reading direction.
_CONTROLS = re.compile("(?!\r\n)[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """The text with nothing in it that a terminal would obey."""
    return _CONTROLS.sub(lambda found: "" if found[0] == "\r" else "\ufffd", text)


def checked_name(value: object, what: str) -> str:
    """For what is stored as a key: no database takes every character."""
    if isinstance(value, str) and 0 < len(value) <= 200 and value.isprintable():
        return value
    raise ConfigError(f"{what} must be a string of 1 to 200 printable characters.")


def one_line(text: str, width: int) -> str:
    """The start of the text as one printable line of at most `width` characters."""
    line = printable(" ".join(text[: width * 8].split()))
    return line if len(line) <= width else line[: width - 1] + "…"
