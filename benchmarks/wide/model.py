"""The model, on loopback. It speaks Messages, Responses, and chat completions to the gateway."""

import json
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

from gateway.upstream import frame
from wide.jobs import Map, Rounds
from workloads import MODEL

from turnkeep.testing import Raw, Script, ScriptedEndpoint, ScriptedResponses, tool_use
from turnkeep.testing.script import stream_events

_DELTA_SIZE = 6


class Seen(NamedTuple):
    """What a request holds."""

    earlier: int
    prompt: str
    images: int
    said: str
    thought: str
    results: int


class Model:
    def __init__(self, endpoint, responses):
        self.url, self._endpoint = endpoint.url, endpoint
        self.job = None
        self._ready = {}
        endpoint.responder = lambda request: self._answer(request.body, _as_events)
        endpoint.routes["/v1/chat/completions"] = lambda r: self._answer(r.body, _as_chunks)
        render = partial(_as_response, responses)
        endpoint.routes["/v1/responses"] = lambda r: self._answer(_as_messages(r.body), render)

    def _answer(self, body, render):
        self._endpoint.requests.clear()
        self._endpoint.other_requests.clear()
        job, messages = self.job, body["messages"]
        if isinstance(job, Map):
            return render([_text(messages[-1]).split()[0]], body)
        if not body.get("tools"):
            return render(["It ran."], body)  # A summary, or a sub-agent's answer.
        if isinstance(job, Rounds):
            done = sum(map(len, map(_results, messages)))
            call = tool_use("tool_0", {"text": f"ran {done}"})
            return render([call if done < job.rounds else job.answer], body)
        if has_results := any(map(_results, messages[-1:])):
            job.seen.append(_seen(messages))
        # Rendered once, or the model would take longer than its client.
        if (key := (id(job), render, has_results)) not in self._ready:
            self._ready[key] = render([job.answer] if has_results else job.first_reply, body)
        return self._ready[key]


@contextmanager
def model():
    with ScriptedEndpoint(model=MODEL, checks=False) as endpoint, ScriptedResponses() as responses:
        yield Model(endpoint, responses)


def _blocks(message, *kinds):
    content = message.get("content") or []
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
    return [block for block in blocks if block["type"] in kinds]


def _text(message):
    return "".join(block["text"] for block in _blocks(message, "text"))


def _results(message):
    return [message] if message["role"] == "tool" else _blocks(message, "tool_result")


def _seen(messages):
    at = max(at for at, message in enumerate(messages) if message["role"] == "assistant")
    prompt, reply = messages[at - 1 : at + 1]
    thoughts = "".join(block["thinking"] for block in _blocks(reply, "thinking"))
    results = [each for message in messages[at:] for each in _results(message)]
    return Seen(
        earlier=at - 1,
        prompt=_blocks(prompt, "text")[-1]["text"],
        images=len(_blocks(prompt, "image", "image_url")),
        said=_text(reply),
        thought=reply.get("reasoning_content", thoughts),
        results=sum("ran" in str(each["content"]) and not each.get("is_error") for each in results),
    )


def _as_messages(body):
    """A request to the Responses API, as far as the checks need it."""
    messages = []
    for item in body["input"]:
        if "output" in item:
            messages.append({"role": "tool", "content": item["output"]})
            continue
        role = item.get("role", "assistant")
        if role != "assistant" or not messages or messages[-1]["role"] != role:
            messages.append({"role": role, "content": []})
        parts = item.get("content") or []
        messages[-1]["content"] += [
            *({"type": "thinking", "thinking": each["text"]} for each in item.get("summary", ())),
            *(
                part | {"type": part["type"].rpartition("_")[2]}
                for part in ([{"type": "text", "text": parts}] if isinstance(parts, str) else parts)
            ),
        ]
    return body | {"messages": [each for each in messages if each["role"] != "developer"]}


def _as_response(responses, blocks, body):
    script = Script(blocks, delta_size=_DELTA_SIZE)
    events = responses.events(script, responses.response(script, SimpleNamespace(body=body)))
    return Raw.events(events)


def _as_events(blocks, request):
    script = Script(blocks, delta_size=_DELTA_SIZE)
    message = script.message(MODEL)
    return Raw.events(stream_events(message, script.cut)) if request.get("stream") else Raw(message)


def _as_chunks(blocks, _):
    script, deltas = Script(blocks, delta_size=_DELTA_SIZE), []
    for index, block in enumerate((message := script.message(MODEL))["content"]):
        if (kind := block["type"]) == "tool_use":
            functions = [{"arguments": piece} for piece in script.cut(json.dumps(block["input"]))]
            pieces = [{"id": block["id"], "function": {"name": block["name"]}}]
            pieces += [{"function": function} for function in functions]
            deltas += [{"tool_calls": [{"index": index, **piece}]} for piece in pieces]
        else:
            name = "content" if kind == "text" else "reasoning_content"
            deltas += [{name: piece} for piece in script.cut(block[kind])]
    reason = "tool_calls" if message["stop_reason"] == "tool_use" else "stop"
    choices = [*({"delta": delta} for delta in deltas), {"delta": {}, "finish_reason": reason}]
    data = b"".join(frame([choice]) for choice in choices) + b"data: [DONE]\n\n"
    return Raw(data, content_type="text/event-stream")
