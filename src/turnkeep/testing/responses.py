"""The scripted endpoint, speaking OpenAI's Responses API."""

import hashlib
import json
import os
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

from turnkeep.testing.endpoint import Request, ScriptedEndpoint
from turnkeep.testing.rules import Refusal
from turnkeep.testing.script import Script
from turnkeep.util.jsonio import Json

_INCOMPLETE = {"max_tokens": "max_output_tokens", "refusal": "content_filter"}
_INPUT_PARTS = ("input_text", "input_image", "input_file")


class ScriptedResponses(ScriptedEndpoint):
    """It takes the same scripts. A block of any other type is played as an output item."""

    path = "/v1/responses"

    def __init__(self, *, model: str = "gpt-5.4", checks: bool = True, signer: str = "gpt") -> None:
        super().__init__(model=model, checks=checks, signer=signer)

    @property
    def config(self) -> Json:
        key = self.api_key or "sk-test-not-a-real-key"
        return {
            "provider": "openai",
            "base_url": f"{self.url}/v1",
            "api_key": key,
            "model": self.model,
        }

    def sent(self, request: Request) -> list[Any]:
        return list(request.body["input"])

    def check(self, request: Request) -> None:
        if request.body.get("store") is not False:
            raise Refusal("store: this endpoint keeps no responses.")
        items, waiting = self.sent(request), set[str]()
        for item, following in zip_longest(items, items[1:], fillvalue={"role": "user"}):
            match item.get("type", "message"):
                case "reasoning":
                    self._check_reasoning(item, following)
                case "function_call":
                    if not 0 < len(item["call_id"]) <= 64 or item["call_id"] in waiting:
                        raise Refusal(f"Invalid call_id {item['call_id']!r}.")
                    waiting.add(item["call_id"])
                case "function_call_output":
                    if item["call_id"] not in waiting:
                        raise Refusal(f"No tool call found for call_id {item['call_id']}.")
                    waiting.remove(item["call_id"])
                    _check_parts(item["output"], _INPUT_PARTS)
                case "message":
                    is_reply = item["role"] == "assistant"
                    _check_parts(
                        item["content"], ("output_text", "refusal") if is_reply else _INPUT_PARTS
                    )
        if waiting:
            raise Refusal(f"No tool output found for function call {min(waiting)}.")

    def response(self, script: Script, request: Request) -> Json:
        message = script.message(request.body["model"])
        reason = _INCOMPLETE.get(message["stop_reason"])
        return {
            "id": _new_id("resp"),
            "object": "response",
            "model": message["model"],
            "status": "incomplete" if reason else "completed",
            "incomplete_details": reason and {"reason": reason},
            "error": None,
            "output": [*map(self._item, message["content"])],
            "usage": script.usage,
            **script.fields,
        }

    def events(self, script: Script, response: Json) -> list[Json]:
        begun: Json = response | {"status": "in_progress", "output": [], "usage": None}
        events = [{"type": "response.created", "response": begun}]
        for index, item in enumerate(response["output"]):
            place = {"output_index": index, "item_id": item.get("id")}
            events += [event | place for event in _item_events(item, script)]
        events.append({"type": f"response.{response['status']}", "response": response})
        return [event | {"sequence_number": number} for number, event in enumerate(events)]

    def _item(self, block: Json) -> Json:
        match block:
            case {"type": "text", "text": words}:
                content = [{"type": "output_text", "text": words, "annotations": []}]
                said = {"role": "assistant", "phase": "final_answer", "content": content}
                return {"id": _new_id("msg"), "type": "message", "status": "completed", **said}
            case {"type": "thinking", "thinking": words}:
                summary = [{"type": "summary_text", "text": words}] if words else []
                item: Json = {"id": _new_id("rs"), "type": "reasoning", "summary": summary}
                return item | {"encrypted_content": block["signature"] or self._sealed(item)}
            case {"type": "tool_use", "id": call_id, "name": name, "input": given}:
                arguments = given if isinstance(given, str) else json.dumps(given)
                call = {"call_id": call_id, "name": name, "arguments": arguments}
                return {"id": _new_id("fc"), "type": "function_call", "status": "completed", **call}
        return block

    def _sealed(self, item: Json) -> str:
        return hashlib.sha256(f"{self.signer} {item.get('id')}".encode()).hexdigest()

    def _check_reasoning(self, item: Json, following: Json) -> None:
        if item.get("encrypted_content") != self._sealed(item):
            raise Refusal(f"The encrypted content for item {item.get('id')} could not be verified.")
        if following.get("role", "assistant") != "assistant":
            raise Refusal(f"Item '{item['id']}' was provided without its required following item.")


def _check_parts(content: str | list[Json], kinds: tuple[str, ...]) -> None:
    for part in () if isinstance(content, str) else content:
        if part["type"] not in kinds:
            raise Refusal(f"Invalid value: {part['type']!r}. Supported values are: {kinds}.")


def _item_events(item: Json, script: Script) -> Iterator[Json]:
    empty: Json = {"content": [], "summary": [], "arguments": "", "encrypted_content": "unfinished"}
    yield {"type": "response.output_item.added", "item": {k: empty.get(k, item[k]) for k in item}}
    for piece in script.cut(item["arguments"]) if item["type"] == "function_call" else ():
        yield {"type": "response.function_call_arguments.delta", "delta": piece}
    for key, kind in (("summary", "reasoning_summary_text"), ("content", "output_text")):
        for index, part in enumerate(item.get(key) or ()):
            place = {f"{key}_index": index}
            if key == "content":
                yield {"type": "response.content_part.added", "part": part | {"text": ""}, **place}
            for piece in script.cut(part.get("text", "")):
                yield {"type": f"response.{kind}.delta", "delta": piece, **place}
    yield {"type": "response.output_item.done", "item": item}


def _new_id(prefix: str) -> str:
    return f"{prefix}_{os.urandom(8).hex()}"
