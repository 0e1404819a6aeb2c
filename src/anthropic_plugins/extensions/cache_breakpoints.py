"""Where a request's cache breakpoints go.

The API writes an entry only at a breakpoint, and a request may have four. Before the last one they
cost nothing, so each goes where another request is likeliest to part from this one.
"""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import Any

from anthropic_plugins.content.blocks import as_blocks
from turnkeep.core.messages import Native
from turnkeep.util.jsonio import Json, dumps

_MAX_BREAKPOINTS = 4
_LOOKBACK = 20  # The API looks for an entry only this many blocks back from a breakpoint.
_MARKABLE = ("text", "image", "document", "search_result", "tool_use", "tool_result")

Place = tuple[str | int, int]
"""`tools`, `system` or a message's index, and then a block's index."""


@dataclass(frozen=True, slots=True)
class Breakpoints:
    control: Json
    min_bytes: int
    """No shorter prefix is cached."""
    at_end: bool
    """Whether a later request is likely to begin with the whole of this one."""
    at_last_request: bool
    """Whether the previous request's entry is worth looking for."""
    at_attachments: bool

    def place(self, payload: Json) -> Json:
        """A copy with the marks. Where another hand has set some, ours could clash with them."""
        messages, is_automatic = payload["messages"], "cache_control" in payload
        places: list[Place | None] = []
        if self.at_end and not is_automatic:
            places.append(_end_of(messages, len(messages)))
        if not _has_marks(payload) and self._is_long(payload):
            places += [*self._in_messages(messages), *self._in_setup(payload)]
        marked = payload | {"messages": list(messages)}
        chosen = list(dict.fromkeys(filter(None, places)))
        for holder, at in chosen[: _MAX_BREAKPOINTS - is_automatic]:
            if isinstance(holder, str):
                marked[holder] = self._marked(marked[holder], at)
            else:
                message = marked["messages"][holder]
                content = self._marked(message["content"], at)
                marked["messages"][holder] = message | {"content": content}
        return marked

    def _marked(self, content: Any, at: int) -> list[Native]:
        blocks = list(as_blocks(content))
        blocks[at] = blocks[at] | {"cache_control": self.control}
        return blocks

    def _is_long(self, payload: Json) -> bool:
        contents = (message["content"] for message in payload["messages"])
        parts = chain((payload.get("system"), payload.get("tools")), contents)
        return any(size >= self.min_bytes for size in accumulate(map(size_of, parts)))

    def _in_messages(self, messages: list[Native]) -> Iterator[Place | None]:
        backwards = reversed(range(len(messages)))
        reply = next((at for at in backwards if messages[at]["role"] == "assistant"), None)
        if reply is None:
            if self.at_attachments and messages and (shared := attachments_in(messages[0])):
                yield 0, len(shared) - 1
            return
        blocks = [block for each in messages[reply:] for block in as_blocks(each["content"])]
        if self.at_last_request and (not self.at_end or len(blocks) >= _LOOKBACK):
            yield _end_of(messages, reply)
        # Forks share the reply that ends a turn, and part at the next prompt.
        ends_a_turn = reply < len(messages) - 1 and all(b["type"] != "tool_use" for b in blocks)
        if self.at_end and ends_a_turn:
            yield _end_of(messages, reply + 1)

    def _in_setup(self, payload: Json) -> list[Place]:
        """Its end; its last long part, after which a date or a name may differ; the longest."""
        tools = payload.get("tools", ())
        loaded = [at for at, tool in enumerate(tools) if not tool.get("defer_loading")]
        sizes: dict[Place, int] = {("tools", at): len(dumps(tools)) for at in loaded[-1:]}
        for at, block in enumerate(as_blocks(payload.get("system"))):
            sizes["system", at] = len(dumps(block))
        ends = zip(sizes, accumulate(sizes.values()), strict=True)
        places = [place for place, end in ends if end >= self.min_bytes][::-1]
        total = sum(sizes.values())
        long = [place for place in places if sizes[place] >= total / 10]
        return [*places[:1], *long[:1], *sorted(places, key=sizes.__getitem__, reverse=True)]


def attachments_in(prompt: Native) -> list[Native]:
    """The blocks before a prompt's own words, which many prompts may have in common."""
    blocks = as_blocks(prompt["content"])[:-1]
    return blocks if blocks and blocks[-1]["type"] in _MARKABLE else []


def size_of(part: Any) -> int:
    """In bytes. An image or a document takes many tokens, even where it goes by an id or a URL."""
    if isinstance(part, list) and any(each.get("type") in ("image", "document") for each in part):
        return sys.maxsize
    return len(dumps(part))


def _end_of(messages: list[Native], count: int) -> Place | None:
    """The last block of the first `count` messages that can take a mark."""
    for at in reversed(range(count)):
        blocks = [] if "clear_at" in messages[at] else as_blocks(messages[at]["content"])
        for place in reversed(range(len(blocks))):
            if blocks[place]["type"] in _MARKABLE:
                return at, place
    return None


def _has_marks(payload: Json) -> bool:
    holders = [payload.get("tools", ()), as_blocks(payload.get("system"))]
    holders += [message["content"] for message in payload["messages"]]
    return any("cache_control" in block for blocks in holders for block in blocks)
