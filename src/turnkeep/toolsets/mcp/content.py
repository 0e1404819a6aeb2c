"""The result of an MCP call, as a tool's return value."""

import base64
import json
from contextlib import suppress
from itertools import groupby
from typing import Any

from turnkeep.tools.tool import ToolError
from turnkeep.toolsets.output import Redact
from turnkeep.util.decoding import decode
from turnkeep.util.jsonio import Json

_BLOCK_TYPES = {
    **dict.fromkeys(("image/png", "image/jpeg", "image/gif", "image/webp"), "image"),
    "application/pdf": "document",
}
_MAX_MEDIA = 20


def tool_result(result: Json, redact: Redact) -> str | list[Json]:
    """From the result as it is on the wire, whatever its shape. Links are never fetched."""
    given = result.get("content") or []
    parts = [_part(each) for each in (given if isinstance(given, list) else [given])]
    data = result.get("structuredContent")
    if data is not None and not _repeats([part for part in parts if isinstance(part, str)], data):
        parts.append(json.dumps(data, ensure_ascii=False))
    media = [at for at, part in enumerate(parts) if not isinstance(part, str)]
    if left_out := set(media[0 if result.get("isError") else _MAX_MEDIA :]):
        parts = [part for at, part in enumerate(parts) if at not in left_out]
        parts.append(f"[Left out: {len(left_out):,} of its images and PDFs]")
    blocks: list[Any] = []
    for is_text, run in groupby(parts, lambda part: isinstance(part, str)):
        alike: list[Any] = list(run)
        blocks += [{"type": "text", "text": redact("\n".join(alike))}] if is_text else alike
    if any("text" not in block for block in blocks):
        return blocks
    words: str = blocks[0]["text"] if blocks else ""
    if result.get("isError"):
        raise ToolError(words.strip() or "The tool failed, and gave no reason.")
    return words


def _repeats(texts: list[str], data: Any) -> bool:
    """Servers wrap a value that is no object, and give each item of a list a block of its own."""
    values = (
        [data, data["result"]] if isinstance(data, dict) and set(data) == {"result"} else [data]
    )
    parsed = [_parsed(text) for text in texts]
    return any(each in (*texts, *parsed, texts, parsed) for each in values) and bool(texts)


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _part(content: Any) -> str | Json:
    match content:
        case {"text": str(words)} | str(words):
            return words
        case {"resource": resource}:
            return _part(resource)
        case {"mimeType": str(kind), "data": data} | {"mimeType": str(kind), "blob": data} if (
            kind in _BLOCK_TYPES
        ):
            source = {"type": "base64", "media_type": kind, "data": data}
            return {"type": _BLOCK_TYPES[kind], "source": source}
        case {"type": "resource_link", "name": name, "uri": uri}:
            return f"[{name}]({uri}) {content.get('description') or ''}".strip()
        case {"blob": str(blob)}:
            with suppress(ValueError):
                text, caveat = (decoded := decode(base64.b64decode(blob))).text, decoded.caveat
                return f"{text}\n[It {caveat}.]" if caveat else text
        case {"mimeType": _}:
            pass
        case _:
            return json.dumps(content, ensure_ascii=False)
    return f"[Left out: content of type {content.get('mimeType', 'unknown')}]"
