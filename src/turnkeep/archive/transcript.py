"""What there is to read in a message, for the terminal, Markdown and HTML alike."""

import json
from collections.abc import Iterator
from typing import Literal, NamedTuple

from turnkeep.core.messages import Message, as_text
from turnkeep.util.text import one_line, printable


class Part(NamedTuple):
    kind: Literal["reasoning", "text", "attachment", "call", "result", "error"]
    text: str


def heading(message: Message) -> str:
    metadata = message["metadata"]
    marks = [
        metadata.get("name"),
        metadata.get("is_error") and "error",
        metadata.get("partial") and metadata["stop_reason"],
        metadata.get("set_aside") and "set aside",
    ]
    return one_line(" · ".join([message["role"], *map(str, filter(None, marks))]), 200)


def parts(message: Message) -> Iterator[Part]:
    """None is empty, and none has a character that a terminal would obey."""
    metadata, content = message["metadata"], as_text(message["content"])
    found = [
        Part("reasoning", metadata.get("reasoning", "")),
        Part("result" if message["role"] == "tool" else "text", content),
        *(
            Part("attachment", f"[{each['type']}: {each['name'] or 'unnamed'}]")
            for each in metadata.get("attachments", ())
        ),
        *(
            Part("call", f"→ {call['name']}({json.dumps(call['input'], ensure_ascii=False)})")
            for call in metadata.get("tool_calls", ())
        ),
        Part("error", metadata.get("error", {}).get("message", "")),
    ]
    return (Part(kind, printable(text)) for kind, text in found if text.strip())
