"""`system` and `messages` as chat messages, with nothing dropped and nothing reordered.

Many chat templates insist on one system message at the start, and on roles that alternate. So
neighbours of one role are joined, and later system text becomes a marked part of the user's turn.
"""

import re
from itertools import groupby
from typing import Any

from turnkeep.core.jsonio import Json, dumps
from turnkeep.gateway import blocks, call_ids
from turnkeep.gateway.errors import invalid
from turnkeep.gateway.fields import CONTENT, Policy, Shape, shown

_MESSAGE = Shape({"role": (str,), "content": CONTENT})
_ROLES = ("user", "assistant", "system")
_BREAK = "\n\n"
# Claude Code puts a new value here on each request, which would spoil the upstream's prefix cache.
_BILLING_LINE = re.compile(r"x-anthropic-billing-header:[^\n]*\n?")


class Conversation:
    def __init__(self, policy: Policy, reasoning_fields: tuple[str, ...]) -> None:
        self.messages: list[Json] = []
        self.call_ids: set[str] = set()
        self.images = 0
        self._policy = policy
        self._reasoning_fields = reasoning_fields
        self._unanswered: dict[str, str] = {}

    def read(self, system: Any, messages: list[Any]) -> None:
        checked = [self._message(value, f"messages.{n}") for n, value in enumerate(messages)]
        start = next((n for n, each in enumerate(checked) if each["role"] != "system"), None)
        if start is None:
            raise invalid("messages", "at least one user message is required.")
        self._add_system([{"path": "system", "content": system}, *checked[:start]])
        for is_assistant, turn in groupby(
            checked[start:], lambda each: each["role"] == "assistant"
        ):
            (self._add_assistant if is_assistant else self._add_user)(list(turn))
        self._require_results()

    def _message(self, value: Any, path: str) -> Json:
        message = self._policy.check(value, path, _MESSAGE)
        if message["role"] not in _ROLES:
            raise invalid(f"{path}.role", f"expected one of {', '.join(_ROLES)}.")
        # An empty reply is one that the gateway may have given, so it can come back.
        if not message["content"] and message["role"] != "assistant":
            raise invalid(f"{path}.content", "it is empty. Add text, or leave the message out.")
        return message | {"path": f"{path}.content"}

    def _system_texts(self, message: Json) -> list[str]:
        found = blocks.read(message["content"], message["path"], "system", self._policy)
        return [block["text"] for _, block in found]

    def _add_system(self, messages: list[Json]) -> None:
        texts = [text for message in messages for text in self._system_texts(message)]
        if texts and (line := _BILLING_LINE.match(texts[0])):
            texts[0] = texts[0][line.end() :]
            self._policy.dropped.add("x-anthropic-billing-header")
        if text := _BREAK.join(filter(None, texts)):
            self.messages.append({"role": "system", "content": text})

    def _add_assistant(self, turn: list[Json]) -> None:
        texts, thoughts = [], []
        calls: list[Json] = []
        for message in turn:
            pieces = []
            for path, block in blocks.read(
                message["content"], message["path"], "assistant", self._policy
            ):
                if block["type"] == "thinking":
                    thoughts.append(block["thinking"])
                elif block["type"] == "tool_use":
                    calls.append(self._call(block, path))
                elif calls:
                    raise invalid(
                        path,
                        "assistant text after a tool_use block is not supported, as the upstream "
                        "would read it before the call. Put it first, or in a later turn.",
                    )
                else:
                    pieces.append(block["text"])
            # The blocks of one reply are pieces of one upstream text, and go back as that text.
            texts.append("".join(pieces))
        chat: Json = {"role": "assistant", "content": _BREAK.join(filter(None, texts))}
        if thoughts:
            chat |= dict.fromkeys(self._reasoning_fields, "".join(thoughts))
        if calls:
            chat["tool_calls"] = calls
        self.messages.append(chat)

    def _call(self, block: Json, path: str) -> Json:
        if not block["id"] or block["id"] in self.call_ids:
            raise invalid(f"{path}.id", "`tool_use` ids must be unique, and not empty.")
        self.call_ids.add(block["id"])
        self._unanswered[block["id"]] = path
        function = {"name": block["name"], "arguments": dumps(block["input"]).decode()}
        return {"id": call_ids.for_upstream(block["id"]), "type": "function", "function": function}

    def _add_user(self, turn: list[Json]) -> None:
        result_images: list[Json] = []
        parts: list[Json] = []
        for message in turn:
            if message["role"] == "system":
                text = _BREAK.join(self._system_texts(message))
                parts.append(_text_part(f"<system>\n{text}\n</system>"))
                continue
            for path, block in blocks.read(
                message["content"], message["path"], "user", self._policy
            ):
                if block["type"] != "tool_result":
                    parts.append(self._part(block, path))
                elif parts:
                    problem = "tool_result blocks must come before any new user or system text."
                    raise invalid(path, f"{problem} Put the results first.")
                else:
                    result_images += self._add_result(block, path)
        self._require_results()
        if parts := result_images + parts:
            is_text = all(part["type"] == "text" for part in parts)
            content = _BREAK.join(part["text"] for part in parts) if is_text else parts
            self.messages.append({"role": "user", "content": content})

    def _add_result(self, block: Json, path: str) -> list[Json]:
        """Returns the parts that a tool message cannot hold, for the user message after it."""
        if self._unanswered.pop(block["tool_use_id"], None) is None:
            raise invalid(
                f"{path}.tool_use_id",
                f"unexpected `tool_use_id` {shown(block['tool_use_id'])!r}. Send one result for "
                "each tool_use block of the assistant message just before.",
            )
        if block.get("status", "completed") not in ("completed", "failed"):
            raise invalid(f"{path}.status", "expected completed or failed. Wait for the tool.")
        call_id = call_ids.for_upstream(block["tool_use_id"])
        texts: list[str] = []
        images: list[Json] = []
        content = block.get("content", [])
        for place, inner in blocks.read(content, f"{path}.content", "tool_result", self._policy):
            part = self._part(inner, place)
            if inner["type"] == "image":
                label = f"[image {self.images}, from the result of call {call_id}]"
                images += [_text_part(label), part]
                texts.append(f"[image {self.images} follows in the next user message]")
            else:
                texts.append(part["text"])
        # A tool message has no flag for failure, so it is said in words.
        failed = "Error: " if block.get("is_error") or block.get("status") == "failed" else ""
        self.messages.append(
            {"role": "tool", "tool_call_id": call_id, "content": failed + _BREAK.join(texts)}
        )
        return images

    def _part(self, block: Json, path: str) -> Json:
        if block["type"] == "text":
            return _text_part(block["text"])
        self.images += 1
        return blocks.image_part(block, path, self._policy)

    def _require_results(self) -> None:
        for call_id, path in self._unanswered.items():
            raise invalid(
                path,
                f"`tool_use` {shown(call_id)!r} has no `tool_result` block immediately after. "
                "Begin the next user message with its result.",
            )


def _text_part(text: str) -> Json:
    return {"type": "text", "text": text}
