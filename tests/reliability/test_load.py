"""Nothing is mixed up under load, and nothing piles up over time."""

import gc
from itertools import pairwise

import psutil
import pytest
from reliability import load
from reliability.phases import eventually
from support import get_weather

from turnkeep.testing import Raw, Script, thinking, tool_use


async def test_sessions_that_stream_at_once_each_get_their_own_reply(endpoint, make_agent):
    agent, count = make_agent(), 100

    texts = await load.stream_all_at_once(endpoint, agent, count)

    assert texts == ["Echo: " + f"{number} " * 40 for number in range(count)]
    assert [agent.session(f"s{n}").messages[-1]["content"] for n in range(count)] == texts


def test_turns_leave_no_object_and_no_descriptor_behind(endpoint, make_agent):
    agent, process = make_agent(), psutil.Process()

    def objects_after(numbers):
        for number in numbers:
            load.take_ten_turns(endpoint, agent, f"s{number}")
        gc.collect()
        return len(gc.get_objects())

    before, descriptors = objects_after(range(5)), process.num_fds()
    # Idle connections and timers come and go by the hundred. A leak would show in every batch.
    counts = [before, *(objects_after(range(first, first + 15)) for first in (5, 20, 35, 50))]

    assert min(b - a for a, b in pairwise(counts)) < 150  # Less than one a turn.
    assert eventually(lambda: process.num_fds() <= descriptors)


@pytest.mark.parametrize("window_is_known", [True, False])
def test_500_turns_in_a_small_window_end_with_no_error(endpoint, make_agent, window_is_known):
    window, refused = 1500, []

    def respond(request):
        tokens, prompt = len(request.data) // 4, load.prompt_of(request) or ""
        if tokens > window:
            refused.append(tokens)
            return Raw.error(400, "invalid_request_error", "prompt is too long")
        if "Write only the summary" in prompt:
            blocks = ["The gist. " * 20]
        elif prompt.startswith("Weather"):
            blocks = [thinking("Hm"), tool_use("get_weather", {"city": "Oslo" * 50})]
        else:
            blocks = [thinking("Hm"), "Fine"]
        return Script(blocks, usage={"input_tokens": tokens, "output_tokens": 20}, delta_size=500)

    endpoint.responder = respond
    agent = make_agent(tools=[get_weather], context_window=window if window_is_known else None)
    session = agent.session()

    for number in range(500):
        prompt = ("Weather" if number % 7 == 0 else "Tell me") + " more" * (number * 37 % 150)
        assert session.send(prompt).text == "Fine"

    assert sum(message["role"] == "user" for message in session.messages) == 500
    assert len(refused) < (10 if window_is_known else 500)
