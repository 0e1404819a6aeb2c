"""A provider that offers no checks, and shares no setting or block shape with Anthropic's."""

import tomllib

from turnkeep import ProviderError
from turnkeep.core.plugins import Provider
from turnkeep.doctor import Checks, Checkup, Finding


class Echo(Provider):
    name = "echo"

    async def get_models(self, config):
        return [{"id": "parrot"}]

    async def get_model(self, config):
        return {"id": "parrot"}

    def origin(self, config):
        return {"provider": self.name, "model": "parrot"}

    def is_content(self, value):
        return False

    def to_native(self, message):
        return {"role": message["role"], "content": [{"words": message["content"]}]}

    def from_native(self, native):
        words = "".join(part["words"] for part in native["content"])
        return {"role": native["role"], "content": words, "metadata": dict(native["_metadata"])}

    def split_native(self, native):
        return [native]

    async def send(self, state, extensions, emit):
        metadata = {"stop_reason": "end_turn", "origin": self.origin(state["config"])}
        state["accumulator"].update(role="assistant", content=[{"words": "Hi"}], _metadata=metadata)


def examine(provider):
    with Checkup(plugins=[provider], provider="echo") as checkup:
        assert "None" not in checkup.plan
        return {finding.probe: finding.verdict for finding in checkup.run()}, checkup.preset


def test_the_common_probes_run_and_the_preset_names_the_provider():
    verdicts, preset = examine(Echo)

    assert verdicts == {
        "reach": "works",
        "auth": "works",
        "discovery": "works",
        "streaming": "absent",
        "usage": "absent",
        "tools": "unclear",
    }
    assert tomllib.loads(preset) == {"presets": {"echo": {"provider": "echo", "model": "parrot"}}}


def test_a_providers_own_checks_follow_the_vital_ones():
    class Checked(Echo):
        def checks(self):
            return Checks({"mood": lambda subject: Finding("works", subject.ask("Hi").texts[0])})

    assert examine(Checked)[0] == {"reach": "works", "auth": "works", "mood": "works"}


def test_a_provider_that_cannot_be_reached_gets_no_preset():
    class Down(Echo):
        async def send(self, state, extensions, emit):
            raise ProviderError("Nobody is there.", category="connection")

    verdicts, preset = examine(Down)

    assert ([*verdicts.values()], preset) == (["fails"] + ["skipped"] * 5, None)
