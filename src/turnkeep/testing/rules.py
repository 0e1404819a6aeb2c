"""The rules by which the Messages API answers 400, in its own words where those are known."""

import base64
import re
import struct
from collections.abc import Collection, Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple

from turnkeep.util.jsonio import Json

_MODEL_ID = r"(.*[./])?claude-({})([-@]\d{{8}})?(-v\d+(:\d+)?)?"
_ALL_EFFORTS = ("low", "medium", "high", "xhigh", "max")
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
_CLOUDS = ("bedrock", "bedrock-mantle", "vertex", "foundry")
_MAX_CLOUD_IMAGE_BYTES = 5 * 2**20
_OPTION_KEYS = {
    "thinking": {"type", "budget_tokens", "display", "block_binding"},
    "output_config": {"effort", "format", "task_budget"},
    "tool_choice": {"type", "name", "disable_parallel_tool_use"},
    "cache_control": {"type", "ttl"},
    "metadata": {"user_id"},
}
_MEDIA_TYPES = ("image/jpeg", "image/png", "image/gif", "image/webp")
_MAX_IMAGE_BYTES = 10 * 2**20
_MAX_IMAGES = 600
_MANY_IMAGES = 20
_LONGEST_SIDE, _LONGEST_SIDE_AMONG_MANY = 8000, 2000
_DATE = re.compile(r"-\d{4}-\d\d-\d\d$")
CURRENT_VERSION = "2026-10-21"
_SAMPLING = {"temperature", "top_p", "top_k"}
# A field or a block type, and how the names of the betas that allow it begin.
_BETA_FIELDS = {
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
_BETAS = _BETA_FIELDS | {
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


class Rules(NamedTuple):
    """What a model refuses. Kept apart from the provider's tables, so as to check them."""

    thinking: tuple[str, ...] = ("adaptive", "enabled", "disabled", "between_tools")
    efforts: tuple[str, ...] = _ALL_EFFORTS
    forced_tools: bool = True
    checks_prefix: bool = True
    system_role: bool = True
    prefill: bool = False
    off_caps_effort: bool = False


_MANUAL = Rules(("enabled", "disabled"), (), checks_prefix=False, system_role=False, prefill=True)
_MODELS = {
    "sonnet-5-5": Rules(("adaptive", "between_tools"), forced_tools=False, off_caps_effort=True),
    "opus-5-[56]|sonnet-5-6|(fable|mythos)-5-[12]": Rules(("adaptive",), forced_tools=False),
    "haiku-5-5": Rules(("adaptive", "disabled"), off_caps_effort=True),
    "(fable|mythos)-5": Rules(("adaptive",), checks_prefix=False),
    "opus-5": Rules(("adaptive", "disabled"), checks_prefix=False, off_caps_effort=True),
    "opus-4-8": Rules(("adaptive", "disabled"), checks_prefix=False),
    "sonnet-5|opus-4-7": Rules(("adaptive", "disabled"), checks_prefix=False, system_role=False),
    "(opus|sonnet)-4-6": Rules(
        ("adaptive", "enabled", "disabled"),
        ("low", "medium", "high", "max"),
        checks_prefix=False,
        system_role=False,
    ),
    "opus-4-5": _MANUAL._replace(efforts=("low", "medium", "high")),
    "(haiku|sonnet)-4-5": _MANUAL,
}


def rules_for(model: str) -> Rules:
    """A model that is not listed takes every option, and checks its prefix."""
    found = (r for name, r in _MODELS.items() if re.fullmatch(_MODEL_ID.format(name), model))
    return next(found, Rules())


class Refusal(Exception):
    """A request that the API would answer with a 400."""


def check_request(
    body: Json,
    *,
    version: str = CURRENT_VERSION,
    betas: Collection[str] | None = (),
    cautious: bool = False,
    profile: str = "anthropic",
) -> None:
    """Raise Refusal if the API would. With `betas=None`, any beta is taken to be on.

    `cautious` also refuses two things that the API has been seen both to take and to refuse: a
    text block of whitespace beside other blocks, and a call id that an earlier turn used.
    `profile` names a cloud, for its rules as well, or `deepseek`, for its rule alone.
    """
    try:
        if profile == "deepseek":
            problems: Iterable[str] = _deepseek_problems(body)
        else:
            rules = rules_for(body["model"])
            problems = chain(
                _field_problems(body),
                _messages(body, rules),
                _pairs(body),
                _system_messages(body, rules),
                _system_options(body, rules),
                _tool_problems(body),
                _cloud_problems(body, betas or (), profile) if profile in _CLOUDS else (),
                _schema_problems(body),
                _option_problems(body, rules, betas),
                _media_problems(body),
                _version_problems(body, version),
                () if betas is None else _beta_problems(body, betas),
                _doubtful_problems(body) if cautious else (),
            )
        for problem in problems:
            raise Refusal(renumbered(problem, body))
    except (KeyError, TypeError, AttributeError, IndexError) as error:
        raise Refusal(f"Field required, or of another type: {error!r}") from None


def renumbered(problem: str, body: Json) -> str:
    """The API counts a system message with the one before it."""

    def counted(found: re.Match[str]) -> str:
        earlier = body["messages"][1 : int(found[1]) + 1]
        return f"messages.{int(found[1]) - sum(each['role'] == 'system' for each in earlier)}"

    return re.sub(r"^messages\.(\d+)", counted, problem)


def blocks_of(content: Any) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def all_blocks(body: Json) -> Iterator[tuple[str, Json]]:
    """Each block with its path, those inside tool results included."""
    for j, block in enumerate(blocks_of(body.get("system") or None)):
        yield f"system.{j}", block
    for i, message in enumerate(body["messages"]):
        for j, block in enumerate(blocks_of(message["content"])):
            yield f"messages.{i}.content.{j}", block
            if block["type"] == "tool_result" and isinstance(block.get("content"), list):
                for k, inner in enumerate(block["content"]):
                    yield f"messages.{i}.content.{j}.content.{k}", inner


def _field_problems(body: Json) -> Iterator[str]:
    for name in body.keys() - _STABLE_FIELDS - _SAMPLING - _BETA_FIELDS.keys():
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


def _tool_problems(body: Json) -> Iterator[str]:
    names = [tool["name"] for tool in body.get("tools", ()) if "name" in tool]
    if len(set(names)) < len(names):
        yield "tools: Tool names must be unique."
    if names and all(tool.get("defer_loading") for tool in body["tools"]):
        yield "tools: At least one tool must have defer_loading=false."
    if any(t.get("defer_loading") and t.get("cache_control") for t in body.get("tools", ())):
        yield "tools: A tool with defer_loading=true cannot have cache_control."
    servers = {server["name"] for server in body.get("mcp_servers", ())}
    for tool in body.get("tools", ()):
        if tool.get("type") == "mcp_toolset" and tool["mcp_server_name"] not in servers:
            yield "tools: an mcp_toolset names a server that is not in mcp_servers"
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


def _doubtful_problems(body: Json) -> Iterator[str]:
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


def _cloud_problems(body: Json, betas: Collection[str], cloud: str) -> Iterator[str]:
    if is_on(betas, "inline-tools"):
        yield "invalid beta flag"
    is_older = re.search(r"claude-[a-z]+-4-[56]", body["model"])
    lacks_schemas = cloud == "bedrock-mantle" or (cloud == "bedrock" and not is_older)
    strict, output = _enforced_schemas(body)
    if lacks_schemas and (strict or output):
        yield f"{'output_config.format' if output else 'strict'}: Extra inputs are not permitted"
    for path, block in all_blocks(body) if cloud != "foundry" else ():
        size = len(block["source"].get("data", "")) if block["type"] == "image" else 0
        if size > _MAX_CLOUD_IMAGE_BYTES:
            yield f"{path}.image.source.base64: image exceeds 5 MB maximum: {size} bytes"


def _deepseek_problems(body: Json) -> Iterator[str]:
    if body.get("thinking", {}).get("type") == "disabled":
        return
    for message in body["messages"]:
        kinds = {block["type"] for block in blocks_of(message["content"])}
        if "tool_use" in kinds and "thinking" not in kinds:
            yield "The `content[].thinking` in the thinking mode must be passed back to the API."


def _enforced_schemas(body: Json) -> tuple[list[Json], list[Json]]:
    """Those of strict tools, and that of the answer."""
    added = [block.get("tool", {}).get("definition", {}) for _, block in all_blocks(body)]
    tools = {tool["name"]: tool for tool in (*body.get("tools", ()), *added) if tool.get("strict")}
    output = body.get("output_config", {}).get("format")
    return [t.get("input_schema", {}) for t in tools.values()], [output["schema"]] if output else []


def _schema_problems(body: Json) -> Iterator[str]:
    strict, output = _enforced_schemas(body)
    if len(strict) > 20:
        yield f"Too many strict tools ({len(strict)}). The maximum is 20."
    optional = unions = 0
    for node in (node for schema in (*strict, *output) for node in _nodes(schema)):
        if any("$ref" in each for each in node.get("allOf", ())):
            yield "Invalid schema: allOf with $ref is not supported"
        if any(isinstance(each, list | dict) for each in node.get("enum", ())):
            yield "Invalid schema: enum values must be strings, numbers, booleans or null"
        for name, parameter in node.get("properties", {}).items():
            optional += name not in node.get("required", ())
            unions += "anyOf" in parameter or isinstance(parameter.get("type"), list)
    if optional > 24:
        yield f"Schemas contain too many optional parameters ({optional}). The maximum is 24."
    if unions > 16:
        yield f"Schemas contain too many parameters with union types ({unions}). The maximum is 16."


def _nodes(node: Any) -> Iterator[Json]:
    if isinstance(node, dict):
        yield node
        for key in ("properties", "$defs", "definitions"):
            for each in node.get(key, {}).values():
                yield from _nodes(each)
        for each in (node.get("items"), *node.get("anyOf", ()), *node.get("allOf", ())):
            yield from _nodes(each)


def _option_problems(body: Json, rules: Rules, betas: Collection[str] | None) -> Iterator[str]:
    for name, known in _OPTION_KEYS.items():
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


def _media_problems(body: Json) -> Iterator[str]:
    """Of the formats, only a PNG's size in pixels is read."""
    images = [(path, b["source"]) for path, b in all_blocks(body) if b["type"] == "image"]
    if len(images) > _MAX_IMAGES:
        yield f"too much media: {len(images)} images > {_MAX_IMAGES}"
    longest = _LONGEST_SIDE_AMONG_MANY if len(images) > _MANY_IMAGES else _LONGEST_SIDE
    for path, source in images:
        if source["type"] == "base64" and (problem := _image_problem(source, longest)):
            yield f"{path}.image.source.base64: {problem}"


def _image_problem(source: Json, longest: int) -> str | None:
    if source["media_type"] not in _MEDIA_TYPES:
        return f"media_type: Input should be one of {', '.join(_MEDIA_TYPES)}"
    if len(source["data"]) > _MAX_IMAGE_BYTES:
        return f"image exceeds 10 MB maximum: {len(source['data'])} bytes"
    try:
        data = base64.b64decode(source["data"], validate=True)
    except ValueError:
        return "invalid base64 data"
    has_header = data.startswith(b"\x89PNG") and data[12:16] == b"IHDR" and len(data) >= 24
    if has_header and max(struct.unpack(">II", data[16:24])) > longest:
        return f"At least one of the image dimensions exceed max allowed size: {longest} pixels"
    return None


def _version_problems(body: Json, version: str) -> Iterator[str]:
    if version != CURRENT_VERSION:
        return
    for name in body.keys() & _SAMPLING:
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


def _beta_problems(body: Json, betas: Collection[str]) -> Iterator[str]:
    thinking = body.get("thinking", {})
    used = {*body, *thinking, *body.get("output_config", ()), f"display={thinking.get('display')}"}
    used |= {f"messages.{key}" for message in body["messages"] for key in message}
    for _, block in all_blocks(body):
        used |= {block["type"], block.get("tool", {}).get("type")}
    for name in used & _BETAS.keys():
        if not is_on(betas, *_BETAS[name]):
            yield f"{name}: Extra inputs are not permitted"
