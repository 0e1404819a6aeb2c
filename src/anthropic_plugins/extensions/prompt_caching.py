"""Automatic prompt caching. It marks the request alone, never the stored history."""

from typing import Literal

from anthropic_plugins.blocks import THINKING_TYPES
from anthropic_plugins.raw_options import flatten
from turnkeep.core.jsonio import Json
from turnkeep.core.messages import Native
from turnkeep.core.plugins import Extension, RequestState
from turnkeep.core.settings import Setting

# The API looks for a cached prefix only this many blocks back from a breakpoint.
_LOOKBACK = 20


class AnthropicPromptCachingExtension(Extension):
    name = "anthropic_prompt_caching"
    required_tags = frozenset({"anthropic", "prompt_caching"})
    settings = (
        Setting(
            "enable_prompt_caching",
            bool,
            "Whether the endpoint caches the conversation between requests.",
            True,
            label="Prompt caching",
            icon="database",
        ),
        Setting(
            "prompt_cache_ttl",
            Literal["5m", "1h"],
            "How long the cache lasts. An hour costs more to write.",
            "5m",
            label="Cache lifetime",
            icon="clock",
        ),
    )

    def prepare(self, state: RequestState) -> None:
        config, payload = state["config"], state["request"]["payload"]
        if not config["enable_prompt_caching"] or "cache_control" in flatten(
            config["request_options"] or {}
        ):
            return
        control = {"type": "ephemeral", "ttl": config["prompt_cache_ttl"]}
        messages = payload["messages"]
        # The last request ended just before the latest reply, and so does what it cached.
        replies = (
            at for at in reversed(range(len(messages))) if messages[at]["role"] == "assistant"
        )
        if (reply := next(replies, 0)) and sum(
            len(each["content"]) for each in messages[reply:]
        ) >= _LOOKBACK:
            _mark(messages, reply - 1, control)
        if "explicit_cache_only" not in state["capabilities"]:
            payload["cache_control"] = control
        elif messages:
            _mark(messages, len(messages) - 1, control)


def _mark(messages: list[Native], at: int, control: Json) -> None:
    content = list(messages[at]["content"])
    for place in reversed(range(len(content))):
        if content[place]["type"] not in THINKING_TYPES:
            content[place] = content[place] | {"cache_control": control}
            messages[at] = messages[at] | {"content": content}
            return
