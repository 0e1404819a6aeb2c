"""The rules on a request's options: thinking, effort, tool choice and caching."""

from collections.abc import Collection, Iterator

from turnkeep.testing.blocks import all_blocks, blocks_of
from turnkeep.testing.rules.headers import is_on
from turnkeep.testing.rules.models import Rules
from turnkeep.util.jsonio import Json

_KEYS = {
    "thinking": {"type", "budget_tokens", "display", "block_binding"},
    "output_config": {"effort", "format", "task_budget"},
    "tool_choice": {"type", "name", "disable_parallel_tool_use"},
    "cache_control": {"type", "ttl"},
    "metadata": {"user_id"},
}


def option_problems(body: Json, rules: Rules, betas: Collection[str] | None) -> Iterator[str]:
    for name, known in _KEYS.items():
        for key in (body.get(name) or {}).keys() - known:
            yield f"{name}.{key}: Extra inputs are not permitted"
    is_manual = body.get("thinking", {}).get("type") == "enabled"
    is_forced = body.get("tool_choice", {}).get("type") in ("any", "tool")
    if is_forced and (is_manual or not rules.forced_tools):
        yield 'tool_choice: type "tool" and "any" are not supported for this model.'
    has_format = "format" in body.get("output_config", ())
    needs_output = body.get("stream") or is_manual or is_forced or has_format
    if body["max_tokens"] < (1 if needs_output else 0):
        yield "max_tokens: Input should be greater than 0"
    yield from _thinking(body, rules)
    spans_replies = body.get("tools") and (betas is None or is_on(betas, "interleaved-thinking"))
    if is_manual and body["thinking"]["budget_tokens"] >= body["max_tokens"] and not spans_replies:
        yield "`max_tokens` must be greater than `thinking.budget_tokens`"
    yield from _caching(body)
    edits = [edit["type"] for edit in body.get("context_management", {}).get("edits", ())]
    if "compact_20260112" in edits and any(
        block["type"] == "compaction" and block.get("signature") for _, block in all_blocks(body)
    ):
        yield "compact_20260112 cannot be used with a signed compaction block"


def _thinking(body: Json, rules: Rules) -> Iterator[str]:
    thinking, effort = body.get("thinking", {}), body.get("output_config", {}).get("effort")
    kind = thinking.get("type")
    if thinking and kind not in rules.thinking:
        yield f'"thinking.type.{kind}" is not supported for this model.'
    if effort and effort not in rules.efforts:
        yield f"This model does not support effort level {effort!r}."
    if kind in ("disabled", "between_tools"):
        if len(thinking) > 1:
            yield f"thinking.{kind}: Extra inputs are not permitted"
        if rules.off_caps_effort and effort in ("xhigh", "max"):
            yield f"effort {effort!r} is not supported when thinking is disabled"
    if kind == "adaptive" and "budget_tokens" in thinking:
        yield "thinking.adaptive.budget_tokens: Extra inputs are not permitted"
    if kind == "enabled" and thinking["budget_tokens"] < 1024:
        yield "thinking.enabled.budget_tokens: Input should be greater than or equal to 1024"


def _caching(body: Json) -> Iterator[str]:
    holders = [*body.get("tools", ()), *(block for _, block in all_blocks(body)), body]
    ttls = [each["cache_control"].get("ttl", "5m") for each in holders if each.get("cache_control")]
    if len(ttls) > 4:
        yield "A maximum of 4 blocks with cache_control may be provided."
    if ttls != sorted(ttls):
        yield "a ttl='1h' cache_control block must not come after a ttl='5m' one"
    if set(ttls) - {"5m", "1h"}:
        yield "cache_control.ttl: Input should be '5m' or '1h'"
    last = blocks_of(body["messages"][-1]["content"])[-1:]
    marks = [each["cache_control"] for each in (*last, body) if each.get("cache_control")]
    if len({mark.get("ttl", "5m") for mark in marks}) > 1:
        yield "the last block has a cache_control with another ttl than the top-level one"
