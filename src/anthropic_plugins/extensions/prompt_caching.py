"""Automatic prompt caching. It marks the request alone, never the stored history."""

import sys
import time
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, chain
from typing import Any, Literal

from anthropic_plugins.endpoints.models import look_up
from anthropic_plugins.extensions.usage import read_usage
from anthropic_plugins.request.build import outgoing_of
from anthropic_plugins.request.options import flatten
from turnkeep.core.events import Event, NoticeEvent
from turnkeep.core.messages import OUTPUT_TOOL, Draft, Native
from turnkeep.core.parts import as_blocks
from turnkeep.core.plugins import Extension, RequestState
from turnkeep.core.settings import Setting
from turnkeep.core.usage import Usage
from turnkeep.util.jsonio import Json, dumps

_MAX_BREAKPOINTS = 4
_LOOKBACK = 20  # The API looks for an entry only this many blocks back from a breakpoint.
_MARKABLE = ("text", "image", "document", "search_result", "tool_use", "tool_result")

Place = tuple[str | int, int]
"""`tools`, `system` or a message's index, and then a block's index."""
_TABLE = "extensions/cache_models.toml"
_MIN_TOKENS = 512
_BYTES_PER_TOKEN = 2  # Dense text. A mark on too short a prefix is harmless; a lacking one is dear.
_TTL_SECONDS = {"5m": 300, "1h": 3600}
_MIN_MISSED_TOKENS = 500  # Fewer are not worth a notice.
_FIELDS = {
    "model": "the model",
    "tools": "the tools",
    "system": "the system prompt",
    "speed": "the speed",
    "tool_choice": "tool_choice",
    "thinking": "the thinking settings",
    "output_config": "the effort or the output's schema",
}
_PARTS = (*_FIELDS.values(), "earlier messages")


@dataclass(frozen=True, slots=True)
class _Breakpoints:
    """The API writes an entry only at a breakpoint, and a request may have four. Before the last
    one they cost nothing, so each goes where another request is likeliest to part from this one.
    """

    control: Json
    min_bytes: int
    """No shorter prefix is cached."""
    at_end: bool
    """Whether a later request is likely to begin with the whole of this one."""
    at_last_request: bool
    """Whether the previous request's entry is worth looking for."""
    at_attachments: bool

    def place(self, payload: Json, unsealed: Iterable[int]) -> Json:
        """A copy with the marks. Where another hand has set some, ours could clash with them."""
        messages, is_automatic = payload["messages"], "cache_control" in payload
        places: list[Place | None] = []
        if self.at_end and not is_automatic:
            places.append(_end_of(messages, len(messages)))
        if not _has_marks(payload, unsealed) and self._is_long(payload):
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
        return any(size >= self.min_bytes for size in accumulate(map(_size_of, parts)))

    def _in_messages(self, messages: list[Native]) -> Iterator[Place | None]:
        backwards = reversed(range(len(messages)))
        reply = next((at for at in backwards if messages[at]["role"] == "assistant"), None)
        if reply is None:
            if self.at_attachments and messages and (shared := _attachments_in(messages[0])):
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


def _attachments_in(prompt: Native) -> list[Native]:
    """The blocks before a prompt's own words, which many prompts may have in common."""
    blocks = as_blocks(prompt["content"])[:-1]
    return blocks if blocks and blocks[-1]["type"] in _MARKABLE else []


def _size_of(part: Any) -> int:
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


def _has_marks(payload: Json, unsealed: Iterable[int]) -> bool:
    """A sealed message has none."""
    holders = [payload.get("tools", ()), as_blocks(payload.get("system"))]
    holders += [payload["messages"][at]["content"] for at in unsealed]
    return any("cache_control" in block for blocks in holders for block in blocks)


class AnthropicPromptCachingExtension(Extension):
    name = "anthropic_prompt_caching"
    required_tags = frozenset({"anthropic", "prompt_caching"})
    events = frozenset({"message_start"})
    settings = (
        Setting(
            "enable_prompt_caching",
            bool,
            "Whether the endpoint caches the conversation between requests.",
            True,
            label="Prompt caching",
            icon="database",
            operational=True,
        ),
        Setting(
            "prompt_cache_ttl",
            Literal["5m", "1h"],
            "How long the cache lasts. An hour costs more to write.",
            "5m",
            label="Cache lifetime",
            icon="clock",
            operational=True,
        ),
    )

    def prepare(self, state: RequestState) -> None:
        config, features, payload = state["config"], state["features"], state["request"]["payload"]
        features["cache_expired"] = _has_expired(state)
        if not config["enable_prompt_caching"] or "cache_control" in flatten(
            config["request_options"]
        ):
            return
        control = {"type": "ephemeral", "ttl": config["prompt_cache_ttl"]}
        if "explicit_cache_only" not in state["capabilities"]:
            payload["cache_control"] = control
        if not state["history"].reply and payload["messages"]:
            parts = {
                "setup": features["setup"],
                "attached": _attachments_in(payload["messages"][0]),
            }
            features["cacheable"] = {
                name: part for name, part in parts.items() if _size_of(part) >= _min_bytes(state)
            }
        features["mark_cache"] = partial(_mark, control)

    def on_event(self, state: RequestState, event: Native) -> Iterable[Event]:
        features, usage = state["features"], event["message"].get("usage")
        if on_cached := features.get("on_cached"):
            on_cached()
        if isinstance(usage, dict) and (words := _explain_miss(state, usage)):
            return (NoticeEvent("cache", words),)
        return ()

    def finalize(self, state: RequestState) -> None:
        usage, meta = state["raw_usage"] or {}, state["accumulator"]["_metadata"]
        if words := _explain_miss(state, usage):
            meta["cache_miss"] = words
        if _cached_tokens(read_usage(usage)):
            meta["cache_prefix"] = _fingerprint(state)

    def from_native(self, native: Native, message: Draft) -> None:
        if words := native["_metadata"].get("cache_miss"):
            message["metadata"]["cache_miss"] = str(words)


def _mark(control: Json, state: RequestState, payload: Json) -> Json:
    """Called on the finished body, when all that the prefix holds is known."""
    features, goes_on = state["features"], _goes_on(state, payload)
    if "explicit_cache_only" not in state["capabilities"]:
        if not (control := payload.get("cache_control", {})):  # Another extension took it out.
            return payload
        if not goes_on:
            payload = {name: value for name, value in payload.items() if name != "cache_control"}
    return _Breakpoints(
        control,
        _min_bytes(state),
        at_end=goes_on,
        at_last_request=goes_on or not (features["cache_expired"] or _has_new_prefix(state)),
        at_attachments=goes_on or "attached" in features.get("shared", ()),
    ).place(payload, outgoing_of(state).unsealed(payload["messages"]))


def _min_bytes(state: RequestState) -> int:
    tokens: int = look_up(_TABLE, state["model"]["id"]).get("min_tokens", _MIN_TOKENS)
    return tokens * _BYTES_PER_TOKEN


def _goes_on(state: RequestState, payload: Json) -> bool:
    """Whether a later request may read all of this one. If not, to write it is a loss."""
    features, reply = state["features"], state["history"].reply
    if features.get("internal"):
        return False
    if any(tool.get("name") != OUTPUT_TOOL for tool in payload.get("tools", ())):
        return True
    # As when the system prompt holds the time, on a model that takes no system messages.
    changes_each_turn = (
        _has_new_prefix(state)
        and reply is not None
        and "replaced_setup" in reply.meta
        and sum(entry.kind == "setup" for entry in state["history"].entries[-5:]) > 1
    )
    return not (features.get("paced") or features.get("batch") or changes_each_turn)


def _has_new_prefix(state: RequestState) -> bool:
    is_change = any(entry.kind == "setup" for entry in state["history"].unanswered)
    return is_change and not outgoing_of(state).appends


def _fingerprint(state: RequestState) -> str:
    """A checksum for each part of the prefix. Stored with the reply, it outlives the process."""
    payload = state["request"]["payload"] | flatten(state["config"]["request_options"])
    edits = [each.get("made_at") for each in state["amendments"] if _edits_messages(each)]
    return " ".join(f"{zlib.crc32(dumps(part)):x}" for part in (*map(payload.get, _FIELDS), edits))


def _has_expired(state: RequestState) -> bool:
    """Whether the entry of the latest reply's request is gone. Its life began with that request."""
    if not (reply := state["history"].reply):
        return True
    began = reply.created - (Usage.from_dict(reply.meta.get("usage")).seconds or 0)
    return time.time() - began > _TTL_SECONDS[state["config"]["prompt_cache_ttl"]]


def _cached_tokens(usage: Usage) -> int:
    return (usage.cache_read_tokens or 0) + (usage.cache_write_tokens or 0)


def _explain_miss(state: RequestState, raw_usage: Json) -> str | None:
    """Why a request did not read what the last one cached, if the counts show that. Or None."""
    reply, usage = state["history"].reply, read_usage(raw_usage)
    if not reply or "cache_prefix" not in reply.meta or usage.cache_read_tokens is None:
        return None
    lost = _cached_tokens(Usage.from_dict(reply.meta.get("usage"))) - usage.cache_read_tokens
    if lost < _MIN_MISSED_TOKENS:
        return None
    stored = str(reply.meta.get("cache_prefix")).split()
    sums = zip(_PARTS, stored, _fingerprint(state).split(), strict=False)
    if changed := [name for name, before, now in sums if before != now]:
        cause = f"{' and '.join(changed)} changed"
    elif state["features"]["cache_expired"]:
        cause = f"it lasts only {state['config']['prompt_cache_ttl']} (prompt_cache_ttl)"
    else:
        return None
    return f"The prompt cache missed {lost:,} tokens, since {cause}."


def _edits_messages(amendment: Json) -> bool:
    return amendment["type"] == "summary" or "entries" in amendment
