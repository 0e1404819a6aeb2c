import json
import re
from itertools import groupby

import pytest
from support import needs_recordings, recorded_exchanges

from turnkeep.testing import PromptCache, text, thinking, tool_use

MARK = {"cache_control": {"type": "ephemeral"}}
HOUR = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
LONG = text("abcd" * 4999)  # 5,000 tokens.


def request(*blocks, **fields):
    messages = [{"role": "user", "content": list(blocks) or [text("Hi")]}]
    return {"model": "claude-sonnet-5-6", "messages": messages, **fields}


def play(cache, body):
    """Tokens read, and tokens written."""
    cache.begin(lookup := cache.look_up(body))
    return lookup.usage["cache_read_input_tokens"], lookup.usage["cache_creation_input_tokens"]


@pytest.fixture
def cache():
    return PromptCache()


def test_prefix_without_a_breakpoint_of_its_own_is_never_read(cache):
    assert [play(cache, request(LONG, text(each), **MARK)) for each in "ab"] == [(0, 5001)] * 2
    assert cache.bill == 2 * 5001 * 1.25
    assert cache.least_bill == 5000 * (1.25 + 0.05) + 2


@pytest.mark.parametrize(
    ("added", "read"),
    [([text("a")] * 19, 5000), ([text("a")] * 20, 0), ([tool_use("f")] * 40, 5000)],
)
def test_look_back_ends_after_twenty_blocks_and_a_run_of_calls_is_one(cache, added, read):
    play(cache, request(LONG, **MARK))

    assert play(cache, request(LONG, *added, **MARK))[0] == read


@pytest.mark.parametrize(
    ("model", "minimum"),
    [("sonnet-5-6", 512), ("sonnet-5", 1024), ("opus-4-7", 2048), ("haiku-4-5-20251001", 4096)],
)
def test_prefix_under_the_models_minimum_is_paid_plainly(cache, model, minimum):
    bodies = [
        request(text("abcd" * (tokens - 1)), **MARK, model=f"claude-{model}")
        for tokens in (minimum - 1, minimum)
    ]

    assert [play(cache, body) for body in bodies] == [(0, 0), (0, minimum)]


@pytest.mark.parametrize(("mark", "seconds"), [(MARK, 300), (HOUR, 3600)])
def test_entry_expires_unless_a_read_renews_it(cache, mark, seconds):
    reads = []
    for idle in (0, 0.9, 0.9, 1.01):
        cache.advance(idle * seconds)
        reads.append(play(cache, request(LONG, **mark))[0])

    assert reads == [0, 5000, 5000, 0]


def test_each_lifetime_is_billed_for_its_own_part(cache):
    play(cache, request(LONG | HOUR, LONG | MARK, LONG))

    assert cache.bill == 5000 * (2 + 1.25 + 1)


def test_nothing_is_read_before_the_first_reply_has_begun(cache):
    first, second = (cache.look_up(request(LONG, **MARK)) for _ in range(2))
    cache.begin(first)

    assert second.usage["cache_read_input_tokens"] == 0
    assert play(cache, request(LONG, **MARK)) == (5000, 0)


@pytest.mark.parametrize(
    ("change", "levels_kept"),
    [
        ({"max_tokens": 7}, 3),
        ({"tool_choice": {"type": "none"}}, 2),
        ({"thinking": {"type": "adaptive"}}, 2),
        ({"output_config": {"effort": "low"}}, 2),
        ({"messages": request(LONG, {"type": "image"})["messages"]}, 2),
        ({"speed": "fast"}, 1),
        ({"system": [text("Other") | MARK]}, 1),
        ({"tools": [LONG | MARK | {"name": "other"}]}, 0),
        ({"model": "claude-opus-5-6"}, 0),
    ],
)
def test_change_voids_its_level_and_those_after_it(cache, change, levels_kept):
    body = request(LONG, tools=[LONG | MARK], system=[LONG | MARK], **MARK)
    play(cache, body)

    assert play(cache, body | change)[0] == 5000 * levels_kept


@pytest.mark.parametrize(("model", "is_read"), [("haiku-4-5", False), ("sonnet-4-6", True)])
def test_prompt_after_thinking_misses_on_models_that_drop_it(cache, model, is_read):
    body = request(LONG, **MARK, model=f"claude-{model}")
    body["messages"] += [
        {"role": "assistant", "content": [thinking("Hm", "s"), tool_use("f")]},
        {"role": "user", "content": [{"type": "tool_result", "content": "1"}]},
    ]
    play(cache, body)
    body["messages"] += [{"role": "assistant", "content": "A"}, {"role": "user", "content": "B"}]

    assert bool(play(cache, body)[0]) == is_read


COUNTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")


def recorded_conversations():
    """Without media, whose tokens cannot be told, or server tools, which cache by themselves."""
    for name, group in groupby(recorded_exchanges(), lambda pair: pair[0].partition("#")[0]):
        requests = []
        for _, exchange in group:
            body, answer = exchange["request"]["body"], exchange["response"]["body"]
            counts = [re.search(rf'"{kind}": ?(\d+)', answer) for kind in COUNTS]
            if all(counts) and "cache_control" in json.dumps(body):
                requests.append((body, [int(count[1]) for count in counts]))
        if requests and not re.search(
            r'"type": "(\w+_20\d{6}|document|image)"', json.dumps(requests)
        ):
            yield name, requests


@needs_recordings
def test_recorded_requests_read_and_write_what_the_api_did():
    compared = []
    for name, requests in recorded_conversations():
        first, counts = requests[0]
        in_bytes = PromptCache(bytes_per_token=1).look_up(first).usage
        cache = PromptCache(bytes_per_token=sum(in_bytes[kind] for kind in COUNTS) / sum(counts))
        if counts[1]:  # An earlier run of that test had written it.
            play(cache, first)
        for body, (_, *real) in requests:
            assert list(play(cache, body)) == pytest.approx(real, rel=0.25), name
            compared.append(any(real))
    assert len(compared) >= 30 and sum(compared) >= 6
