"""The rules that depend on a request's version and betas."""

import re
from collections.abc import Collection, Iterator

from turnkeep.testing.blocks import all_blocks, blocks_of
from turnkeep.util.jsonio import Json

_DATE = re.compile(r"-\d{4}-\d\d-\d\d$")
CURRENT_VERSION = "2026-10-21"
SAMPLING = {"temperature", "top_p", "top_k"}
# A field or a block type, and how the names of the betas that allow it begin.
BETA_FIELDS = {
    "context_management": ("context-management", "compact"),
    "compaction": ("compact",),
    "fallbacks": ("server-side-fallback",),
    "fallback_credit_token": ("fallback-credit",),
    "resumption": ("resumption",),
    "server_timeout_minutes": ("resumption",),
    "billing_policy": ("user-profiles-billing",),
    "thread": ("message-threads",),
    "mcp_servers": ("mcp-client",),
}
_BETAS = BETA_FIELDS | {
    "mcp_tool_use": ("mcp-client",),
    "block_binding": ("thinking-binding-controls",),
    "display=updates": ("thinking-display-updates",),
    "display=titles": ("thinking-display-titles",),
    "task_budget": ("task-budgets",),
    "tool_addition": ("mid-conversation-tool-changes", "inline-tools"),
    "tool_removal": ("mid-conversation-tool-changes", "inline-tools"),
    "tool_definition": ("inline-tools",),
    "messages.clear_at": ("mid-conversation-system-clear-at",),
    "messages.output_config": ("mid-conversation-output-config",),
}


def version_problems(body: Json, version: str) -> Iterator[str]:
    if version != CURRENT_VERSION:
        return
    for name in body.keys() & SAMPLING:
        yield f"{name}: Extra inputs are not permitted"
    for i, message in enumerate(body["messages"]):
        for block in blocks_of(message["content"]):
            place = message["role"], block["type"]
            if place == ("assistant", "document"):
                yield f"messages.{i}: a document is not permitted in an assistant message"
            if place == ("user", "text") and block.get("citations"):
                yield f"messages.{i}: citations are not permitted in a user's text"


def is_on(betas: Collection[str], *beginnings: str) -> bool:
    return any(beta.startswith(beginnings) and _DATE.search(beta) for beta in betas)


def beta_problems(body: Json, betas: Collection[str]) -> Iterator[str]:
    thinking = body.get("thinking", {})
    used = {*body, *thinking, *body.get("output_config", ()), f"display={thinking.get('display')}"}
    used |= {f"messages.{key}" for message in body["messages"] for key in message}
    for _, block in all_blocks(body):
        used |= {block["type"], block.get("tool", {}).get("type")}
    for name in used & _BETAS.keys():
        if not is_on(betas, *_BETAS[name]):
            yield f"{name}: Extra inputs are not permitted"
