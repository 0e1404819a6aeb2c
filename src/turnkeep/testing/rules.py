"""The rules by which the Messages API answers 400, in its own words where those are known."""

import re
from collections.abc import Collection, Iterator
from itertools import chain

from turnkeep.core.jsonio import Json
from turnkeep.testing.blocks import all_blocks, blocks_of
from turnkeep.testing.claude_models import Rules, rules_for
from turnkeep.testing.header_rules import (
    BETA_FIELDS,
    CURRENT_VERSION,
    SAMPLING,
    beta_problems,
    version_problems,
)
from turnkeep.testing.media_rules import media_problems
from turnkeep.testing.option_rules import option_problems

_STABLE_FIELDS = {
    *("model", "max_tokens", "messages", "system", "stream", "tools", "tool_choice", "thinking"),
    *("output_config", "cache_control", "stop_sequences", "metadata", "service_tier", "speed"),
    *("inference_geo", "container", "diagnostics"),
}
_BLOCK_KEYS = {
    "text": {"text", "citations"},
    "thinking": {"thinking", "signature"},
    "redacted_thinking": {"data"},
    "tool_use": {"id", "name", "input", "caller", "toolset_name"},
    "tool_result": {"tool_use_id", "content", "is_error", "status", "toolset_name"},
    "image": {"source"},
}
_BLANK = "text content blocks must contain non-whitespace text"
_UNANSWERED = "`tool_use` ids were found without `tool_result` blocks immediately after"


class Refusal(Exception):
    """A request that the API would answer with a 400."""


def check_request(
    body: Json,
    *,
    version: str = CURRENT_VERSION,
    betas: Collection[str] | None = (),
    cautious: bool = False,
) -> None:
    """Raise Refusal if the API would. With `betas=None`, any beta is taken to be on.

    `cautious` also refuses two things that the API has been seen both to take and to refuse: a
    text block of whitespace beside other blocks, and a call id that an earlier turn used.
    """
    try:
        rules = rules_for(body["model"])
        checks = _fields, _messages, _pairs, _system_messages, _system_options, _tools
        for problem in chain(
            *(check(body, rules) for check in (*checks, option_problems, media_problems)),
            version_problems(body, version),
            () if betas is None else beta_problems(body, betas),
            _doubtful(body) if cautious else (),
        ):
            raise Refusal(problem)
    except (KeyError, TypeError, AttributeError, IndexError) as error:
        raise Refusal(f"Field required, or of another type: {error!r}") from None


def _doubtful(body: Json) -> Iterator[str]:
    seen: set[str] = set()
    for path, block in all_blocks(body):
        if block["type"] == "text" and block["text"].isspace():
            yield f"{path}: {_BLANK}"
        if block["type"] == "tool_use":
            if block["id"] in seen:
                yield f"{path}: `tool_use` ids must be unique"
            seen.add(block["id"])


def _fields(body: Json, _: Rules) -> Iterator[str]:
    for name in body.keys() - _STABLE_FIELDS - SAMPLING - BETA_FIELDS.keys():
        yield f"{name}: Extra inputs are not permitted"
    if not 0 < len(body["messages"]) <= 100_000:
        yield "messages: at least one message is required, and at most 100,000"
    for path, block in all_blocks(body):
        yield from (f"{path}: {problem}" for problem in _block(block))


def _block(block: Json) -> Iterator[str]:
    kind = block["type"]
    for key in block.keys() - _BLOCK_KEYS.get(kind, block.keys()) - {"type", "cache_control"}:
        yield f"{key}: Extra inputs are not permitted"
    if kind == "text" and not block["text"]:
        yield "text content blocks must be non-empty"
    if kind == "thinking" and not (block.get("signature") and "cache_control" not in block):
        yield "Invalid `signature` in `thinking` block"
    if kind == "tool_use" and not re.fullmatch(r"[a-zA-Z0-9_-]+", block["id"]):
        yield "id: String should match pattern '^[a-zA-Z0-9_-]+$'"
    if kind == "server_tool_use" and not re.fullmatch(r"srvtoolu_[a-zA-Z0-9_]+", block["id"]):
        yield "id: String should match pattern '^srvtoolu_[a-zA-Z0-9_]+$'"
    if kind == "tool_use" and not isinstance(block["input"], dict):
        yield "input: Input should be a valid dictionary"
    if kind == "tool_result" and block.get("is_error"):
        if "status" in block:
            yield "a result has `status` or `is_error`, not both"
        if not block.get("content"):
            yield "content cannot be empty if `is_error` is true"
        if any(inner["type"] != "text" for inner in blocks_of(block["content"])):
            yield "all content must be type `text` if `is_error` is true"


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
        if message["content"] and (not turns or turns[-1][1] != message["role"]):
            turns.append((i, message["role"], []))
        if message["content"]:
            turns[-1][2].extend(blocks_of(message["content"]))
    return turns


def _pairs(body: Json, _: Rules) -> Iterator[str]:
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
    for at, (i, role, _) in enumerate(turns):
        if role not in ("user", "assistant", "system") or (
            role == "system" and not rules.system_role
        ):
            yield f"messages.{i}: role {role!r} is not supported on this model"
        elif role == "system":
            changes_tools = any(block["type"] != "text" for block in turns[at][2])
            if changes_tools and at and turns[at - 1][1] == "assistant":
                yield f"messages.{i}: tool changes cannot follow a paused turn"
            before = turns[at - 1] if at else (0, "", [{"type": ""}])
            if before[1] != "user" and not before[2][-1]["type"].endswith("_tool_result"):
                yield f"messages.{i}: a system message must follow a user message"
            if at + 1 < len(turns) and turns[at + 1][1] != "assistant":
                yield f"messages.{i}: a system message must be last or precede an assistant message"


def _tools(body: Json, _: Rules) -> Iterator[str]:
    names = [tool["name"] for tool in body.get("tools", ()) if "name" in tool]
    if len(set(names)) < len(names):
        yield "tools: Tool names must be unique."
    for tool in body.get("tools", ()):
        if not re.fullmatch(r"[a-zA-Z0-9_-]{1,128}", tool.get("name", "toolset")):
            yield "tools: name: String should match pattern '^[a-zA-Z0-9_-]{1,128}$'"
        schema = tool.get("input_schema", {"type": "object"})
        if schema.get("type") != "object" or schema.keys() & {"oneOf", "allOf", "anyOf"}:
            yield "tools: input_schema does not support oneOf, allOf, or anyOf at the top level"
    for path, block in all_blocks(body):
        if block["type"] in ("tool_addition", "tool_removal"):
            names += [block["tool"]["definition"]["name"]] if "definition" in block["tool"] else []
            if block["tool"].get("name", names[-1:] and names[-1]) not in names:
                yield f"{path}: tool_reference_unresolved"
