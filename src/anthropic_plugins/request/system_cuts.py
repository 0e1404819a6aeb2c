"""Cutting a system prompt before the line that varies, so that what precedes it can be cached.

A signature covers the blocks as they were sent, so a session keeps the cut that it began with.
"""

from anthropic_plugins.request.outgoing import Outgoing
from anthropic_plugins.request.setup_changes import common_length, pieces_of, system_texts
from turnkeep.core.plugins import RequestState

_MIN_HEAD_BYTES = 1024
_MAX_PROMPTS = 64

Cut = tuple[int, int]
"""A fragment's index, and how many of its pieces come before the cut."""


class SystemCuts:
    def __init__(self) -> None:
        # By its first words, the latest prompt that began a session, and where its kind varies.
        self._openings: dict[str, tuple[list[str], Cut | None]] = {}

    def texts(self, state: RequestState, outgoing: Outgoing) -> list[str]:
        texts = system_texts(outgoing.declared)
        if "prompt_caching" not in state["capabilities"] or sum(map(len, texts)) < _MIN_HEAD_BYTES:
            return texts
        if before := system_texts(outgoing.superseded):
            cut = _first_change(before, texts)
        elif first := next((e for e in state["history"].entries if e.kind == "reply"), None):
            cut = first.meta.get("system_cut")
        elif cut := self._learn(texts):
            state["accumulator"]["_metadata"]["system_cut"] = list(cut)
        match cut:
            case [int(at), int(count)] if 0 <= at < len(texts):
                head = "".join(pieces_of(texts[at])[:count])
                if head.strip() and (rest := texts[at][len(head) :]).strip():
                    texts[at : at + 1] = head, rest
        return texts

    def _learn(self, texts: list[str]) -> Cut | None:
        key = texts[0][:_MIN_HEAD_BYTES]
        before, known = self._openings.pop(key, (texts, None))
        cut = min(filter(None, (known, _first_change(before, texts))), default=None)
        self._openings[key] = list(texts), cut
        for oldest in list(self._openings)[:-_MAX_PROMPTS]:
            self._openings.pop(oldest, None)
        return cut


def _first_change(before: list[str], texts: list[str]) -> Cut | None:
    at = common_length(before, texts)
    if at == min(len(before), len(texts)):
        return None
    pieces = pieces_of(texts[at])
    count = common_length(pieces_of(before[at]), pieces)
    return (at, count) if sum(map(len, pieces[:count])) >= _MIN_HEAD_BYTES else None
