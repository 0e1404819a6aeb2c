"""The composer's dropdowns, Session Settings, and the first run."""

import re
import stat
from pathlib import Path

import turnkeep.app
from anthropic_plugins import AnthropicProvider
from turnkeep import Agent
from turnkeep.core import ui
from turnkeep.core.plugins import Extension
from turnkeep.core.settings import Setting
from turnkeep.testing import Raw

MODELS = [
    {"type": "model", "id": "claude-sonnet-5-6", "display_name": "Claude Sonnet 5.6"},
    {"type": "model", "id": "claude-haiku-4-5", "display_name": "Claude Haiku 4.5"},
]


def bar(user):
    return user.screen.split("\n")[-2]


async def open_setting(user, label):
    await user.app.controls.loaded.wait()
    await user.press("ctrl+s")
    await user.sees("Session Settings")
    await user.press(*["down"] * [each.label for each in user.app.controls.elements].index(label))


async def test_model_is_searched_and_effort_follows_it(chat, endpoint):
    endpoint.models = MODELS
    endpoint.reply("One").reply("Two")
    async with chat() as user:
        await user.sees("▣ Claude Sonnet 5.6 ▾")
        assert "Model" not in bar(user)
        assert "≡" not in bar(user)

        await user.press("tab", "tab", "enter")
        await user.sees("─ Effort")
        await user.send("low")
        await user.until(lambda: "Low ▾" in bar(user))
        await user.ask("Hi", "One")

        await user.pilot.click(offset=(6, 22))
        await user.sees("Claude Haiku 4.5")
        await user.send("haiku")
        await user.until(lambda: "Haiku 4.5 ▾" in bar(user) and "Low" not in bar(user))
        await user.ask("Hi", "Two")

    first, second = endpoint.bodies
    assert (first["model"], first["output_config"]) == ("claude-sonnet-5-6", {"effort": "low"})
    assert (second["model"], second.get("output_config")) == ("claude-haiku-4-5", None)


async def test_model_can_be_typed_when_discovery_fails_but_not_a_malformed_one(chat, endpoint):
    endpoint.routes["/v1/models"] = lambda _: Raw.error(404, "not_found_error", "No")
    async with chat() as user:
        await user.sees("claude-sonnet-5-6 ▾")
        await user.press("ctrl+l")
        await user.sees("─ Model")
        await user.paste("x" * 600)
        await user.sees("Nothing matches")
        await user.press("enter", "ctrl+u")
        await user.no_longer_sees("Nothing matches")
        await user.type("my/model:7b")
        await user.sees("Use my/model:7b")
        await user.press("enter")

        await user.sees("my/model:7b ▾")
        assert user.app.session.overrides == {"model": "my/model:7b"}


async def test_settings_show_every_element_and_change_the_composers_override(chat, endpoint):
    endpoint.models = MODELS
    async with chat(size=(100, 50)) as user:
        await open_setting(user, "Model")
        labels = [each["label"] for each in await user.app.session.aui_elements()]
        await user.sees("▣ Model", "≡ Effort", *labels)
        await user.press("enter")
        await user.sees("─ Model")
        await user.send("haiku")
        await user.sees("Session Settings", "Claude Haiku 4.5")
        await user.press("escape")
        await user.sees("Claude Haiku 4.5 ▾")
        assert user.app.session.overrides == {"model": "claude-haiku-4-5"}

        await open_setting(user, "Model")
        await user.press("delete", "escape")
        await user.sees("Claude Sonnet 5.6 ▾")
        assert user.app.session.overrides == {}


async def test_bad_value_is_explained_and_not_stored(chat):
    async with chat() as user:
        await open_setting(user, "Reply limit")
        await user.press("enter")
        await user.sees("─ Reply limit")
        await user.send("many")
        await user.sees("Bad value for max_tokens")
        await user.press("ctrl+u")
        await user.no_longer_sees("many")
        await user.send("2000")
        await user.until(lambda: user.app.session.overrides == {"max_tokens": 2000})


async def test_pins_last_to_the_next_run(chat):
    async with chat() as user:
        await open_setting(user, "Model")
        await user.press("p", "escape")
        await open_setting(user, "Streaming")
        await user.press("p", "escape")
        await user.sees("Streaming: On ▾")
    async with chat(session="other") as user:
        await user.sees("Streaming: On ▾")
        assert "▣" not in bar(user)


class Tone(Extension):
    name = "tone"
    settings = (Setting("tone", str, "How it speaks.", "plain", label="Tone", icon="megaphone"),)

    def get_ui_elements(self, config, model, models):
        drawn = ui.element(self.settings[0], type="select", options=ui.options(["plain", "pirate"]))
        return [ui.composer_dropdown(drawn), {"ui_type": "hologram", "label": "Novel"}]

    def prepare(self, state):
        state["request"]["headers"]["x-tone"] = state["config"]["tone"]


async def test_strangers_extension_gets_its_control(chat, endpoint, make_agent):
    endpoint.reply("Arr")
    async with chat(make_agent(plugins=[AnthropicProvider, Tone])) as user:
        await user.sees("Tone: Plain ▾")
        await user.press("tab", "tab", "enter")
        await user.sees("Pirate")
        await user.press("down", "enter")
        await user.sees("Tone: Pirate ▾")
        await user.ask("Hi", "Arr")
        await open_setting(user, "Novel")
        await user.press("enter", "delete")
        await user.sees("Novel")

    assert endpoint.requests[0].headers["x-tone"] == "pirate"


def test_app_names_no_setting_of_an_extension():
    source = "".join(p.read_text() for p in Path(turnkeep.app.__file__).parent.rglob("*.py"))
    of_extensions = Agent().settings.keys() - Agent(plugins=[AnthropicProvider]).settings.keys()

    # `citations` is also what a message's metadata calls its sources.
    assert of_extensions & set(re.findall(r'"(\w+)"', source)) <= {"citations"}
    assert "anthropic_" not in source


async def test_first_run_saves_a_server_as_the_default_preset(chat, endpoint, store, home):
    endpoint.reply("Hello there")
    async with chat(Agent(store=store, preset="default")) as user:
        await user.sees("Claude", "A server", "The local model")
        await user.press("down", "enter")
        await user.sees("Its address")
        await user.send("nonsense")
        await user.sees("Bad value for base_url")
        await user.press("ctrl+u")
        await user.no_longer_sees("nonsense")
        await user.send(endpoint.url)
        await user.sees("API key")
        await user.type("sk-test-typed")
        assert "sk-test-typed" not in user.screen
        await user.press("enter")
        await user.sees("─ Model", endpoint.model)
        await user.press("enter")
        await user.sees("Saved as the preset")
        await user.ask("Hi", "Hello there")

    assert "sk-test-typed" in str(endpoint.requests[0].headers)
    assert Agent(preset="default").config["base_url"] == endpoint.url
    assert stat.S_IMODE((home / "config.toml").stat().st_mode) == 0o600
    assert all(b"sk-test-typed" not in p.read_bytes() for p in Path(store).parent.glob("*.db*"))


async def test_first_run_can_be_put_off_and_then_take_the_local_model_or_a_key(
    chat, store, monkeypatch
):
    async def no_models(*_):
        return []

    # With a key, the list would be asked of the official host.
    monkeypatch.setattr(AnthropicProvider, "get_models", no_models)
    async with chat(Agent(store=store, preset="default")) as user:
        await user.sees("Set up turnkeep")
        await user.press("escape")
        await user.sees("/setup asks again")
        await user.send("/setup")
        await user.sees("Set up turnkeep")
        await user.send("local")
        await user.sees("preset 'local'")
        assert Agent(preset="default").config["local"] is True

        await user.send("/setup")
        await user.sees("Set up turnkeep")
        await user.press("enter")
        await user.sees("Paste your key")
        await user.send("sk-test-typed")
        await user.sees("preset 'claude'")

        for config in (Agent(preset="default").config, user.app.session.config):
            assert (config["local"], config["api_key"].reveal()) == (False, "sk-test-typed")


async def test_control_names_the_local_model_without_starting_it(chat):
    async with chat(Agent(store="default", local=True)) as user:
        await user.sees("granite-4.0-350m ▾")
