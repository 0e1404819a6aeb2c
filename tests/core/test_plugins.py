from importlib.metadata import EntryPoint
from typing import Literal

import pytest
from support import get_weather

from anthropic_plugins import AnthropicProvider
from turnkeep import Agent, ConfigError
from turnkeep.core import registry, ui
from turnkeep.core.plugins import Extension
from turnkeep.core.settings import Setting
from turnkeep.testing import thinking, tool_use


def test_provider_works_with_no_extension_at_all(endpoint, make_session, streaming):
    session = make_session(plugins=[AnthropicProvider], tools=[get_weather], streaming=streaming)
    endpoint.reply(thinking("Hm"), "Hello", tool_use("unasked")).reply("Again")

    reply = session.send("Hi")

    assert (reply.text, reply.reasoning, reply.usage.output_tokens) == ("Hello", "", None)
    assert "tools" not in endpoint.bodies[0]
    assert session.send("More").text == "Again"


class Marker(Extension):
    def prepare(self, state):
        state["request"]["headers"][self.name] = "on"


class Second(Marker):
    name, required_tags = "x-second", frozenset({"first"})


class First(Marker):
    name, required_tags, tags = "x-first", frozenset({"novel"}), frozenset({"first"})


def test_tags_decide_which_extensions_are_active(endpoint, make_session):
    session = make_session(plugins=[AnthropicProvider, Second, First])
    endpoint.reply("Off").reply("On")

    session.send("Hi")
    session.send("Hi", capabilities={"novel": True})

    active = [request.headers.keys() & {"x-first", "x-second"} for request in endpoint.requests]
    assert active == [set(), {"x-first", "x-second"}]


def test_entry_point_that_names_no_plugin_is_left_out(monkeypatch):
    points = [EntryPoint("stray", "json", "turnkeep.plugins")]
    monkeypatch.setattr(registry, "entry_points", lambda group: points)

    assert registry.installed_plugins.__wrapped__() == ()


@pytest.mark.parametrize("choice", ["HD", 1080])
def test_choice_that_is_no_lower_case_word_can_be_typed_drawn_and_named(choice):
    setting = Setting("quality", Literal[choice], "How sharp.", label="Quality")

    assert setting.parse(str(choice)) == ui.element(setting)["options"][0]["value"] == choice
    with pytest.raises(ConfigError, match=f"not one of {choice}"):
        setting.check("blurry")


def test_hook_that_would_never_run_is_refused():
    class Guard(Extension):
        name = "guard"

        async def prepare(self, state):
            raise ConfigError("Blocked")

    with pytest.raises(ConfigError, match=r"Guard\.prepare would never run"):
        Agent(plugins=[*registry.installed_plugins(), Guard])
