"""`system` and `messages` as chat messages. Nothing is dropped or reordered in silence.

Many chat templates insist on one system message at the start, and on roles that alternate. So
neighbours of one role are joined, and later system text becomes a marked part of the user's turn.
"""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from turnkeep.gateway import blocks, call_ids
from turnkeep.gateway.blocks import BREAK
from turnkeep.gateway.call_ids import Carried
from turnkeep.gateway.errors import invalid, shown
from turnkeep.gateway.fields import CONTENT, PASSES, Policy, Shape, Unsupported
from turnkeep.util.jsonio import Json, dumps

_MESSAGE = Shape(
    {"role": (str,)},
    {"content": CONTENT, "output_config": (dict,), "clear_at": (str,)},
    dict.fromkeys(("output_config", "clear_at"), Unsupported("options on a message", PASSES)),
)
_ROLES = ("user", "assistant", "system")
# Claude Code puts a new value here on each request, which would spoil the upstream's prefix cache.
_BILLING_LINE = re.compile(r"x-anthropic-billing-header:[^\n]*\n?")
_GO_ON = "[Go on from the exact end of your last message, and repeat none of it.]"
_NO_RESULT = "[This call has no result. It may or may not have run.]"


class Conversation:
    def __init__(self, policy: Policy, takes_files: bool) -> None:
        self.messages: list[Json] = []
        self.call_ids: set[str] = set()
        self.effort: Any = None
        """That of the last message which sets one."""
        self._policy = policy
        self._takes_files = takes_files
        self._attachments = 0
        self._unanswered: dict[str, list[tuple[str, str]]] = {}
        """For each of the client's ids: the call's path, and its id for the upstream."""

    def read(self, system: Any, messages: list[Any]) -> None:
        checked = [self._message(value, f"messages.{n}") for n, value in enumerate(messages)]
        if self._policy.tolerate:
            checked = self._visible(checked)
        start = next((n for n, each in enumerate(checked) if each["role"] != "system"), None)
        if start is None:
            raise invalid("messages", "at least one user message is required.")
        self._add_system([{"path": "system", "content": system}, *checked[:start]])
        for is_assistant, turn in groupby(
            checked[start:], lambda each: each["role"] == "assistant"
        ):
            (self._add_assistant if is_assistant else self._add_user)(list(turn))
        self._require_results()

    def require_prompt(self, path: str) -> None:
        if self.messages[-1]["role"] == "assistant":
            self._policy.mend(
                "prefill",
                path,
                "assistant message prefill is not supported, as some upstreams go on from it and "
                "others start anew. End with a user message.",
            )
            self.messages.append({"role": "user", "content": _GO_ON})

    def _message(self, value: Any, path: str) -> Json:
        message = self._policy.check(value, path, _MESSAGE)
        if message["role"] not in _ROLES:
            raise invalid(f"{path}.role", f"expected one of {', '.join(_ROLES)}.")
        message["path"] = path = f"{path}.content"
        if "output_config" in message:
            self.effort = message["output_config"].get("effort") or self.effort
        elif "content" not in message:
            self._policy.mend("empty-message", path, "this field is required.")
        # An empty reply is one that the gateway may have given, so it can come back.
        elif not message["content"] and message["role"] != "assistant":
            problem = "it is empty. Add text, or leave the message out."
            self._policy.mend("empty-message", path, problem)
        message.setdefault("content", "")
        return message

    def _visible(self, messages: list[Json]) -> list[Json]:
        """What Claude would read: no cleared system text, and a summary for what it replaced."""
        visible: list[Json] = []
        is_followed = False
        for number, message in reversed(list(enumerate(messages))):
            if is_followed and message.get("clear_at") == "next_user_message":
                continue
            is_followed |= message["role"] == "user"
            content = message["content"]
            for place in reversed(range(len(content) if isinstance(content, list) else 0)):
                match content[place]:
                    case {"type": "compaction", "content": str(summary)} if summary:
                        self._policy.note("compaction")
                        summary = f"[A summary of the conversation so far]\n{summary}"
                        system = [m for m in messages[:number] if m["role"] == "system"]
                        rest = content[place + 1 :]
                        return [
                            *(m for m in system if m.get("clear_at") != "next_user_message"),
                            message | {"role": "user", "content": summary},
                            *([message | {"content": rest}] if rest else []),
                            *reversed(visible),
                        ]
            visible.append(message)
        return visible[::-1]

    def _blocks(self, holder: Json, kind: str) -> Iterator[tuple[str, Json]]:
        takes_files = self._takes_files and kind in ("user", "tool_result")
        return blocks.read(holder["content"], holder["path"], kind, self._policy, takes_files)

    def _system_texts(self, message: Json) -> list[str]:
        return [block["text"] for _, block in self._blocks(message, "system")]

    def _add_system(self, messages: list[Json]) -> None:
        texts = [text for message in messages for text in self._system_texts(message)]
        if texts and (line := _BILLING_LINE.match(texts[0])):
            texts[0] = texts[0][line.end() :]
            self._policy.note("x-anthropic-billing-header")
        if text := BREAK.join(filter(None, texts)):
            self.messages.append({"role": "system", "content": text})

    def _add_assistant(self, turn: list[Json]) -> None:
        texts: list[str] = []
        thoughts: list[str] = []
        calls: dict[str, Json] = {}
        carried: list[Carried] = []
        for message in turn:
            pieces: list[str] = []
            for path, block in self._blocks(message, "assistant"):
                kind = block["type"]
                if kind == "tool_use":
                    carried.append(self._register(block["id"], path))
                    function = {"name": block["name"], "arguments": dumps(block["input"]).decode()}
                    call_id = carried[-1].id
                    calls[call_id] = {"id": call_id, "type": "function", "function": function}
                    continue
                if kind == "redacted_thinking":
                    carried.append(call_ids.for_upstream(block["data"]))
                    continue
                if calls:
                    self._policy.mend(
                        f"{kind}-after-tool_use",
                        path,
                        f"assistant {kind} after a tool_use block is not supported, as the "
                        "upstream would read it before the call. Put it first, or in a later turn.",
                    )
                (thoughts if kind == "thinking" else pieces).append(block[kind])
            # The blocks of one reply are pieces of one upstream text, and go back as that text.
            texts.append("".join(pieces))
        chat: Json = {"role": "assistant", "content": BREAK.join(filter(None, texts))}
        if thoughts:
            chat["reasoning_content"] = "".join(thoughts)
        if calls:
            chat["tool_calls"] = list(calls.values())
        _restore(chat, calls, carried)
        self.messages.append(chat)

    def _register(self, client_id: str, path: str) -> Carried:
        carried = call_ids.for_upstream(client_id)
        if not client_id or client_id in self.call_ids:
            problem = "`tool_use` ids must be unique, and not empty."
            self._policy.mend("tool_use_id", f"{path}.id", problem)
        while not carried.id or carried.id in self.call_ids:
            carried.id += f"_{len(self.call_ids)}"
        self.call_ids |= {client_id, carried.id}
        self._unanswered.setdefault(client_id, []).append((path, carried.id))
        return carried

    def _add_user(self, turn: list[Json]) -> None:
        result_media: list[Json] = []
        parts: list[Json] = []
        for message in turn:
            if message["role"] == "system":
                if text := BREAK.join(self._system_texts(message)):
                    parts.append(blocks.text(f"<system>\n{text}\n</system>"))
                continue
            for path, block in self._blocks(message, "user"):
                if block["type"] != "tool_result":
                    parts.append(self._part(block))
                    continue
                if parts:
                    problem = "tool_result blocks must come before any new user or system text."
                    self._policy.mend(
                        "text-before-tool_result", path, f"{problem} Put the results first."
                    )
                result_media += self._add_result(block, path)
        self._require_results()
        parts = result_media + parts
        if any(part["type"] != "text" for part in parts):
            self.messages.append({"role": "user", "content": parts})
        elif parts or not self.messages or self.messages[-1]["role"] != "tool":
            text = BREAK.join(part["text"] for part in parts)
            self.messages.append({"role": "user", "content": text or "[An empty message.]"})

    def _add_result(self, block: Json, path: str) -> list[Json]:
        """Returns the parts that a tool message cannot hold, for the user message after it."""
        client_id, status = block["tool_use_id"], block.get("status", "completed")
        waiting = self._unanswered.get(client_id)
        if not waiting:
            self._policy.mend(
                "unexpected-tool_result",
                f"{path}.tool_use_id",
                f"unexpected `tool_use_id` {shown(client_id)!r}. Send one result for "
                "each tool_use block of the assistant message just before.",
            )
        call_id = waiting.pop(0)[1] if waiting else None
        named = call_id or call_ids.for_upstream(client_id).id
        texts: list[str] = []
        media: list[Json] = []
        if status not in ("completed", "failed"):
            problem = "expected completed or failed. Wait for the tool."
            self._policy.mend("status", f"{path}.status", problem)
            texts.append("[The call is still running. Its result will come later.]")
        result = {"content": block.get("content", []), "path": f"{path}.content"}
        for _, inner in self._blocks(result, "tool_result"):
            part = self._part(inner)
            if inner["type"] == "text":
                texts.append(part["text"])
            else:
                label = f"{inner['type']} {self._attachments}"
                media += [blocks.note(f"{label}, from the result of call {named}"), part]
                texts.append(f"[{label} follows in the next user message]")
        # A tool message has no flag for failure, so it is said in words.
        is_error = block.get("is_error") or status == "failed"
        text = ("Error: " if is_error else "") + BREAK.join(texts)
        if call_id is None:
            return [blocks.text(f"[A result of the earlier call {named}]\n{text}"), *media]
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": text})
        return media

    def _part(self, block: Json) -> Json:
        if block["type"] == "text":
            return blocks.text(block["text"])
        self._attachments += 1
        return blocks.media_part(block)

    def _require_results(self) -> None:
        for client_id, waiting in self._unanswered.items():
            for path, call_id in waiting:
                self._policy.mend(
                    "missing-tool_result",
                    path,
                    f"`tool_use` {shown(client_id)!r} has no `tool_result` block immediately "
                    "after. Begin the next user message with its result.",
                )
                self.messages.append(
                    {"role": "tool", "tool_call_id": call_id, "content": _NO_RESULT}
                )
        self._unanswered.clear()


def _restore(message: Json, calls: dict[str, Json], carried: list[Carried]) -> None:
    """Gives the upstream back what it sent with its calls."""
    for each in carried:
        if each.extra_content and each.id in calls:
            calls[each.id]["extra_content"] = each.extra_content
        if each.reasoning_details:
            thinking = message.get("reasoning_content", "")
            message["reasoning_details"] = call_ids.restore_details(
                each.reasoning_details, thinking
            )
