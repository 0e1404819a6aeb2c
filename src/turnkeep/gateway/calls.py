"""Tool calls put together from their pieces. Arguments are checked before they are shown."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import msgspec

from turnkeep.core.interop import ToolInterop
from turnkeep.gateway.call_ids import Carried
from turnkeep.gateway.chunks import CallPiece, Function
from turnkeep.gateway.errors import upstream_fault
from turnkeep.util import jsonio

# A check reads the arguments from their start, so it waits until they have grown by this share.
# Short ones are checked at every piece, and the work on long ones stays in step with their length.
_GROWTH = 1 / 128
# The depth at which an input sits when it comes back in a request, whose nesting has a limit.
_DEPTH_IN_REQUEST = 5
_decode_object = msgspec.json.Decoder(dict).decode
_STRING = r'"(?:[^"\\]++|\\.)*+'
_STRINGS = re.compile(f'{_STRING}"?', re.S)
_BRACKETS = re.compile(rf'{_STRING}"?|([{{\[])|([}}\]])', re.S)
_ESCAPES = {code: f"\\u{code:04x}" for code in range(32)}
# One of these completes the token in which a piece of JSON stops, whichever that is.
_TOKEN_ENDS = (
    *("", "0", ":0", '"":0'),
    *(text + colon for text in ('"', 'n"', '0000"') for colon in ("", ":0")),
    *(word[cut:] for word in ("true", "false", "null") for cut in range(1, len(word))),
)
_INVALID = "INVALID_JSON"
_repair = ToolInterop().repair


@dataclass(slots=True)
class Call:
    id: str = ""
    name: str = ""
    extra_content: Any = None
    announced: Carried | None = None
    """What went into the id that the client was shown."""
    is_closed: bool = False
    _checked: str = ""
    _shown: int = 0
    _unchecked: list[str] = field(default_factory=list)
    _unchecked_size: int = 0
    _verdict: tuple[int, bool] = (0, False)

    def add(self, piece: str) -> None:
        self._unchecked.append(piece)
        self._unchecked_size += len(piece)

    def is_due(self) -> bool:
        return self._unchecked_size > len(self._checked) * _GROWTH

    def arguments(self) -> str:
        self._checked += "".join(self._unchecked)
        self._unchecked, self._unchecked_size = [], 0
        return self._checked

    def is_under_way(self) -> bool:
        """Whether the arguments are the start of a JSON object, and not yet all of it."""
        text = self.arguments()
        try:
            _decode_object(text)
        except (ValueError, RecursionError) as error:
            # Anything else waits: `1.` is malformed now, and a number after the next piece.
            return "truncated" in str(error) and text.lstrip().startswith("{")
        return False

    def is_whole(self) -> bool:
        """Whether the arguments are one JSON object, which a client could also send back."""
        text = self.arguments()
        if self._verdict[0] != len(text):
            try:
                value = jsonio.clean(jsonio.loads(text), _DEPTH_IN_REQUEST)
            except ValueError:
                value = None
            self._verdict = len(text), isinstance(value, dict)
        return self._verdict[1]

    def mend(self) -> None:
        text = self.arguments()
        self._checked = _mended(text, text[: self._shown])
        self._verdict = -1, False

    def take_progress(self) -> str:
        """What was checked since the last time."""
        progress, self._shown = self._checked[self._shown :], len(self._checked)
        return jsonio.clean_text(progress)


class Calls:
    """Finds the call that a piece belongs to."""

    def __init__(self) -> None:
        self.all: list[Call] = []
        self._by_index: dict[int | None, Call] = {}

    def add(self, piece: CallPiece, *, is_whole: bool) -> Call:
        function = piece.function or Function()
        arguments = function.arguments or ""
        if isinstance(arguments, dict):
            arguments = json.dumps(arguments)
        call = None if is_whole else self._by_index.get(piece.index)
        # Some upstreams number every call 0, or none at all. Others repeat id and name each time.
        if call is None or (function.name and call.name and _is_another(call, piece, arguments)):
            call = self._by_index[piece.index] = Call()
            self.all.append(call)
        call.id = call.id or piece.id or ""
        call.extra_content = call.extra_content or piece.extra_content
        if function.name and function.name != call.name:
            if call.announced:
                raise upstream_fault("changed the name of a tool call halfway")
            call.name += function.name
        call.add(arguments)
        return call


def _is_another(call: Call, piece: CallPiece, arguments: str) -> bool:
    if piece.id and call.id:
        return piece.id != call.id
    return arguments.startswith("{") and call.is_whole()


def _mended(text: str, shown: str) -> str:
    """Arguments that begin with `shown`: the repaired ones, or else ones that no tool takes.

    The client then answers with an error, from which the model learns. Fields that were shown are
    set to null by a second mention, so that no tool runs on half of a command or a file.
    """
    if (repaired := _repair(text)) is not None:
        if not shown:
            return json.dumps(repaired, ensure_ascii=False)
        return _STRINGS.sub(lambda found: found[0].translate(_ESCAPES), text)
    closers: list[str] = []
    for opening, closing in _BRACKETS.findall(shown):
        if opening:
            closers.append("}" if opening == "{" else "]")
        elif closing and closers:
            closers.pop()
    for end in _TOKEN_ENDS:
        start = (shown or "{") + end + "".join(reversed(closers[1:]))
        with suppress(ValueError):
            voided = dict.fromkeys(jsonio.loads(start + "}"))
            return start + ("," if voided else "") + json.dumps(voided | {_INVALID: text})[1:]
    return text
