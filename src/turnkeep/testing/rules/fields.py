"""The rules on the fields of a request, of its blocks and of its tools."""

import re
from collections.abc import Iterator

from turnkeep.testing.blocks import all_blocks, blocks_of
from turnkeep.testing.rules.headers import BETA_FIELDS, SAMPLING
from turnkeep.util.jsonio import Json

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


def field_problems(body: Json) -> Iterator[str]:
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


def tool_problems(body: Json) -> Iterator[str]:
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
