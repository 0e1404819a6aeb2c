"""Why a request did not read what the one before it had cached."""

import time
import zlib

from anthropic_plugins.extensions.usage import read_usage
from anthropic_plugins.request.raw_options import flatten
from turnkeep.core.plugins import RequestState
from turnkeep.core.usage import Usage
from turnkeep.util.jsonio import Json, dumps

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


def fingerprint(state: RequestState) -> str:
    """A checksum for each part of the prefix. Stored with the reply, it outlives the process."""
    payload = state["request"]["payload"] | flatten(state["config"]["request_options"] or {})
    edits = [each.get("made_at") for each in state["amendments"] if _edits_messages(each)]
    return " ".join(f"{zlib.crc32(dumps(part)):x}" for part in (*map(payload.get, _FIELDS), edits))


def has_expired(state: RequestState) -> bool:
    """Whether the entry of the latest reply's request is gone. Its life began with that request."""
    if not (reply := state["history"].reply):
        return True
    began = reply.created - (Usage.from_dict(reply.meta.get("usage")).seconds or 0)
    return time.time() - began > _TTL_SECONDS[state["config"]["prompt_cache_ttl"]]


def cached_tokens(usage: Usage) -> int:
    return (usage.cache_read_tokens or 0) + (usage.cache_write_tokens or 0)


def explain_miss(state: RequestState, raw_usage: Json) -> str | None:
    """None unless the endpoint's counts show a miss, and its cause is known."""
    reply, usage = state["history"].reply, read_usage(raw_usage)
    if not reply or "cache_prefix" not in reply.meta or usage.cache_read_tokens is None:
        return None
    lost = cached_tokens(Usage.from_dict(reply.meta.get("usage"))) - usage.cache_read_tokens
    if lost < _MIN_MISSED_TOKENS:
        return None
    stored = str(reply.meta.get("cache_prefix")).split()
    sums = zip(_PARTS, stored, fingerprint(state).split(), strict=False)
    if changed := [name for name, before, now in sums if before != now]:
        cause = f"{' and '.join(changed)} changed"
    elif state["features"]["cache_expired"]:
        cause = f"it lasts only {state['config']['prompt_cache_ttl']} (prompt_cache_ttl)"
    else:
        return None
    return f"The prompt cache missed {lost:,} tokens, since {cause}."


def _edits_messages(amendment: Json) -> bool:
    return amendment["type"] == "summary" or "entries" in amendment
