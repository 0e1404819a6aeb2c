"""Walking a request's content blocks."""

from collections.abc import Iterator
from typing import Any

from turnkeep.util.jsonio import Json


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
