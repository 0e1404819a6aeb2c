import pytest
from relay_provider import RelayEndpoint, RelayProvider

from turnkeep import Agent
from turnkeep.core.plugins import Extension
from turnkeep.core.registry import Registry, installed_plugins
from turnkeep.testing.contract import ProviderContract

PLUGINS = [*installed_plugins(), RelayProvider]


@pytest.fixture
def relay():
    with RelayEndpoint() as running:
        yield running


class TestAnthropic(ProviderContract):
    plugins = PLUGINS

    @pytest.fixture
    def other(self, relay):
        return relay


class TestProviderWrittenFromTheManual(ProviderContract):
    plugins = PLUGINS

    @pytest.fixture
    def endpoint(self, relay):
        return relay


def test_another_provider_is_never_handed_anthropics_key(relay, store, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "sk-ant-not-for-others")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", relay.url)
    relay.reply("Hello")
    settings = {key: value for key, value in relay.config.items() if key != "api_key"}

    with Agent(store=store, plugins=PLUGINS, **settings) as agent:
        agent.session().send("Hi")

    assert relay.requests[0].headers["x-api-key"] == ""


def test_anthropics_extensions_do_not_run_on_another_provider(relay, store, monkeypatch):
    hooks = [
        name for name in dir(Extension) if callable(getattr(Extension, name)) and name[0] != "_"
    ]
    ran = []
    for extension in Registry().extensions_of["anthropic"]:
        for hook in hooks:
            monkeypatch.setattr(type(extension), hook, lambda *_, hook=hook: ran.append(hook))
    monkeypatch.setattr("turnkeep.core.registry.installed_plugins", lambda: PLUGINS)
    relay.reply("Hello")

    with Agent(store=store, **relay.config) as agent:
        session = agent.session()
        assert session.send("Hi").usage.output_tokens == session.usage.output_tokens == 5
        session.ui_elements()

    assert "prepare" in hooks and ran == []
