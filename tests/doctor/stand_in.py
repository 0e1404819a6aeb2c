"""A responder that behaves enough like Claude for every probe to have something to find."""

import json
from dataclasses import dataclass, field, replace

from turnkeep.testing import BankModel, Raw, Script, thinking, tool_use

MIN_CACHED_TOKENS = 4096


@dataclass
class StandIn:
    bank: BankModel = field(default_factory=BankModel)
    sees_tools: bool = True
    calls_tools: bool = True
    cached: set = field(default_factory=set)

    def __call__(self, request):
        body = request.body
        if body["model"] == "no-such-model":
            return Raw.error(404, "not_found_error", "No such model")
        tools = body.get("tools", []) if self.sees_tools else []
        seen = self.bank.seen(request)
        if self.calls_tools and any(tool["name"] == "read_bank_line" for tool in tools):
            script = self.bank(request)
        else:
            script = Script(self._blocks(body, tools, seen))
        return replace(script, usage=self._usage(body, json.dumps([tools, seen])))

    def _blocks(self, body, tools, seen):
        is_off = body.get("thinking", {}).get("type") == "disabled"
        thought = [] if is_off else [thinking("Let me think.")]
        if results := [block for block in seen if block["type"] == "tool_result"]:
            return [*thought, f"It says: {results[-1]['content']}"]
        if tools and self.calls_tools and body.get("tool_choice") != {"type": "none"}:
            return [*thought, tool_use("get_weather", {"city": "Paris"})]
        return [*thought, "Hello there, and a good day to you."]

    def _usage(self, body, prompt):
        tokens, control = len(prompt) // 4, body.get("cache_control")
        is_cached = control and tokens >= MIN_CACHED_TOKENS
        read = tokens if is_cached and prompt in self.cached else 0
        written = tokens - read if is_cached else 0
        self.cached |= {prompt} if is_cached else set()
        return {
            "input_tokens": tokens - read - written,
            "output_tokens": 30,
            "cache_read_input_tokens": read,
            "cache_creation_input_tokens": written,
            "cache_creation": {
                f"ephemeral_{(control or {}).get('ttl', '5m')}_input_tokens": written
            },
        }
