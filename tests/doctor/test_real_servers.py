"""The doctor is told nothing of the server, and must find out."""

import tomllib

from support import get_weather

from turnkeep import Agent
from turnkeep.doctor import Checkup

QUIRKS = {
    "ollama": {
        *("tagged_model", "early_usage", "no_signature", "budget_discards_effort"),
        *("tool_choice_ignored", "cut_call_dropped"),
    },
    "llama-server": {
        *("any_model_name", "overlapping_blocks", "empty_signature", "disabled_ignored"),
        *("effort_ignored", "tool_choice_ignored", "call_without_input", "cut_call_delivered"),
        "text_before_result",
    },
}


def test_doctor_finds_the_known_quirks_and_a_preset_that_works(live, home):
    with Checkup(base_url=live["base_url"], model=live["model"]) as checkup:
        found = {finding.probe: finding for finding in checkup.run()}

    assert {name for each in found.values() for name in each.quirks} == QUIRKS[live["profile"]]
    for probe in ("reach", "discovery", "streaming", "usage", "thinking", "tools", "effort"):
        assert found[probe].verdict == "works"
    # The scripted model knows no bank game, and both servers do pass its thinking on.
    assert {found[p].verdict for p in ("bank", "bank, interrupted")} == {"not complied"}
    assert tomllib.loads(checkup.preset)["presets"] == {live["profile"]: live}

    home.mkdir(exist_ok=True)
    (home / "config.toml").write_text(checkup.preset)
    session = Agent(preset=live["profile"], tools=[get_weather]).session()
    reply = session.send("Paris", anthropic_reasoning_mode="disabled")
    assert (reply.text, reply.reasoning) == ("It is 18 degrees and sunny.", "")
