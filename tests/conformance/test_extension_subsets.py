from itertools import combinations

import pytest
from support import get_weather

import anthropic_plugins as plugins
from turnkeep.testing import thinking

TOOLS = plugins.AnthropicToolsExtension
REASONING = plugins.AnthropicReasoningExtension
CONTROLS = plugins.AnthropicReasoningControlsExtension
USAGE = plugins.AnthropicUsageExtension
CACHING = plugins.AnthropicPromptCachingExtension

FIELDS = {
    TOOLS: {"tools", "tool_choice"},
    REASONING: set(),
    CONTROLS: {"thinking", "output_config"},
    USAGE: set(),
    CACHING: {"cache_control"},
}
SUBSETS = [subset for size in range(6) for subset in combinations(FIELDS, size)]


def named(subset):
    return "+".join(each.name.removeprefix("anthropic_") for each in subset) or "none"


@pytest.mark.parametrize("subset", SUBSETS, ids=named)
def test_each_of_the_32_subsets_completes_a_turn_and_sends_only_its_own_fields(
    endpoint, make_session, streaming, subset
):
    effort = {"anthropic_reasoning_effort": "low"} if CONTROLS in subset else {}
    session = make_session(
        plugins=[plugins.AnthropicProvider, *subset],
        tools=[get_weather],
        tool_choice="auto",
        streaming=streaming,
        **effort,
    )
    endpoint.reply(thinking("Hm"), "Hello").reply("Again")

    events = list(session.stream("Hi"))
    session.send("More")

    reply = events[-1].reply
    assert (reply.text, reply.stop_reason) == ("Hello", "end_turn")
    assert reply.reasoning == ("Hm" if REASONING in subset else "")
    assert any(event.type == "reasoning" for event in events) == (REASONING in subset)
    assert reply.usage.output_tokens == (5 if USAGE in subset else None)
    own = {"model", "max_tokens", "messages"} | ({"stream"} if streaming else set())
    for request in endpoint.requests:
        assert request.body.keys() == own.union(*(FIELDS[each] for each in subset))
        assert (b"cache_control" in request.data) == (CACHING in subset)
        assert "anthropic-beta" not in request.headers
    assert endpoint.bodies[1]["messages"][1]["content"][0]["thinking"] == "Hm"
