"""A reply's citations in one shape, whether they are of documents or of web pages."""

from typing import Any

from anthropic_plugins.content.blocks import as_blocks, mappings_in
from turnkeep.util.jsonio import Json


def citations_in(content: Any) -> list[Json]:
    found, end = [], 0
    for block in as_blocks(content):
        if block["type"] == "text":
            end += len(block.get("text") or "")
            found += [_citation(each, end) for each in mappings_in(block.get("citations"))]
    return found


def _citation(given: Json, end: int) -> Json:
    """`end` is where in the message's text the cited passage ends."""
    title = given.get("title") or given.get("document_title")
    url = given.get("url") or given.get("source")
    return {"cited_text": None, **given, "title": title, "url": url, "end": end}
