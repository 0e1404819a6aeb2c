"""A command's output as a terminal would leave it, redacted, and only then cut."""

import re
import threading
from collections.abc import Callable
from typing import IO

from turnkeep.util.limits import MIB
from turnkeep.util.text import without_escapes

Redact = Callable[[str], str]

MAX_SECRET_LENGTH = 16_384
"""Where text has to be cut before it is redacted, this much more is cut afterwards."""

_SHOWN_BYTES = 30_000
_KEPT_BYTES = 8 * MIB
_SCREEN_ROWS = 200
_TAIL_ROWS, _TAIL_COLUMNS = 20, 500
_MOVE = re.compile(rb"(\r|\x08|\x1b\[\d{0,4}[ABEFGJK])")
_UNFINISHED = re.compile(rb"\x1b(?:\[[0-?]*[ -/]*|[\]PX^_][^\x07\x1b\n]*\x1b?|[ -/]*)\Z")
_MAX_ESCAPE_BYTES = 4096
_ALARM = re.compile(rb"\b(?:warn|error|fail|fatal)", re.IGNORECASE)
_PROGRESS = re.compile(rb"[^a-zA-Z]+")
_MAX_ALARMS = 100


class Output:
    def __init__(self) -> None:
        self._rows = [bytearray()]
        """The last lines, which can still be redrawn."""
        self._row = 0
        self._is_at_margin = True
        self._alarms: set[bytes] = set()
        self._start, self._end = bytearray(), bytearray()
        self._left_out = 0
        self._taken = 0
        """How many of the rows `text` has given already."""
        self._lock = threading.Lock()

    def read(self, pipe: IO[bytes]) -> None:
        rest = b""
        with pipe:
            while data := pipe.read(65536):
                data = rest + data
                unfinished = _UNFINISHED.search(data, max(0, len(data) - _MAX_ESCAPE_BYTES))
                rest = unfinished[0] if unfinished else b""
                plain = data.removesuffix(rest).replace(b"\r\n", b"\n")
                with self._lock:
                    for index, piece in enumerate(_MOVE.split(plain)):
                        (self._move if index % 2 else self._write)(piece)

    def tail(self, redact: Redact = str) -> str:
        """The last lines so far, for a person to watch."""
        with self._lock:
            last = b"\n".join(self._rows[-_TAIL_ROWS - 1 :])
        lines = redact(last.decode(errors="replace")).rstrip("\n").split("\n")
        return "\n".join(line[:_TAIL_COLUMNS] for line in lines[-_TAIL_ROWS:])

    def text(self, redact: Redact = str, save: Callable[[bytes], str] | None = None) -> str:
        """What is new since the last call. If it is cut, `save` gets it all, and says where."""

        def redacted(data: bytearray) -> bytes:
            return redact(data.decode(errors="replace")).encode()

        with self._lock:
            start, left_out = self._start, self._left_out
            end = self._end + b"\n".join(self._rows[self._taken :])
            # An unended line is given again, since it may hold the first half of a secret.
            self._start, self._end = bytearray(), bytearray()
            self._left_out, self._taken = 0, self._row
        if left_out:
            left_out += 2 * MAX_SECRET_LENGTH
            parts = redacted(start)[:-MAX_SECRET_LENGTH], redacted(end)[MAX_SECRET_LENGTH:]
        else:
            parts = redacted(start + end), b""
        whole = b"".join(parts)
        if (excess := len(whole) - _SHOWN_BYTES) <= 0:
            return whole.decode()
        where = save((_gap(left_out) if left_out else b"").join(parts)) if save else ""
        half = _SHOWN_BYTES // 2
        shown = whole[:half] + _gap(left_out + excess, where) + whole[-half:]
        return shown.decode(errors="ignore")  # The cut may split a character.

    def _write(self, text: bytes) -> None:
        if b"\x1b" in text:  # It may begin or end within a character.
            plain = without_escapes(text.decode(errors="surrogateescape"))
            text = plain.encode(errors="surrogateescape")
        for index, line in enumerate(text.rsplit(b"\n", _SCREEN_ROWS)):
            if index:
                self._move_to(self._row + 1)
            if line:
                if self._is_at_margin:
                    self._erase(self._row)
                self._rows[self._row] += line
                self._is_at_margin = False
        if (gone := min(self._row, len(self._rows) - _SCREEN_ROWS)) > 0:
            self._keep(b"\n".join([*self._rows[self._taken : gone], b""]))
            del self._rows[:gone]
            self._row, self._taken = self._row - gone, max(0, self._taken - gone)
        if len(self._rows[self._row]) > 65536:  # No progress bar is as long.
            self._keep(b"\n".join(self._rows[self._taken : self._row + 1]))
            self._rows, self._row, self._taken = [bytearray()], 0, 0

    def _move(self, code: bytes) -> None:
        kind, count = code[-1:], int(code[2:-1] or 0)
        if kind == b"\b":
            del self._rows[self._row][-1:]
        elif kind in b"AF":
            self._move_to(max(0, self._row - (count or 1)))
        elif kind in b"BE":
            self._move_to(min(len(self._rows) - 1, self._row + (count or 1)))
        elif kind == b"\r" or (kind == b"G" and count <= 1):
            self._is_at_margin = True
        elif kind in b"JK" and (self._is_at_margin or (kind == b"K" and count)):
            self._erase(self._row)
            while kind == b"J" and len(self._rows) > self._row + 1:
                self._erase(len(self._rows) - 1)
                self._rows.pop()

    def _move_to(self, row: int) -> None:
        if row == len(self._rows):
            self._rows.append(bytearray())
        self._row, self._is_at_margin, self._taken = row, True, min(self._taken, row)

    def _erase(self, row: int) -> None:
        """A progress bar draws over whatever else was printed, so a warning is kept above it."""
        line, self._rows[row] = self._rows[row], bytearray()
        if len(self._alarms) < _MAX_ALARMS and _ALARM.search(line):
            words = _PROGRESS.sub(b"", line)
            if words not in self._alarms:
                self._alarms.add(words)
                self._rows.insert(0, line)
                self._row += 1

    def _keep(self, data: bytes) -> None:
        room = _KEPT_BYTES // 2 - len(self._start)
        self._start += data[:room]
        self._end += data[room:]
        if (excess := len(self._end) - _KEPT_BYTES // 2) > 0:
            del self._end[:excess]
            self._left_out += excess


def _gap(size: int, advice: str = "") -> bytes:
    return f"\n[truncated: {size:,} bytes left out{advice and '. '}{advice}]\n".encode()
