"""A provider for a made-up protocol, with no more than the manual says. Calls lie beside text."""

import json

import httpx2

from turnkeep.core.errors import ProtocolError, ProviderError
from turnkeep.core.events import TextEvent
from turnkeep.core.messages import unique_call_ids
from turnkeep.core.plugins import Provider
from turnkeep.core.request import BrokenTry
from turnkeep.core.settings import Setting
from turnkeep.testing import ScriptedEndpoint


class RelayProvider(Provider):
    name = "relay"
    tags = frozenset({"streaming", "tools", "usage"})
    settings = (
        Setting("base_url", str, "Where it is."),
        Setting("api_key", str, "The key.", secret=True, bound_to="base_url"),
        Setting("model", str, "The model."),
        Setting("streaming", bool, "Whether to stream.", True),
        Setting("max_retries", int, "Unused.", 0),
    )

    async def get_models(self, config):
        return []

    async def get_model(self, config):
        return {"id": config["model"]}

    def origin(self, config):
        return {"provider": self.name, "model": config["model"]}

    def is_content(self, value):
        return False

    def to_native(self, message):
        metadata = message["metadata"]
        calls, answers = metadata.get("tool_calls", []), metadata.get("tool_call_id")
        return {
            "role": message["role"],
            "content": message["content"],
            "calls": calls,
            "to": answers,
        }

    def from_native(self, native):
        metadata = {"tool_calls": native["calls"]} if native.get("calls") else {}
        return {"role": native["role"], "content": native["content"], "metadata": metadata}

    def split_native(self, native):
        return [native]

    def prepare(self, state):
        config, history = state["config"], state["history"]
        state["request"]["payload"] = {
            "model": config["model"],
            "stream": config["streaming"],
            "tools": history.tools,
            "said": [entry.message for entry in history.entries if entry.is_sent],
        }

    async def send(self, state, extensions, emit):
        config, reply = state["config"], state["accumulator"]
        reply["content"] = ""
        key = config["api_key"].reveal() if config["api_key"] else ""
        try:
            async for event in self._events(config, key, state["request"]["payload"]):
                if event["type"] == "error":
                    break
                reply["content"] += event.get("words", "")
                if emit and event.get("words"):
                    emit(TextEvent(event["words"]))
                if event["type"] == "end":
                    return self._finish(state, event)
        except (httpx2.HTTPError, ValueError):
            pass
        state["broken"].append(BrokenTry(None, len(reply["content"])))
        raise ProtocolError("The reply broke off.")

    async def _events(self, config, key, payload):
        async with (
            httpx2.AsyncClient(headers={"x-api-key": key}) as client,
            client.stream("POST", config["base_url"] + "/relay", json=payload) as response,
        ):
            if (status := response.status_code) != 200:
                raise ProviderError("It was refused.", status=status, retryable=status >= 500)
            async for line in response.aiter_lines():
                if line.startswith(("data: ", "{")):
                    yield json.loads(line.removeprefix("data: "))

    def _finish(self, state, end):
        state["accumulator"]["calls"] = end["calls"]
        state["accumulator"]["_metadata"] = {
            "stop_reason": "tool_use" if end["calls"] else "end_turn",
            "origin": self.origin(state["config"]),
            "call_ids": unique_call_ids([c["id"] for c in end["calls"]], state["history"].call_ids),
            "usage": end["usage"],
        }


class RelayEndpoint(ScriptedEndpoint):
    path = "/relay"

    @property
    def config(self):
        key = self.api_key or "relay-key"
        return {"provider": "relay", "base_url": self.url, "api_key": key, "model": "r1"}

    def check(self, request):
        pass

    def response(self, script, request):
        blocks = script.message("r1")["content"]
        calls = [b for b in blocks if b.pop("type") == "tool_use"]
        words = "".join(block.get("text", "") for block in blocks)
        return {"type": "end", "words": words, "calls": calls, "usage": script.usage}

    def events(self, script, response):
        pieces = [{"type": "words", "words": piece} for piece in script.cut(response["words"])]
        return [*pieces, response | {"words": ""}]

    def sent(self, request):
        return request.body["said"]
