"""The bank-file tests. The server signs thinking, and knows the number only if that comes back."""

import re

import pytest

from turnkeep.core.plugins import Extension
from turnkeep.core.registry import installed_plugins
from turnkeep.testing import BankModel

PROMPT = "Pick a secret number, read its line, and give me both."
QUESTION = "Wait. What was your number?"


@pytest.fixture
def play(endpoint, make_session, tmp_path, streaming):
    """Plays the game. Returns whether the answer held every secret number and every line."""
    bank = tmp_path / "bank.txt"
    bank.write_text("".join(f"<entry {line * 7919}>\n" for line in range(100)))

    def read_bank_line(line: int) -> str:
        """Read one line of the bank file."""
        return bank.read_text().splitlines()[line]

    def run(bank_model, *, interrupted=False, **settings):
        endpoint.responder = bank_model
        settings |= {"tools": [read_bank_line], "streaming": streaming}
        first = make_session(**settings).send(PROMPT, max_rounds=1 if interrupted else 9)
        # Another agent, so the thinking has to come out of the store.
        last = make_session(**settings).send(QUESTION) if interrupted else first
        numbers = re.findall(r"\d{6}", first.reasoning)
        wanted = [*numbers, *(read_bank_line(int(number) % 100) for number in numbers)]
        return len(numbers) == bank_model.draws and all(each in last.text for each in wanted)

    return run


def with_thinking(edit):
    class Tamper(Extension):
        name = "tamper"

        def prepare(self, state):
            payload = state["request"]["payload"]
            payload["messages"] = [
                message | {"content": [each for b in message["content"] if (each := change(b))]}
                for message in payload["messages"]
            ]

    def change(block):
        return edit(block) if block["type"] == "thinking" else block

    return [*installed_plugins(), Tamper]


def test_thinking_lasts_through_a_tool_round(play, endpoint):
    assert play(BankModel(keeps="turn"))
    assert len(endpoint.requests) == 2


def test_thinking_lasts_past_an_interrupting_user_and_a_restart(play, endpoint):
    assert play(BankModel(), interrupted=True)
    last = endpoint.bodies[-1]["messages"][-1]["content"]
    assert [block["type"] for block in last] == ["tool_result", "text"]


def test_the_interrupted_variant_fails_an_endpoint_that_does_not_preserve_thinking(play):
    assert not play(BankModel(keeps="turn"), interrupted=True)


@pytest.mark.parametrize("interrupted", [False, True])
def test_stripping_the_thinking_fails_both(play, interrupted):
    assert not play(BankModel(), interrupted=interrupted, plugins=with_thinking(lambda _: None))


@pytest.mark.parametrize("key", ["thinking", "signature"])
def test_altering_the_thinking_is_refused(play, endpoint, key):
    plugins = with_thinking(lambda block: block | {key: "0" + block[key]})

    assert not play(BankModel(), plugins=plugins)  # It recovers without the thinking.

    assert "Invalid `signature`" in endpoint.refusals.pop()


@pytest.mark.parametrize(
    "settings",
    [{}, {"model": "claude-opus-4-5", "anthropic_reasoning_mode": "manual"}],
    ids=["adaptive", "manual"],
)
def test_interleaved_thinking_needs_no_preserved_thinking(play, settings):
    assert play(BankModel(keeps="turn", draws=2), **settings)


@pytest.mark.parametrize("draws", [1, 2])
def test_preserved_thinking_needs_no_interleaved_thinking(play, draws):
    settings = {
        "model": "claude-opus-4-5",
        "anthropic_reasoning_mode": "manual",
        "anthropic_reasoning_capabilities": {"interleaving_beta": False},
    }

    assert play(BankModel(draws=draws), interrupted=draws == 1, **settings) == (draws == 1)
