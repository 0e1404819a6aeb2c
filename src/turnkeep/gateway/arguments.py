"""An end for a call whose arguments are not a JSON object, when their start may have been shown."""

import json
import re
from contextlib import suppress

from turnkeep.core.interop import ToolInterop
from turnkeep.util import jsonio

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


def mend(text: str, shown: str) -> str:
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
