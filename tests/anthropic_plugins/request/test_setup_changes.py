import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import assert_append_only, types_in

from anthropic_plugins.request.setup_changes import text_changes
from turnkeep.testing import PromptCache, Script, thinking

RULES = [f"Rule {number}: keep to what the manual says." for number in range(500)]
MANUAL = "\n".join(RULES)
SHAPES = {
    "fragments": lambda now: [MANUAL, now],
    "last line": lambda now: f"{MANUAL}\n{now}",
    "middle line": lambda now: "\r\n".join([*RULES[:450], now, *RULES[450:]]),
    "one long line": lambda now: " ".join([*RULES, now]),
    "first line": lambda now: f"{now}\n{MANUAL}",
}


@pytest.fixture
def talk(endpoint, make_agent):
    """Each turn is a new agent's, so nothing but the store carries over."""
    endpoint.cache = PromptCache()
    endpoint.responder = lambda _: Script([thinking("Hm"), "An answer. " * 20])

    def talk(systems, **config):
        for system in systems:
            make_agent(system=system, **config).session("s").send("Hi")
        assert endpoint.refusals == []

    return talk


@pytest.mark.parametrize("shape", SHAPES)
def test_prompt_with_the_time_in_it_is_sent_once(endpoint, talk, shape):
    talk(SHAPES[shape](f"It is 10:0{minute}.") for minute in range(10))

    last = json.dumps(endpoint.bodies[-1])
    assert last.count("Rule 7:") == 1 and len(last) < 1.4 * len(MANUAL)
    assert "<new>It is 10:09.</new>" in endpoint.bodies[-1]["messages"][-1]["content"][0]["text"]
    assert_append_only(endpoint.bodies)


@pytest.mark.parametrize("shape", [each for each in SHAPES if each != "first line"])
def test_model_without_system_messages_reads_what_precedes_the_change(endpoint, talk, shape):
    systems = [SHAPES[shape](f"It is 10:0{minute}.") for minute in range(4)]
    talk(systems, model="claude-sonnet-4-6")

    last = endpoint.bodies[-1]
    assert "".join(block["text"] for block in last["system"]) == "".join(systems[-1])
    assert endpoint.cache.usages[-1]["cache_read_input_tokens"] > 4000
    assert "cache_control" not in last


def test_prompt_that_changes_throughout_replaces_the_prefix(endpoint, talk):
    systems = [MANUAL.replace("manual", f"manual {number}") for number in range(10)]
    talk([*systems, systems[-1], f"{systems[-1]}\nBe kind."])

    assert max(len(request.data) for request in endpoint.requests) < 1.4 * len(MANUAL)
    assert [block["text"] for block in endpoint.bodies[-1]["system"]] == systems[-1:]
    assert types_in(endpoint.bodies[-1]).count("thinking") == 2
    assert_append_only(endpoint.bodies[-3:])


def test_long_conversation_is_not_written_anew_for_one_change(endpoint, talk):
    endpoint.reply(MANUAL * 3)
    talk([MANUAL, MANUAL.upper()])

    assert_append_only(endpoint.bodies)


lines = st.lists(st.sampled_from(["", "Same.", "Same.", *RULES[:12]]), max_size=12)


@given(lines, lines, lines, lines)
def test_edits_name_one_place_and_give_the_new_prompt(first, second, first_now, second_now):
    before, after = (
        "\n".join([*RULES[20:40], *a, *RULES[40:60], *b])
        for a, b in ((first, second), (first_now, second_now))
    )
    blocks = text_changes(*({"system": [{"text": each}]} for each in (before, after)))

    known = before if len(blocks) < 2 else blocks[1]["text"]
    said = "".join(block["text"] for block in blocks)
    edits = []
    for old, new in re.findall(r"<old>(.*?)</old>\n<new>(.*?)</new>", said, re.DOTALL):
        ends = old.split(" […] ")
        assert [before.count(end) for end in ends] == [1] * len(ends)
        edits.append((before.index(ends[0]), before.index(ends[-1]) + len(ends[-1]), new))
    for start, end, new in reversed(edits):
        known = known[:start] + new + known[end:]
    assert known.split() == after.split()


@pytest.mark.parametrize("shape", ["last line", "middle line", "one long line"])
def test_sessions_share_one_string_up_to_the_line_that_varies(endpoint, talk, make_agent, shape):
    agent = make_agent()
    systems = [SHAPES[shape](f"You serve tenant {number}.") for number in (0, 1, 2, 2)]
    for name, system in zip("abcs", systems, strict=True):
        agent.derive(system=system).session(name).send("Hi")
    talk(systems[-1:])

    reads = [usage["cache_read_input_tokens"] > 4000 for usage in endpoint.cache.usages]
    assert reads == [False, False, True, True, True]
    assert "".join(block["text"] for block in endpoint.bodies[-1]["system"]) == systems[-1]
    assert_append_only(endpoint.bodies[-2:])
