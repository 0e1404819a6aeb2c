"""The sentences of the provider specification that no other test proves."""

import ast
import json
import logging
from importlib.metadata import entry_points

import pytest
from support import ROOT, get_weather

import anthropic_plugins as plugins
from turnkeep import Agent, ConfigError, ProviderError
from turnkeep.core.plugins import Extension
from turnkeep.core.registry import installed_plugins
from turnkeep.testing import thinking, tool_use

ON, OFF = {"supported": True}, {"supported": False}
FIVE = "Tools", "Reasoning", "ReasoningControls", "Usage", "PromptCaching"


def keys_of(plugin):
    return {setting.key for setting in plugin.settings}


def element_keys(session):
    return {element["key"] for element in session.ui_elements()}


def spied(hooks):
    """The installed plugins and one more, with these hooks."""
    return [*installed_plugins(), type("Spy", (Extension,), {"name": "spy", **hooks})]


def test_the_provider_and_its_five_extensions_are_registered():
    targets = {point.value for point in entry_points(group="turnkeep.plugins")}

    assert targets >= {f"anthropic_plugins:Anthropic{name}Extension" for name in FIVE}
    assert "anthropic_plugins:AnthropicProvider" in targets
    assert plugins.AnthropicProvider.name == Agent().config["provider"] == "anthropic"


def test_there_is_no_second_http_client():
    clients = {"anthropic", "httpx", "httpx2", "aiohttp", "requests", "urllib3", "http", "socket"}
    package, importers = ROOT / "src" / "anthropic_plugins", set()
    for file in package.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            names = [each.name for each in node.names] if isinstance(node, ast.Import) else []
            names += [node.module or ""] if isinstance(node, ast.ImportFrom) else []
            if clients & {name.partition(".")[0] for name in names}:
                importers.add(file.relative_to(package).parts[0])

    assert importers == {"transport"}


def test_each_setting_has_the_owner_that_the_specification_names():
    provider = keys_of(plugins.AnthropicProvider)
    controls = keys_of(plugins.AnthropicReasoningControlsExtension)
    caching = keys_of(plugins.AnthropicPromptCachingExtension)

    assert provider >= {
        *("auth_mode", "api_key", "base_url", "model", "anthropic_version", "timeout"),
        *("max_retries", "capabilities", "headers", "betas", "beta_headers", "request_options"),
    }
    assert controls >= {"anthropic_reasoning_mode", "anthropic_reasoning_effort"}
    assert caching == {"enable_prompt_caching", "prompt_cache_ttl"}
    assert not provider & {*controls, *caching, "speed"}
    reasoning = plugins.AnthropicReasoningExtension()
    assert (reasoning.settings, reasoning.get_ui_elements(Agent().config, {}, [])) == ((), [])
    with pytest.raises(ConfigError, match="prompt_cache_ttl"):
        Agent(prompt_cache_ttl="2h")


def test_baseline_settings_reach_the_wire(endpoint, make_session):
    endpoint.reply("Ok")
    settings = {"anthropic_version": "2023-06-01", "headers": {"x-team": "blue"}}

    make_session(api_key="sk-fake-given", model="typed-in", **settings).send("Hi")

    [request] = endpoint.requests
    assert (request.path, request.body["model"]) == ("/v1/messages", "typed-in")
    assert request.headers["authorization"] == "Bearer sk-fake-given"
    assert (request.headers["anthropic-version"], request.headers["x-team"]) == (
        "2023-06-01",
        "blue",
    )


def test_the_environment_s_key_is_only_a_fallback(endpoint, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", endpoint.url)
    monkeypatch.setenv("ANTHROPIC_API_KEY", "sk-fake-ambient")
    endpoint.reply("One").reply("Two")

    Agent(api_key="sk-fake-given").session().send("Hi")
    Agent().session().send("Hi")

    sent = [request.headers["authorization"] for request in endpoint.requests]
    assert sent == ["Bearer sk-fake-given", "Bearer sk-fake-ambient"]


def test_capabilities_are_booleans_and_leave_the_baseline_alone(endpoint, make_session):
    endpoint.reply(thinking("Hm"), "Ok")
    off = dict.fromkeys(("streaming", "tools", "reasoning", "usage", "prompt_caching"), False)

    reply = make_session(profile="generic", capabilities=off, tools=[get_weather]).send("Hi")

    assert (reply.reasoning, reply.usage.output_tokens) == ("Hm", 5)
    assert endpoint.bodies[0].keys() == {"model", "max_tokens", "messages", "stream", "tools"}
    with pytest.raises(ConfigError, match="capabilities"):
        Agent(capabilities={"prompt_caching": "1h"})


def test_an_official_descriptor_is_normalized_and_keeps_its_raw_capabilities(endpoint, make_agent):
    capabilities = {
        "image_input": ON,
        "batch": OFF,
        "of_the_future": {"shape": [1, 2]},
        "thinking": ON | {"types": {"enabled": ON, "disabled": ON, "adaptive": OFF}},
        "effort": ON | {"low": ON, "max": OFF},
        "context_management": ON | {"clear_thinking_20251015": ON, "compact_20260112": None},
    }
    plain = {
        "id": "claude-opus-4-5",
        "display_name": "Opus",
        "created_at": "2026-01-01T00:00:00Z",
        "max_input_tokens": 123_000,
        "max_tokens": 4_500,
        "capabilities": capabilities,
    }
    endpoint.models = [plain]

    [model] = make_agent().models()

    assert model.items() >= plain.items()
    assert ("images" in model["tags"], "batch" in model["tags"]) == (True, False)
    assert (
        model["anthropic_reasoning_controls"].items()
        >= {
            "thinking_types": ["disabled", "enabled"],
            "effort_levels": ["low"],
            "interleaving_beta": True,
            "context_management": ["clear_thinking_20251015"],
        }.items()
    )
    assert {r.path.partition("?")[0] for r in endpoint.other_requests} == {"/v1/models"}


def test_published_capabilities_switch_an_extension_on_and_missing_ones_do_not(
    endpoint, make_agent
):
    published = {"id": "published", "capabilities": {"effort": ON | {"low": ON}}}
    endpoint.models = [published, {"id": "claude-opus-5", "object": "model"}]
    endpoint.reply("One").reply("Two")
    agent, has_effort = make_agent(profile="generic", anthropic_reasoning_effort="low"), []

    for model in endpoint.models:
        session = agent.derive(model=model["id"]).session()
        session.send("Hi")
        has_effort.append("anthropic_reasoning_effort" in element_keys(session))

    assert has_effort == ["output_config" in body for body in endpoint.bodies] == [True, False]


def test_both_forms_of_the_model_control_are_one_ordinary_setting(endpoint, session):
    endpoint.reply("Ok")
    drawn = session.ui_elements()
    [model] = [each for each in drawn if each["key"] == "model"]

    session.configure(**{model["key"]: "claude-opus-5"})
    session.send("Hi")

    assert {each["ui_type"] for each in drawn} == {"config"}
    assert not model["rich_ui"].keys() & {"key", "action"}
    assert (model["rich_ui"]["searchable"], model["custom_value"]["enabled"]) == (True, True)
    assert "{value}" in model["custom_value"]["option_label"]
    assert (session.overrides, endpoint.bodies[0]["model"]) == (
        {"model": "claude-opus-5"},
        "claude-opus-5",
    )


def test_state_is_plain_is_shared_in_order_and_keeps_unknown_keys(endpoint, make_session):
    seen = []

    def prepare(_, state):
        request = state["request"]
        seen.append(json.loads(json.dumps([request, state["accumulator"], state["capabilities"]])))
        assert (state["config"]["timeout"], state["raw_usage"]) == (request["timeout"], None)
        state["accumulator"]["mine"] = state["accumulator"]["_metadata"]["mine"] = 1
        request["payload"]["metadata"] = {"user_id": "the extension's"}

    def finalize(_, state):
        assert (state["accumulator"]["mine"], state["raw_usage"]["output_tokens"]) == (1, 5)
        assert session.native_messages[-1]["role"] == "user"  # Not stored until this is done.

    def from_native(_, native, message):
        message["metadata"]["mine"] = native["_metadata"].get("mine")

    session = make_session(
        plugins=spied({"prepare": prepare, "finalize": finalize, "from_native": from_native}),
        request_options={"metadata": {"user_id": "raw"}},
    )
    endpoint.reply("Ok")

    reply = session.send("Hi")

    [(request, accumulator, capabilities)] = seen
    assert request["url"] == f"{endpoint.url}/v1/messages"
    assert request["payload"]["messages"] == endpoint.bodies[0]["messages"]
    assert (accumulator["role"], accumulator["content"]) == ("assistant", [])
    assert capabilities["tools"] is True
    assert endpoint.bodies[0]["metadata"] == {"user_id": "raw"}
    assert reply.messages[-1]["metadata"]["mine"] == 1


def test_history_holds_plain_data_and_one_message_for_each_reply(endpoint, make_session, streaming):
    call = tool_use("get_weather", {"city": "Lima"})
    endpoint.reply(thinking("Hm"), "Checking.", call, delta_size=2).reply("Mild.")
    session = make_session(tools=[get_weather], streaming=streaming)

    list(session.stream("Hi"))

    native = session.native_messages
    assert json.loads(stored := json.dumps(native)) == native
    assert [message["role"] for message in native] == ["user", "assistant", "user", "assistant"]
    assert native[1]["content"][2] == call
    assert not any(word in stored for word in ("_delta", "partial_json", "content_block"))


def test_an_error_is_whole_for_hooks_logs_and_callers_and_asks_for_no_login(
    endpoint, make_session, caplog
):
    hooked = []
    plugins = spied({"recover": lambda _, state, error: hooked.append(error.to_dict())})
    endpoint.fail(401, "authentication_error", "Expired")

    with caplog.at_level(logging.INFO, "turnkeep"), pytest.raises(ProviderError) as caught:
        make_session(plugins=plugins).send("Hi")

    logged = [record.error for record in caplog.records if hasattr(record, "error")]
    assert hooked == logged == [caught.value.to_dict()]
    assert hooked[0] | {"message": ""} == {
        "category": "authentication",
        "message": "",
        "retryable": False,
        "status": 401,
        "provider_request_id": "req_1",
    }
