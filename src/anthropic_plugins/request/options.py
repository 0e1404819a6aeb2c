"""Betas, and `request_options`, which have the last word on a request."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from turnkeep.core.errors import ConfigError
from turnkeep.core.request import Request
from turnkeep.util.jsonio import Json

THRESHOLD_COMPACTION = "compact-2026-01-12"
ON_DEMAND_COMPACTION = "compact-2026-09-04"

_DATED = re.compile(r"(.+)-\d{4}-\d\d-\d\d")
_NOT_OPTIONS = {
    "messages": "the session's history decides it",
    "system": "give the Agent a system prompt",
    "stream": "use the streaming setting",
    "betas": "use the betas setting",
    "extra_headers": "use the headers setting",
    "extra_query": "it is not part of the body",
    "timeout": "use the timeout setting",
}

# A field, or a field with one value, and the betas of which it needs one.
_BETA_ONLY = {
    "thinking.block_binding": ("thinking-binding-controls-2026-08-01",),
    "thinking.display=updates": ("thinking-display-updates-2026-08-18",),
    "thinking.display=titles": ("thinking-display-titles-2026-12-01",),
    "context_management": ("context-management-2025-06-27", THRESHOLD_COMPACTION),
    "context_management.edits.type=compact_20260112": (THRESHOLD_COMPACTION,),
    "context_management.edits.type=clear_thinking_20251015": ("context-management-2025-06-27",),
    "context_management.edits.type=clear_tool_uses_20250919": ("context-management-2025-06-27",),
    "compaction": (ON_DEMAND_COMPACTION,),
    "fallbacks": ("server-side-fallback-2026-07-01",),
    "fallback_credit_token": ("fallback-credit-2026-07-01",),
    "resumption": ("resumption-2026-10-08",),
    "server_timeout_minutes": ("resumption-2026-10-08",),
    "billing_policy": ("user-profiles-billing-2026-10-01",),
    "thread": ("message-threads-2026-08-12",),
    "output_config.task_budget": ("task-budgets-2026-03-13",),
    "mcp_servers": ("mcp-client-2025-11-20",),
}


def has_beta(betas: Iterable[str], wanted: str) -> bool:
    """Each is reissued under later dates, so any dated edition of a name stands for it."""
    return any(
        _family(each) == _family(wanted)
        # These two share a name, and are different features.
        and {each, wanted} != {THRESHOLD_COMPACTION, ON_DEMAND_COMPACTION}
        for each in betas
    )


def want_beta(request: Request, beta: str) -> None:
    """Add the beta, unless the user has named another edition of it."""
    if not has_beta(request["betas"], beta):
        request["betas"].append(beta)


def _family(beta: str) -> str | None:
    return found[1] if (found := _DATED.fullmatch(beta)) else None


def check_options(options: Json) -> Json:
    for name in flatten(options).keys() & _NOT_OPTIONS:
        raise ValueError(f"{name} cannot be set here; {_NOT_OPTIONS[name]}")
    return options


def flatten(options: Json | None) -> Json:
    """The body fields that the options stand for. `extra_body` beats the rest."""
    fields = dict(options or {})
    extra = fields.pop("extra_body", None) or {}
    if not isinstance(extra, dict):
        raise ValueError("extra_body must be a mapping")
    return fields | flatten(extra) if extra else fields


def apply_options(payload: Json, options: Json | None, betas: Sequence[str]) -> Json:
    if not options:
        return payload
    fields = flatten(options)
    for path in _paths(fields, ""):
        if (needed := _BETA_ONLY.get(path)) and not any(has_beta(betas, b) for b in needed):
            raise ConfigError(
                f"request_options has {path}, which needs a beta. Add {needed[0]!r} to betas."
            )
    return {name: value for name, value in (payload | fields).items() if value is not None}


def _paths(value: Any, path: str) -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            if item is not None:
                yield path + key
                yield from _paths(item, f"{path}{key}.")
    elif isinstance(value, list):
        for item in value:
            yield from _paths(item, path)
    else:
        yield f"{path[:-1]}={value}"
