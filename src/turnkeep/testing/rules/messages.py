"""The rules on a conversation: what is blank, calls and their results, and system messages."""

from collections.abc import Iterator

from turnkeep.testing.blocks import all_blocks, blocks_of
from turnkeep.testing.rules.models import Rules
from turnkeep.util.jsonio import Json

_BLANK = "text content blocks must contain non-whitespace text"
_UNANSWERED = "`tool_use` ids were found without `tool_result` blocks immediately after"


def message_problems(body: Json, rules: Rules) -> Iterator[str]:
    yield from _messages(body, rules)
    yield from _pairs(body)
    yield from _system_messages(body, rules)
    yield from _system_options(body, rules)


def doubtful_problems(body: Json) -> Iterator[str]:
    seen: set[str] = set()
    for path, block in all_blocks(body):
        if block["type"] == "text" and block["text"].isspace():
            yield f"{path}: {_BLANK}"
        if block["type"] == "tool_use":
            if block["id"] in seen:
                yield f"{path}: `tool_use` ids must be unique"
            seen.add(block["id"])


def _messages(body: Json, rules: Rules) -> Iterator[str]:
    *_, last = messages = body["messages"]
    for i, message in enumerate(messages):
        for key in message.keys() - {"role", "content", "clear_at", "output_config"}:
            yield f"messages.{i}.{key}: Extra inputs are not permitted"
        may_be_empty = "output_config" in message or (
            message is last and last["role"] == "assistant"
        )
        if not message["content"] and not may_be_empty:
            yield f"messages.{i}: all messages must have non-empty content"
    for content in (body.get("system"), *(message["content"] for message in messages)):
        if content and all(block.get("text", "x").isspace() for block in blocks_of(content)):
            yield _BLANK
    if last["role"] == "assistant" and (blocks := blocks_of(last["content"])):
        is_paused = any(block["type"] not in ("text", "thinking") for block in blocks)
        if not (rules.prefill or is_paused or "compaction" in body):
            yield "This model does not support assistant message prefill."
        if not is_paused and blocks[-1].get("text", "")[-1:].isspace():
            yield "final assistant content cannot end with trailing whitespace"


def _turns(body: Json) -> list[tuple[int, str, list[Json]]]:
    """Consecutive messages of one role count as one."""
    turns: list[tuple[int, str, list[Json]]] = []
    for i, message in enumerate(body["messages"]):
        if message["content"]:
            if not turns or turns[-1][1] != message["role"]:
                turns.append((i, message["role"], []))
            turns[-1][2].extend(blocks_of(message["content"]))
    return turns


def _pairs(body: Json) -> Iterator[str]:
    waiting: list[str] = []
    open_server_calls: set[str] = set()
    for i, role, blocks in [*_turns(body), (len(body["messages"]), "end", [])]:
        results = [block["tool_use_id"] for block in blocks if block["type"] == "tool_result"]
        if stray := set(results) - set(waiting):
            yield f"messages.{i}: unexpected `tool_use_id` found in `tool_result` blocks: {stray}"
        if len(set(results)) < len(results):
            yield f"messages.{i}: each tool_use must have a single result"
        if set(waiting) - {block.get("tool_use_id") for block in blocks[: len(waiting)]}:
            yield f"messages.{i - 1}: {_UNANSWERED}"
        if role == "user" and open_server_calls and len(results) < len(blocks):
            yield f"messages.{i}: server tool use {open_server_calls} was found without its result"
        waiting = [block["id"] for block in blocks if block["type"] == "tool_use"]
        if len(set(waiting)) < len(waiting):
            yield f"messages.{i}: `tool_use` ids must be unique"
        open_server_calls |= {
            b["id"] for b in blocks if b["type"] in ("server_tool_use", "mcp_tool_use")
        }
        open_server_calls -= {block.get("tool_use_id") for block in blocks}


def _system_options(body: Json, rules: Rules) -> Iterator[str]:
    is_off = body.get("thinking", {}).get("type") in ("disabled", "between_tools")
    for i, message in enumerate(body["messages"]):
        if message.keys() & {"clear_at", "output_config"} and message["role"] != "system":
            yield f"messages.{i}: Extra inputs are not permitted"
        if "output_config" in message and is_off and rules.off_caps_effort:
            yield f"messages.{i}: effort cannot change when thinking is disabled"
        blocks = blocks_of(message["content"]) if "clear_at" in message else []
        if any(block["type"] != "text" or "cache_control" in block for block in blocks):
            yield f"messages.{i}: a message with clear_at is text only, with no cache_control"


def _system_messages(body: Json, rules: Rules) -> Iterator[str]:
    turns = _turns(body)
    for at, (i, role, blocks) in enumerate(turns):
        if role not in ("user", "assistant", "system") or (
            role == "system" and not rules.system_role
        ):
            yield f"messages.{i}: role {role!r} is not supported on this model"
        elif role == "system":
            changes_tools = any(block["type"] != "text" for block in blocks)
            if changes_tools and at and turns[at - 1][1] == "assistant":
                yield f"messages.{i}: tool changes cannot follow a paused turn"
            before = turns[at - 1] if at else (0, "", [{"type": ""}])
            if before[1] != "user" and not before[2][-1]["type"].endswith("_tool_result"):
                yield f"messages.{i}: a system message must follow a user message"
            if at + 1 < len(turns) and turns[at + 1][1] != "assistant":
                yield f"messages.{i}: a system message must be last or precede an assistant message"
