"""The one place where a file's bytes become text."""

import math
from typing import NamedTuple

# In order of trust. Among all encodings, a short Western file is often misread.
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
# Nearly any bytes are valid cp1252. Text in another code page then reads as noise.
_MAX_NOISE = 0.5


class NotText(ValueError):
    """Its message ends a sentence such as "Cannot read notes.txt: …"."""


class Decoded(NamedTuple):
    text: str
    """Without a byte-order mark, and with its line ends as they were."""
    encoding: str
    """`text.encode(encoding)` gives a file of the same kind."""

    @property
    def caveat(self) -> str | None:
        """What to tell the user of a guess, after the file's name. Unicode needs no guess."""
        return "is not Unicode, and was read as Windows-1252" if self.encoding == "cp1252" else None


def decode(data: bytes) -> Decoded:
    """Text as editors, Excel and PowerShell save it. Raises NotText."""
    from charset_normalizer import from_bytes

    # Its own ranking takes one line of UTF-8 in forty for cp1252, so every reading is asked for.
    readings = from_bytes(
        data, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    best = min(readings, key=lambda each: _ENCODINGS.index(each.encoding), default=None)
    if best is None or "\0" in str(best) or (best.encoding == "cp1252" and best.chaos > _MAX_NOISE):
        raise NotText(
            "it is binary, or text in an encoding other than UTF-8, UTF-16 and Windows-1252. "
            "If it is text, save it as UTF-8"
        )
    is_marked = best.bom and best.encoding == "utf_8"
    return Decoded(str(best), "utf_8_sig" if is_marked else best.encoding)
