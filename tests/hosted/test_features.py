import secrets

import pytest
from support import get_weather

from turnkeep import Agent, ProviderError
from turnkeep.doctor import Checkup
from turnkeep.testing import PromptCache

pytestmark = pytest.mark.timeout(900)

MODE, EFFORT = "anthropic_reasoning_mode", "anthropic_reasoning_effort"


@pytest.fixture
def agent(claude):
    with Agent(**claude) as made:
        yield made


def options(agent, key):
    drawn = (each for each in agent.session().ui_elements() if each["key"] == key)
    return [option["value"] for each in drawn for option in each["options"]]


def thinking_on(agent):
    return {MODE: "adaptive" if "adaptive" in options(agent, MODE) else "manual"}


def test_discovery_describes_the_model(agent):
    model = next(each for each in agent.models() if each["id"].startswith(agent.config["model"]))

    assert model["max_input_tokens"] > model["max_tokens"] > 0
    assert model["capabilities"]["thinking"]["supported"]
    assert model["anthropic_reasoning_controls"]["modes"]


def test_every_mode_and_effort_on_offer_is_accepted(agent):
    choices = [{key: value} for key in (MODE, EFFORT) for value in options(agent, key)]

    replies = [agent.session().send("Answer with: done", **choice) for choice in choices]

    assert {reply.stop_reason for reply in replies} == {"end_turn"}


def test_signed_thinking_survives_a_tool_round_and_a_restart(claude, agent, store, streaming):
    def turn(prompt):
        settings = claude | thinking_on(agent) | {"streaming": streaming}
        with Agent(**settings, store=store, tools=[get_weather]) as restarted:
            return list(restarted.session("trip").stream(prompt))

    first = turn("Work out which is larger, 37*43 or 1590, then get the weather in Paris.")
    second = turn("Was that warm? One word.")

    details = [m["metadata"].get("reasoning_details", ()) for m in first[-1].reply.messages]
    assert any(block["signed"] for each in details for block in each)
    assert "18" in first[-1].reply.text
    assert [e.text for e in first + second if e.type == "notice" and e.kind == "recovery"] == []


@pytest.mark.parametrize("ttl", ["5m", "1h"])
def test_the_cache_is_written_for_its_ttl_and_then_read(agent, ttl):
    ledger = "".join(f"Line {number} of the ledger is in order.\n" for number in range(600))
    prompt = f"Ledger {secrets.token_hex(8)}\n{ledger}Answer with: done"

    first, second = (agent.session().send(prompt, prompt_cache_ttl=ttl).usage for _ in range(2))

    assert getattr(first, f"cache_write_{ttl}_tokens") == first.cache_write_tokens > 4000
    assert second.cache_read_tokens == first.cache_write_tokens


def test_items_of_a_map_read_the_system_prompt_that_the_first_wrote(agent, scripted_endpoint):
    scripted_endpoint.cache = PromptCache()
    rules = "".join(f"Rule {number} is to answer with: done\n" for number in range(600))

    results = agent.derive(system=f"Book {secrets.token_hex(8)}\n{rules}").map(["A", "B", "C"])

    reads = sorted(reply.usage.cache_read_tokens for _, reply in results)
    assert reads[0] == 0 and reads[1] == reads[2] > 4000


def test_doctor_finds_nothing_failed_or_lost_in_the_bank_tests_or_elsewhere(claude):
    with Checkup(**claude) as checkup:
        found = {finding.probe: finding for finding in checkup.run()}

    assert [each for each in found.values() if each.verdict in ("fails", "lost")] == []
    assert {found[probe].verdict for probe in ("thinking", "signatures", "caching")} == {"works"}
    for finding in found["bank"], found["bank, interrupted"]:
        if finding.verdict != "works":
            pytest.skip(f"The bank test proved nothing this time. {finding.detail}")


def test_a_wrong_key_is_an_authentication_error_that_does_not_show_it(claude):
    settings = claude | {"api_key": "sk-ant-not-a-real-key", "api_key_env": None}

    with Agent(**settings) as agent, pytest.raises(ProviderError) as caught:
        agent.session().send("Hi")

    assert (caught.value.category, caught.value.retryable) == ("authentication", False)
    assert "not-a-real-key" not in str(caught.value)
