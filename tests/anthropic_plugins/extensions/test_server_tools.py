"""Server tools: what is declared, what is shown, and that history stays sendable."""

import json
import logging
import os
import traceback
from pathlib import Path
from typing import TypedDict

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import (
    assert_append_only,
    get_weather,
    needs_recordings,
    recorded_exchanges,
    types_in,
    within_rounds,
)

from turnkeep import Agent, ConfigError, ProviderError
from turnkeep.testing import Raw, Script, ScriptedEndpoint, thinking, tool_use

SWITCHES = ("web_search", "web_fetch", "code_execution", "tool_search")
MCP_BETA = "mcp-client-2025-11-20"
WIKI = "https://wiki.example/mcp"  # Only ever named to the scripted server.
TOKEN = "mcp-token-not-a-real-one"


def server_call(name="web_search", **arguments):
    call_id = f"srvtoolu_{os.urandom(6).hex()}"
    return {"type": "server_tool_use", "id": call_id, "name": name, "input": arguments}


def result_of(call, content=()):
    kind = "mcp" if call["type"] == "mcp_tool_use" else call["name"]
    return {"type": f"{kind}_tool_result", "tool_use_id": call["id"], "content": content}


def search():
    call = server_call(query="news")
    return call, result_of(call, [{"type": "web_search_result", "url": "u", "title": "t"}])


def mcp_call():
    return server_call("ask") | {"type": "mcp_tool_use", "server_name": "wiki"}


def in_container(name):
    return {"container": {"id": name, "expires_at": "2020-01-01T00:00:00Z"}}


def notices(events, kind="server_tool"):
    return [event for event in events if event.type == "notice" and event.kind == kind]


def tool_names(body):
    return [tool.get("name") or tool["mcp_server_name"] for tool in body.get("tools", ())]


# Declaring


def test_nothing_is_sent_or_stored_by_default(endpoint, session):
    endpoint.reply("Hi.")

    session.send("Go.")

    assert endpoint.bodies[0].keys().isdisjoint({"tools", "mcp_servers", "container"})
    assert "server_tools" not in session.native_messages[-1]["_metadata"]


def test_options_reach_the_definition_and_outlive_the_switch(endpoint, make_session):
    options = {"type": "web_search_20260318", "allowed_domains": ["python.org"], "max_uses": 2}
    session = make_session(server_tool_options={"web_search": options}, tools=[get_weather])
    endpoint.reply("Off.").reply("On.")

    session.send("Go.")
    session.send("Go.", web_search=True)

    assert tool_names(endpoint.bodies[0]) == ["get_weather"]
    assert endpoint.bodies[1]["tools"][1] == {"name": "web_search", **options}


def test_tool_search_never_hides_the_tool_for_structured_output(endpoint, make_session):
    endpoint.reply(tool_use("final_answer", {"x": 1}))
    session = make_session(tool_search=True, capabilities={"structured_outputs": False})

    session.send("Go.", output=TypedDict("Point", {"x": int}))

    assert tool_names(endpoint.bodies[0])[0] == "final_answer"
    assert "defer_loading" not in endpoint.bodies[0]["tools"][0]


def test_a_request_for_a_summary_is_offered_no_server_tool(endpoint, make_session):
    session = make_session(web_search=True, mcp_connectors={"wiki": WIKI})
    endpoint.reply(*search(), "Found.").reply("A summary.").reply("More.")
    session.send("News?")

    session.compact()
    session.send("And?")

    assert [tool_names(body) for body in endpoint.bodies[1:]] == [[], ["web_search", "wiki"]]


def test_tool_choice_none_holds_for_server_tools_too(endpoint, make_session):
    endpoint.reply("Hi.")

    make_session(web_search=True, tool_choice="none").send("Go.")

    assert endpoint.bodies[0]["tool_choice"] == {"type": "none"}


def test_tool_search_defers_all_but_the_always_loaded(endpoint, make_session):
    def get_time() -> str:
        """The time."""

    endpoint.reply("Hi.")
    make_session(
        tools=[get_weather, get_time],
        tool_search=True,
        server_tool_options={"tool_search": {"always_loaded": ["get_time"]}},
        mcp_connectors={"wiki": WIKI},
    ).send("Go.")

    tools = dict(zip(tool_names(endpoint.bodies[0]), endpoint.bodies[0]["tools"], strict=True))
    assert [name for name, tool in tools.items() if tool.get("defer_loading")] == ["get_weather"]
    assert tools["wiki"]["default_config"] == {"defer_loading": True}
    assert tools["tool_search_tool_bm25"].keys() == {"type", "name"}


@pytest.mark.parametrize(
    "on", [*({key: True} for key in SWITCHES), {"mcp_connectors": {"w": WIKI}}]
)
def test_an_endpoint_without_the_tool_is_an_error_before_any_request(endpoint, make_session, on):
    session = make_session(profile="generic", **on)

    with pytest.raises(ConfigError, match=f"{next(iter(on))} is on, but") as caught:
        session.send("Go.")

    assert (endpoint.requests, session.messages) == ([], [])
    endpoint.reply("Hi.")
    advised = json.loads(str(caught.value).partition("capabilities=")[2].rstrip("."))
    assert session.send("Go.", capabilities=advised).text == "Hi."


@pytest.mark.parametrize(
    "listed", [{"supported": False}, {"supported": True, "web_search": {"supported": False}}]
)
def test_discovery_can_rule_a_tool_out(endpoint, make_session, listed):
    endpoint.models = [{"id": endpoint.model, "capabilities": {"server_tools": listed}}]
    session = make_session()

    assert "web_search" not in [each["key"] for each in session.ui_elements()]
    with pytest.raises(ConfigError, match="does not offer it"):
        session.send("Go.", web_search=True)


@pytest.mark.parametrize(
    ("given_settings", "keys"),
    [
        ({}, SWITCHES),
        ({"profile": "generic"}, ()),
        ({"profile": "generic", "web_fetch": True}, ["web_fetch"]),
    ],
)
def test_toggles_show_what_is_offered_and_what_is_on(make_session, given_settings, keys):
    elements = [e for e in make_session(**given_settings).ui_elements() if e["key"] in SWITCHES]

    assert [(each["key"], each["type"]) for each in elements] == [(key, "toggle") for key in keys]


def test_a_local_tool_of_the_same_name_is_an_error(make_session):
    def web_search(query: str) -> str:
        """Mine."""

    with pytest.raises(ConfigError, match="name of the server tool web_search"):
        make_session(tools=[web_search], web_search=True).send("Go.")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"websearch": {}}, "Did you mean 'web_search'"),
        ({"web_search": {"allowed_domains": ["a"], "blocked_domains": ["b"]}}, "not both"),
        ({"web_search": {"allowed_domains": "python.org"}}, "a list of names"),
        ({"web_search": {"type": "bash_20250124"}}, "one of its versions"),
        ({"web_fetch": {"name": "mine"}}, "cannot be set"),
    ],
)
def test_a_bad_option_is_named(make_agent, options, words):
    with pytest.raises(ConfigError, match=words):
        make_agent(server_tool_options=options)


# Running


def test_a_paused_reply_goes_back_unchanged_and_nothing_runs_here(
    endpoint, make_session, streaming
):
    call, result = search()
    endpoint.reply("Looking. ", call, stop_reason="pause_turn").reply(result, "Found.")

    events = list(make_session(web_search=True, streaming=streaming).stream("News?"))

    assert endpoint.bodies[1]["messages"][-1]["content"][-1] == call
    assert_append_only(endpoint.bodies)
    assert [each.text for each in notices(events)] == ["Searching the web: news", "Found 1 page"]
    assert {event.type for event in within_rounds(events)} == {"text", "notice", "done"}
    assert events[-1].reply.text == "Looking. Found."


def test_endless_pausing_is_bounded(endpoint, make_session):
    endpoint.responder = lambda _: Script([server_call()], stop_reason="pause_turn")

    make_session(web_search=True, max_rounds=3).send("News?")

    assert len(endpoint.requests) == 3


@pytest.mark.parametrize("content", [None, "text", 7, [1], {"content": 3, "tool_references": [0]}])
def test_a_result_of_an_unforeseen_shape_is_kept_and_shown(endpoint, make_session, content):
    call = server_call("new_thing", command="\x1b[2J\ud83d")
    endpoint.reply(call | {"name": "bash_code_execution"}, result_of(call, content), "Done.")

    events = list(make_session(code_execution=True).stream("Go."))

    assert [each.text.isprintable() for each in notices(events)] == [True, True]
    [shown] = events[-1].reply.messages[-1]["metadata"]["server_calls"]
    assert (shown["id"], shown["is_error"]) == (call["id"], False)


def test_the_container_is_reused_after_a_restart_while_code_execution_is_on(endpoint, make_session):
    endpoint.reply("One.", fields=in_container("c1")).reply("Two.").reply("Three.").reply("Four.")

    for is_on in (True, True, True, False):
        make_session(code_execution=is_on).send("Go.")

    assert [body.get("container") for body in endpoint.bodies] == [None, "c1", "c1", None]


@pytest.mark.parametrize(
    "error",
    [(400, "invalid_request_error", "Container c1 has expired"), (500, "api_error", "Oops")],
)
def test_a_container_that_is_gone_does_not_block_the_session(endpoint, make_session, error):
    endpoint.reply("One.", fields=in_container("c1")).fail(*error).reply("Two.")
    endpoint.reply("Three.", fields=in_container("c2")).reply("Four.")
    session = make_session(code_execution=True, max_retries=0)

    session.send("Go.")
    events = list(session.stream("Go."))
    make_session(code_execution=True).send("Go.")
    session.send("Go.")

    assert [body.get("container") for body in endpoint.bodies] == [None, "c1", None, None, "c2"]
    assert "container is gone" in notices(events, "recovery")[0].text


def test_an_outage_does_not_cost_the_container(endpoint, make_session):
    endpoint.reply("One.", fields=in_container("c1")).fail(500).fail(500).reply("Two.")
    session = make_session(code_execution=True, max_retries=0)
    session.send("Go.")

    with pytest.raises(ProviderError):
        session.send("Go.")
    session.send("Go.")

    assert endpoint.bodies[-1]["container"] == "c1"


# Switching


def test_a_switch_drops_void_thinking_once_and_without_a_refused_request(endpoint, make_session):
    endpoint.responder = lambda _: Script([thinking(os.urandom(4).hex()), "Done."])

    turns = [list(make_session(web_search=on).stream("Go.")) for on in (False, True, True, False)]

    assert [types_in(body).count("thinking") for body in endpoint.bodies] == [0, 0, 1, 0]
    assert [len(notices(events, "recovery")) for events in turns] == [0, 1, 0, 1]
    assert_append_only(endpoint.bodies[1:3])
    assert sum("reasoning" in m["metadata"] for m in make_session().messages) == 4


def test_thinking_stays_where_signatures_do_not_cover_the_tools(endpoint, make_session):
    endpoint.reply(thinking("Hm."), "One.").reply("Two.")
    session = make_session(model="claude-opus-4-8")

    session.send("Go.")
    session.send("Go.", web_search=True)

    assert "thinking" in types_in(endpoint.bodies[1])


def test_an_open_call_keeps_its_tool_until_it_ends(endpoint, make_session):
    call, result = search()
    endpoint.reply(thinking("Hm."), call, tool_use("get_weather", {"city": "Rome"}))
    endpoint.reply(result, "Done.").reply("Bye.")
    make_session(tools=[get_weather], web_search=True, max_rounds=1).send("Go.")

    session = make_session(tools=[get_weather])
    session.resume()
    session.send("Thanks.")

    assert_append_only(endpoint.bodies[:2])
    marks = [m["_metadata"].get("open_server_calls") for m in session.native_messages[1::2]]
    assert marks == [True, None, None]  # No summary may begin between a call and its result.
    assert tool_names(endpoint.bodies[2]) == ["get_weather"]


def test_work_that_the_endpoint_refuses_is_left_out_in_one_step(endpoint, make_session):
    session = make_session(web_search=True)
    for _ in range(6):
        endpoint.reply(*search(), "Found.")
        session.send("News?")
    endpoint.fail(
        400, "invalid_request_error", "messages.1: Input tag 'server_tool_use' is unknown"
    )
    endpoint.reply("Fine.").reply("Still.")

    session.send("Go.", web_search=False)
    session.send("Go.", web_search=False)

    assert [set(types_in(body)) for body in endpoint.bodies[-2:]] == [{"text"}, {"text"}]
    assert session.native_messages[1]["content"][0]["type"] == "server_tool_use"


STEP = st.fixed_dictionaries(
    {
        "web_search": st.booleans(),
        "tool_search": st.booleans(),
        "mcp_connectors": st.sampled_from([{}, {"wiki": WIKI}]),
        "model": st.sampled_from(["claude-sonnet-5-6", "claude-opus-5-5", "claude-opus-4-8"]),
    }
)


@settings(max_examples=25)
@given(st.lists(st.tuples(STEP, st.booleans(), st.booleans()), min_size=2, max_size=7))
@example([({"web_search": True}, True, True), ({}, False, False), ({}, False, True)])
def test_no_order_of_switches_models_and_pauses_gets_a_request_refused(steps):
    with ScriptedEndpoint() as endpoint, Agent(tools=[get_weather], **endpoint.config) as agent:
        session = agent.session()
        for step, pauses, thinks in steps:
            blocks = [thinking(os.urandom(4).hex())] if thinks else []
            call = mcp_call() if step.get("mcp_connectors") else server_call()
            if not (step.get("mcp_connectors") or step.get("web_search")):
                endpoint.reply(*blocks, "Done.")
            elif pauses:
                endpoint.reply(*blocks, call, stop_reason="pause_turn")
            else:
                endpoint.reply(*blocks, call, result_of(call), "Done.")
            session.send("Go.", max_rounds=1, **step)

        assert endpoint.refusals == []


# The MCP connector


def test_connectors_are_sent_in_one_order_with_their_allowed_tools(endpoint, make_session):
    connectors = {"wiki": {"url": WIKI, "tools": ["b", "a"]}, "docs": "https://docs.example/mcp"}
    endpoint.reply("One.").reply("Two.")

    make_session(mcp_connectors=connectors).send("Go.")
    make_session(mcp_connectors=dict(reversed(connectors.items()))).send("Go.")

    assert_append_only(endpoint.bodies)
    assert endpoint.bodies[0]["tools"][1] == {
        "type": "mcp_toolset",
        "mcp_server_name": "wiki",
        "default_config": {"enabled": False},
        "configs": {"a": {"enabled": True}, "b": {"enabled": True}},
    }


def test_mcp_blocks_keep_their_beta_once_the_connector_is_gone(endpoint, make_session):
    call = mcp_call()
    endpoint.reply(call, result_of(call), "Done.").reply("Bye.").reply("Later.")

    make_session(mcp_connectors={"wiki": WIKI}).send("Go.")
    make_session().send("Thanks.")
    make_session(betas=["mcp-client-2026-09-15"]).send("Thanks.")

    sent = [request.headers["anthropic-beta"] for request in endpoint.requests]
    assert sent == [MCP_BETA, MCP_BETA, "mcp-client-2026-09-15"]
    assert "mcp_tool_use" in types_in(endpoint.bodies[1])
    assert endpoint.bodies[1].keys().isdisjoint({"mcp_servers", "tools"})


def test_a_removed_connector_is_never_called_again(endpoint, make_session):
    endpoint.reply(mcp_call(), stop_reason="pause_turn").reply("Fine.")
    make_session(mcp_connectors={"wiki": WIKI}, max_rounds=1).send("Go.")
    session = make_session()

    with pytest.raises(ConfigError, match="needs the MCP connector wiki"):
        session.resume()

    assert session.send("Never mind.").text == "Fine."
    assert "mcp_servers" not in endpoint.bodies[1]


@pytest.mark.parametrize("source", ["environment", "argument"])
def test_a_token_is_sent_and_never_stored_logged_or_shown(
    endpoint, make_agent, store, monkeypatch, caplog, source
):
    caplog.set_level(logging.DEBUG)
    if source == "environment":
        monkeypatch.setenv("WIKI_TOKEN", f"{TOKEN}\r\n")
    agent = make_agent(mcp_tokens={WIKI: TOKEN} if source == "argument" else None)
    session = agent.session("test")
    session.configure(mcp_connectors={"wiki": {"url": WIKI, "token_env": "WIKI_TOKEN"}})
    endpoint.reply("Hi.").fail(400, "invalid_request_error", f"wiki refused Bearer {TOKEN}")

    session.send("Go.")
    with pytest.raises(ProviderError, match=r"Bearer \[redacted\]") as caught:
        session.send("Again.")

    assert endpoint.bodies[0]["mcp_servers"][0]["authorization_token"] == TOKEN
    shown = traceback.format_exception(caught.value), session.config, session.all_messages()
    assert TOKEN not in f"{shown}{caplog.text}"
    files = list(Path(store).parent.glob("sessions.db*"))
    assert files and not any(TOKEN.encode() in file.read_bytes() for file in files)
    with pytest.raises(ConfigError, match="never stores"):
        session.configure(mcp_tokens={WIKI: TOKEN})


def test_a_token_is_in_no_frames_variables(endpoint, make_session):
    endpoint.fail(403, "permission_error")

    with pytest.raises(ProviderError) as caught:
        make_session(mcp_connectors={"wiki": WIKI}, mcp_tokens={WIKI: TOKEN}).send("Go.")

    report = traceback.TracebackException.from_exception(caught.value, capture_locals=True)
    assert [frame.name for frame in report.stack if TOKEN in str(frame.locals)] == []


def test_a_token_goes_to_no_other_server_and_through_no_other_endpoint(endpoint, make_session):
    session = make_session(mcp_connectors={"wiki": WIKI}, mcp_tokens={WIKI: TOKEN})
    endpoint.reply("One.")

    session.send("Go.", mcp_connectors={"wiki": "https://other.example/mcp"})
    with ScriptedEndpoint() as other:
        other.reply("Two.")
        session.send("Go.", **other.config, mcp_connectors={"wiki": WIKI})

    assert not any(TOKEN.encode() in each.data for each in (*endpoint.requests, *other.requests))


def test_connectors_that_share_a_url_do_not_share_a_token(endpoint, make_session, monkeypatch):
    monkeypatch.setenv("HOME_TOKEN", "token-of-home")
    monkeypatch.setenv("WORK_TOKEN", "token-of-work")
    accounts = {n: {"url": WIKI, "token_env": f"{n.upper()}_TOKEN"} for n in ("home", "work")}
    endpoint.reply("Hi.")

    make_session(mcp_connectors={**accounts, "guest": WIKI}).send("Go.")

    sent = {s["name"]: s.get("authorization_token") for s in endpoint.bodies[0]["mcp_servers"]}
    assert sent == {"home": "token-of-home", "work": "token-of-work", "guest": None}


def test_a_token_variable_that_is_not_set_is_named(make_session):
    session = make_session(mcp_connectors={"wiki": {"url": WIKI, "token_env": "NO_SUCH_TOKEN"}})

    with pytest.raises(ConfigError, match="NO_SUCH_TOKEN, which is not set"):
        session.send("Go.")


@pytest.mark.parametrize(
    ("connector", "words"),
    [
        ({"url": WIKI, "authorization_token": TOKEN}, "would be stored"),
        ({"url": WIKI, "token_env": TOKEN}, "not the token itself"),
        (f"{WIKI}?api_key={TOKEN}", "holds a credential"),
        (f"https://me:{TOKEN}@wiki.example", "holds a credential"),
        ("wiki.example/mcp", "https://"),
        ({"command": "npx"}, "command"),
    ],
)
def test_a_bad_connector_is_refused_without_repeating_its_token(make_agent, connector, words):
    with pytest.raises(ConfigError, match=words) as caught:
        make_agent(mcp_connectors={"wiki": connector})

    assert TOKEN not in str(caught.value)


@needs_recordings
class TestRecordings:
    @pytest.fixture(scope="class")
    @staticmethod
    def recorded():
        return {name.partition("/")[2]: exchange for name, exchange in recorded_exchanges()}

    @pytest.fixture
    def replay(self, endpoint, make_agent, recorded):
        """One turn for each recorded reply. Gives the last one's events and metadata."""
        endpoint.checks = False  # The signatures are the real API's.

        def play(*names, **options):
            session = make_agent(max_rounds=1, **options).session()
            for name in names:
                response = recorded[name]["response"]
                endpoint.play(Raw(response["body"], 200, response["content_type"]))
                events = list(session.stream("Go."))
            replies = [m for m in events[-1].reply.messages if m["role"] == "assistant"]
            return notices(events), replies[-1]["metadata"]

        return play

    @pytest.mark.parametrize(
        ("name", "key", "first_words"),
        [
            ("test_anthropic_search_panel#0", "web_search", "Searching the web: "),
            ("test_anthropic_fetch_panel#0", "web_fetch", "Reading: https://rvest"),
            ("test_anthropic_code_execution_tool_stream#0", "code_execution", "Running: "),
            ("test_anthropic_native_tool_search#0", "tool_search", "Looking for tools: exch"),
        ],
    )
    def test_a_tool_is_declared_as_the_api_took_it(
        self, endpoint, replay, recorded, name, key, first_words
    ):
        taken = recorded[name]["request"]["body"]

        told, shown = replay(name, model=taken["model"], **{key: True})

        assert endpoint.bodies[0]["tools"] == [t for t in taken["tools"] if "input_schema" not in t]
        assert told[0].text.startswith(first_words)
        assert [each.details["status"] for each in told[:2]] == ["started", "ended"]
        assert shown["server_calls"][0] | {"status": "ended"} == told[0].details | told[1].details

    def test_another_version_brings_its_own_name(self, endpoint, replay, recorded):
        name = "test_anthropic_native_tool_search_regex_strategy#0"
        taken = recorded[name]["request"]["body"]["tools"][-1]

        replay(name, tool_search=True, server_tool_options={"tool_search": {"type": taken["type"]}})

        assert endpoint.bodies[0]["tools"] == [taken]

    def test_a_search_gives_its_sources(self, replay):
        told, shown = replay("32da0815-2270-4d29-87be-3b5b63ab42e2#0", web_search=True)

        [call] = shown["server_calls"]
        assert call["input"] == {"query": "San Francisco weather today"}
        assert call["sources"][0]["title"] == "San Francisco, CA Weather Forecast | AccuWeather"
        assert told[1].text == f"Found {len(call['sources'])} pages"

    def test_a_deferred_tool_is_marked_as_the_api_took_it(self, endpoint, replay, recorded):
        name = "test_anthropic_native_tool_search#0"

        _, shown = replay(name, tool_search=True, tools=[get_weather])

        taken = [t for t in recorded[name]["request"]["body"]["tools"] if t.get("defer_loading")]
        assert endpoint.bodies[0]["tools"][0].keys() == taken[0].keys() - {"type"}
        assert shown["server_calls"][0]["tools"] == ["get_exchange_rate", "mortgage_calculator"]

    def test_the_container_goes_back_as_the_api_took_it(self, endpoint, replay, recorded):
        names = [f"test_anthropic_code_execution_tool_container_reuse#{n}" for n in (0, 1)]

        _, shown = replay(*names, code_execution=True)

        ours, taken = endpoint.bodies[1], recorded[names[1]]["request"]["body"]
        assert ours["container"] == taken["container"] == shown["container"]
        assert (ours["tools"], types_in(ours)) == (taken["tools"], types_in(taken))

    def test_files_that_code_made_are_listed(self, replay):
        told, shown = replay("anthropic-code-execution-20250825.2.chunks#0", code_execution=True)

        assert "file_011CUJb81H3UdPo5KVkmq3Ez" in shown["generated_files"]
        assert any(each.text.startswith("Made ") for each in told)

    def test_a_failed_tool_is_shown_and_is_no_error_of_the_turn(self, replay):
        told, shown = replay("anthropic-web-fetch-tool.error#0", web_fetch=True)

        assert told[1].text == "web_fetch failed: unavailable"
        assert shown["server_calls"][0]["error"] == "unavailable"

    def test_a_connector_is_sent_as_the_api_took_it(self, endpoint, replay, recorded):
        names = [f"test_anthropic_mcp_servers#{n}" for n in (0, 1)]
        taken = recorded[names[1]]["request"]["body"]
        [server] = taken["mcp_servers"]

        told, _ = replay(*names, mcp_connectors={server["name"]: server["url"]})

        assert endpoint.bodies[1]["mcp_servers"] == [server]
        assert types_in(endpoint.bodies[1]) == types_in(taken)
        assert told[0].text == "Calling ask_question on deepwiki"

    def test_each_recorded_server_block_is_told_of_once(self, replay, recorded):
        names = [n for n, each in recorded.items() if "_tool_result" in each["response"]["body"]]
        for name in names:
            told, shown = replay(name)
            calls = shown["server_calls"]
            assert len(told) == sum(("name" in c) + ("is_error" in c) for c in calls), name
        assert len(names) > 70
