"""The promises, as tests that any provider can run. It needs pytest."""

import json
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pytest

from turnkeep import Agent, ProviderError, ProviderRequestCancelled, Session
from turnkeep.testing.endpoint import ScriptedEndpoint
from turnkeep.testing.script import Fault, thinking, tool_use

_ODD = ' a "quote", \\n, \u2028, é and 🙂\n'
_KEY = "sk-contract-0123456789abcdef"


class ProviderContract:
    """Subclass it as `TestNAME`, with a fixture `endpoint`: your `ScriptedEndpoint`, running."""

    plugins: Any = None
    """As for `Agent`. By default, those that are installed."""

    @pytest.fixture
    def other(self, scripted_endpoint: ScriptedEndpoint) -> ScriptedEndpoint:
        """Another provider's endpoint."""
        return scripted_endpoint

    @pytest.fixture(autouse=True)
    def _set_up(self, endpoint: ScriptedEndpoint, tmp_path: Path) -> Iterator[None]:
        endpoint.api_key = _KEY
        self.endpoint, self.store = endpoint, tmp_path / "contract.db"
        self.runs: list[str] = []
        with ExitStack() as self._agents:
            yield
        assert endpoint.refusals == []

    def open(self, name: str = "test", **settings: Any) -> Session:
        """The session in a new agent, as after a restart."""

        def echo(words: str) -> str:
            """Says it again."""
            self.runs.append(words)
            return f"Echo: {words}"

        settings = self.endpoint.config | {"max_retries": 0} | settings
        agent = Agent(store=self.store, plugins=self.plugins, tools=[echo], **settings)
        return self._agents.enter_context(agent).session(name)

    def call(self, *words: str) -> ScriptedEndpoint:
        calls = [tool_use("echo", {"words": each}) for each in words]
        return self.endpoint.reply(thinking("Hm"), "Calling", *calls)

    def last_sent(self) -> str:
        return json.dumps(self.endpoint.bodies[-1], ensure_ascii=False)

    def test_nothing_is_lost_and_requests_only_grow(self) -> None:
        self.call(_ODD, "two").reply(thinking("So"), _ODD).reply("Again")
        reply = self.open().send(_ODD)
        assert (reply.text, sorted(self.runs)) == (_ODD, [_ODD, "two"])
        assert self.open().messages == reply.messages
        self.open().send("More")

        first, second, third = map(self.endpoint.sent, self.endpoint.requests)
        assert first == second[: len(first)] != second == third[: len(second)] != third
        assert self.last_sent().count(json.dumps(_ODD, ensure_ascii=False)[1:-1]) >= 3

    def test_streamed_and_ordinary_replies_are_alike(self) -> None:
        seen = []
        for streaming in (True, False):
            self.call("one").reply(thinking("So"), _ODD, delta_size=1)
            session = self.open(str(streaming), streaming=streaming)
            shown = "".join(event.text for event in session.stream("Go") if event.type == "text")
            said = [(m["content"], m["metadata"].get("reasoning")) for m in session.messages]
            seen.append((shown, said, session.usage.output_tokens))
        assert seen[0] == seen[1]
        assert seen[0][0].endswith(_ODD)

    @pytest.mark.parametrize("fault", ["cut", "drop", "error", "bad_frame"])
    def test_broken_reply_is_no_answer_and_blocks_nothing(self, fault: Fault) -> None:
        self.endpoint.reply("Half", tool_use("echo", {"words": "x"}), fault=fault).reply("Fine")
        with pytest.raises(ProviderError):
            self.open().send("Go")
        assert self.open().send("Again").text == "Fine"
        assert not self.runs and "Half" not in self.last_sent()

    def test_new_agent_resumes_and_runs_no_tool_twice(self) -> None:
        self.call("one").fail(500).reply("Done")
        with pytest.raises(ProviderError) as caught:
            self.open().send("Go")
        assert (caught.value.status, caught.value.retryable) == (500, True)
        assert (self.open().resume().text, self.runs) == ("Done", ["one"])

    def test_cancel_hangs_up_and_blocks_nothing(self) -> None:
        self.endpoint.reply("Half", fault="stall").reply("Fine")
        session = self.open()
        with pytest.raises(ProviderRequestCancelled), session.stream("Go") as events:
            for event in events:
                if event.type == "text":
                    events.cancel()
        assert self.endpoint.requests[0].hung_up.wait(10)
        assert session.send("Again").text == "Fine" and "Half" not in self.last_sent()

    def test_key_is_not_stored_or_raised_even_if_it_is_echoed(self) -> None:
        self.endpoint.reply("Hello").fail(401, message=f"{_KEY} is not valid.")
        self.open().send("Hi")
        with pytest.raises(ProviderError) as caught:
            self.open().send("Again")
        stored = [file.read_bytes() for file in self.store.parent.glob("contract.db*")]
        assert stored and _KEY.encode() not in b"".join([*stored, repr(caught.value).encode()])

    def test_every_token_counts_even_of_a_broken_reply(self) -> None:
        self.call("one").reply("Done").reply("Half of a long answer", fault="cut")
        usage = self.open().send("Go").usage
        assert (usage.input_tokens, usage.output_tokens, usage.estimated) == (20, 10, False)
        with pytest.raises(ProviderError):
            self.open().send("Again")
        assert (self.open().usage.output_tokens or 0) > 10

    def test_session_moves_to_another_provider_and_back(self, other: ScriptedEndpoint) -> None:
        self.call("one").reply("First").reply("Third")
        other.reply(thinking("Aside"), tool_use("echo", {"words": "two"})).reply("Second")
        self.open().send("Go")
        self.open(**{"provider": "anthropic"} | other.config).send("Move")
        self.open().send("Back")

        *_, before, after = map(self.endpoint.sent, self.endpoint.requests)
        assert before == after[: len(before)]
        assert all(words in self.last_sent() for words in ("Echo: two", "Second"))
        assert all(words in other.requests[0].data.decode() for words in ("Echo: one", "First"))
        assert "Aside" not in self.last_sent() and b"Hm" not in other.requests[0].data.split(b'"')
        assert _KEY not in str(other.requests[0].headers) and other.refusals == []
