"""The result of an MCP call, as a tool's return value."""

import json

from turnkeep.agent.tools import ToolError
from turnkeep.core.jsonio import Json

_BLOCK_TYPES = {
    **dict.fromkeys(("image/png", "image/jpeg", "image/gif", "image/webp"), "image"),
    "application/pdf": "document",
}


def tool_result(result: Json) -> str | list[Json]:
    """From the result as it is on the wire. Nothing that it links to is fetched."""
    blocks = [_block(each) for each in result.get("content", ())]
    if not blocks and "structuredContent" in result:
        blocks = [_text(json.dumps(result["structuredContent"], ensure_ascii=False))]
    words = "\n".join(block["text"] for block in blocks if "text" in block)
    if result.get("isError"):
        raise ToolError(words.strip() or "The tool failed, and gave no reason.")
    return words if all("text" in block for block in blocks) else blocks


def _block(content: Json) -> Json:
    match content:
        case {"text": words}:
            return _text(words)
        case {"resource": resource}:
            return _block(resource)
        case {"mimeType": kind, "data": data} | {"mimeType": kind, "blob": data} if (
            kind in _BLOCK_TYPES
        ):
            source = {"type": "base64", "media_type": kind, "data": data}
            return {"type": _BLOCK_TYPES[kind], "source": source}
        case {"type": "resource_link", "name": name, "uri": uri}:
            return _text(f"[{name}]({uri}) {content.get('description', '')}".strip())
    return _text(f"[Left out: content of type {content.get('mimeType', 'unknown')}]")


def _text(words: str) -> Json:
    return {"type": "text", "text": words}
