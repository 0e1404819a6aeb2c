"""Making text fit to be shown."""

import re
from collections.abc import Iterator

# C0 and C1 controls but tab and line ends, and the marks that reverse the reading direction.
_CONTROLS = re.compile("(?!\r\n)[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
# ECMA-48: a control sequence, a command string with its end, or a short escape. An introducer
# that begins none of them goes alone, so that what is left cannot close up into a new one.
_ESCAPES = re.compile(
    r"(?:\x1b\[|\x9b)[0-?]*+[ -/]*+[@-~]"
    r"|(?:\x1b[]PX^_]|[\x90\x98\x9d-\x9f])[^\a\n\x1b\x90-\x9f]*+(?:\a|\x1b\\|\x9c)"
    r"|\x1b[ -/]*+[0-~]|[\x1b\x90\x98\x9b\x9d-\x9f]"
)
_LINE = re.compile(r"[^\r\n]+(?:\r\n?|\n)?|\r\n?|\n")


def lines_of(text: str) -> Iterator[str]:
    """With their ends. Unlike `splitlines`, it is lazy, and a form feed or U+2028 ends none."""
    return (found[0] for found in _LINE.finditer(text))


def without_escapes(text: str) -> str:
    return _ESCAPES.sub("", text)


def printable(text: str) -> str:
    """The text with nothing in it that a terminal would obey."""
    return _CONTROLS.sub(lambda found: "" if found[0] == "\r" else "\ufffd", text)


def one_line(text: str, width: int) -> str:
    """The start of the text as one printable line of at most `width` characters."""
    line = printable(" ".join(text[: width * 8].split()))
    return line if len(line) <= width else line[: width - 1] + "…"
