"""Token counts without the model's tokenizer, which chat completions gives no way to reach."""

import re
from dataclasses import dataclass

from turnkeep.util.jsonio import Json, dumps

_BYTES_PER_TOKEN = 3.5
_TOKENS_PER_ATTACHMENT = 1600
# Tokenizers split text at least here, before they split it further.
_WORDS = re.compile(r"\w+")


@dataclass(frozen=True, slots=True)
class Size:
    bytes: int
    attachments: int = 0

    @property
    def likely_tokens(self) -> int:
        return round(self.bytes / _BYTES_PER_TOKEN) + self.attachments * _TOKENS_PER_ATTACHMENT

    @property
    def max_tokens(self) -> int:
        return self.bytes + self.attachments * _TOKENS_PER_ATTACHMENT * 10


def measure(chat: Json) -> Size:
    counted, attachments = [chat.get("tools", [])], 0
    for message in chat["messages"]:
        calls = [call["function"] for call in message.get("tool_calls", ())]
        thinking = message.get("reasoning_content") or message.get("reasoning", "")
        texts = _texts(message)
        if isinstance(message["content"], list):
            attachments += len(message["content"]) - len(texts)
        counted.append((message["role"], texts, thinking, calls))
    return Size(len(dumps(counted)), attachments)


def min_tokens(chat: Json) -> int:
    """Of the text alone, since a chat template may leave out the rest."""
    texts = (text for message in chat["messages"] for text in _texts(message))
    return sum(_WORDS.subn("", text)[1] for text in texts)


def _texts(message: Json) -> list[str]:
    content = message["content"]
    return [content] if isinstance(content, str) else [p["text"] for p in content if "text" in p]
