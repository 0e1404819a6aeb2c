"""A change of system prompt or tools, said as a new message so that the prefix stays as it is."""

import re
from difflib import SequenceMatcher

from anthropic_plugins.request.schemas import wire_tools
from turnkeep.core.messages import Native
from turnkeep.core.parts import text_block
from turnkeep.util.jsonio import Json, dumps

INLINE_TOOLS_BETA = "inline-tools-2026-09-15"
TOOL_CHANGES_BETA = "mid-conversation-tool-changes-2026-07-01"
_EDITED = "In the system instructions, each new passage replaces the old one. The rest stands."
_SENTENCE = re.compile(r".{1,300}?(?:[.!?]\s|。|\Z)|.{1,300}", re.DOTALL)
_CONTEXTS = (0, 1, 3)
_QUOTED_BYTES = 80
_MAX_COMPARED_PIECES = 2000  # The comparison can take quadratic time.
_MIN_OUTDATED_BYTES = 4096  # A new prefix also costs the model its earlier thinking.


def system_texts(setup: Json) -> list[str]:
    return [fragment["text"] for fragment in setup["system"]]


def text_changes(told: Json, wanted: Json) -> list[Native]:
    before, after = system_texts(told), system_texts(wanted)
    if after[: len(before)] == before:
        return [text_block(text) for text in after[len(before) :]]
    if not after:
        return [text_block("All earlier system instructions are withdrawn.")]
    whole = ["These instructions replace all earlier system instructions.", *after]
    edits = _edits("\n\n".join(before), "\n\n".join(after))
    is_shorter = edits is not None and len(edits) < sum(map(len, whole))
    return [text_block(text) for text in ([edits] if edits and is_shorter else whole)]


def costs_more_than_replacing(
    declared: Json, wanted: Json, change_bytes: tuple[int, int], messages: list[Native]
) -> bool:
    """Outdated text is read at each request. A new prefix is written once, at over ten times that.

    So it pays within a few requests once the outdated text is twice what must be written anew.
    """
    before, after = system_texts(declared), system_texts(wanted)
    outdated = sum(change_bytes) + sum(map(len, before)) - sum(map(len, after))
    if outdated < _MIN_OUTDATED_BYTES:
        return False
    if declared["tools"] == wanted["tools"]:
        prefix = sum(map(len, after[common_length(before, after) :]))
    else:
        prefix = len(dumps(wanted))
    conversation = len(dumps([each for each in messages if each["role"] != "system"]))
    return outdated >= 2 * (prefix + conversation - change_bytes[1])


def tool_changes(told: Json, wanted: Json, can_enforce: bool, by_name: bool) -> list[Native]:
    """With `by_name`, an added tool is not defined here: it waits in the request's `tools`."""
    before, after = ({tool["name"]: tool for tool in each["tools"]} for each in (told, wanted))
    removals = [
        {"type": "tool_removal", "tool": _reference(name)} for name in before if name not in after
    ]
    added = [
        _reference(name) if by_name else {"type": "tool_definition", "definition": tool}
        for name, tool in zip(after, wire_tools(wanted["tools"], can_enforce), strict=True)
        if before.get(name) != after[name]
    ]
    return [*removals, *({"type": "tool_addition", "tool": tool} for tool in added)]


def _reference(name: str) -> Json:
    return {"type": "tool_reference", "name": name}


def _edits(before: str, after: str) -> str | None:
    """The change as replacements, each with just enough around it to name one place."""
    old, new = pieces_of(before), pieces_of(after)
    start = common_length(old, new)
    end = common_length(old[start:][::-1], new[start:][::-1])
    start, end = max(start - _CONTEXTS[-1], 0), max(end - _CONTEXTS[-1], 0)
    old, new = old[start : len(old) - end], new[start : len(new) - end]
    if max(len(old), len(new)) > _MAX_COMPARED_PIECES:
        return None
    for context in _CONTEXTS:
        pairs = [
            ("".join(old[group[0][1] : group[-1][2]]), "".join(new[group[0][3] : group[-1][4]]))
            for group in SequenceMatcher(None, old, new).get_grouped_opcodes(context)
        ]
        quoted = [(_quoted(gone.strip(), before), come.strip()) for gone, come in pairs]
        if quoted and all(gone for gone, _ in quoted):
            edits = (f"<old>{gone}</old>\n<new>{come}</new>" for gone, come in quoted)
            return "\n".join([_EDITED, *edits])
    return None


def _quoted(passage: str, whole: str) -> str | None:
    """A long passage by its two ends. None if the quotation could mean more than one place."""
    ends = passage[:_QUOTED_BYTES], passage[-_QUOTED_BYTES:]
    if len(passage) > 3 * _QUOTED_BYTES and all(whole.count(end) == 1 for end in ends):
        return " […] ".join(ends)
    return passage if whole.count(passage) == 1 else None


def pieces_of(text: str) -> list[str]:
    """Lines, and of a long line its sentences."""
    return [
        piece
        for line in text.splitlines(keepends=True)
        for piece in (_SENTENCE.findall(line) if len(line) > 300 else (line,))
    ]


def common_length(first: list[str], second: list[str]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(first), len(second)))
