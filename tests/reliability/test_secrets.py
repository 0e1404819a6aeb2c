"""Promise 6: a credential goes to its own endpoint alone, and shows nowhere."""

import json
import logging
import os
from urllib.parse import quote

import pytest
from reliability.leaks import KEY, as_error_trackers_see, files_under, holding, on_the_wire
from support import results_in, run_turnkeep

from turnkeep import Agent, ConfigError, ProviderError, Tool
from turnkeep.testing import Raw, Script, ScriptedEndpoint, tool_use
from turnkeep.testing.script import frame

AMBIENT = "sk-ant-api03-ambient-9876543210fedcbaQRS"
SSE = "text/event-stream"


@pytest.fixture
def other():
    """Somebody else's server, which answers whatever it is asked."""
    with ScriptedEndpoint(checks=False) as server:
        server.responder = lambda _: Script(["From elsewhere"])
        yield server


def authorizations(server):
    requests = server.requests + server.other_requests
    assert server.requests and server.other_requests
    return {each.headers.get("authorization") for each in requests}


# What the environment holds


@pytest.mark.parametrize("key", [KEY, None, ""], ids=["own key", "no key", "empty key"])
@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("ANTHROPIC_API_KEY", AMBIENT),
        ("ANTHROPIC_AUTH_TOKEN", AMBIENT),
        ("ANTHROPIC_CUSTOM_HEADERS", f"Authorization: Bearer {AMBIENT}"),
        ("ANTHROPIC_CUSTOM_HEADERS", f"authorization: {AMBIENT}\r\nX-API-KEY : {AMBIENT}"),
        ("ANTHROPIC_CUSTOM_HEADERS", f"X-Team: {AMBIENT}\nanthropic-version: {AMBIENT}"),
    ],
)
def test_only_the_endpoints_own_credential_is_sent_discovery_included(
    other, monkeypatch, variable, value, key
):
    monkeypatch.setenv(variable, value)

    Agent(base_url=other.url, api_key=key, model="m").session().send("Hi")

    assert holding(AMBIENT, on_the_wire(other)) == []
    assert authorizations(other) == {f"Bearer {key}" if key else None}


def test_ambient_key_follows_the_ambient_url_and_no_other(endpoint, other, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", AMBIENT)
    monkeypatch.setenv("ANTHROPIC_BASE_URL", endpoint.url)
    session = Agent(model=endpoint.model).session()
    endpoint.reply("Hello")

    session.send("Hi")
    session.send("Hi", base_url=other.url)

    assert (authorizations(endpoint), authorizations(other)) == ({f"Bearer {AMBIENT}"}, {None})


@pytest.mark.parametrize("variable", ["HTTP_PROXY", "http_proxy", "ALL_PROXY"])
async def test_proxy_does_not_capture_loopback(endpoint, other, make_agent, monkeypatch, variable):
    monkeypatch.setenv(variable, other.url)  # The test's own loop makes its pool after this.
    endpoint.reply("Direct")

    assert (await make_agent().session().asend("Hi")).text == "Direct"
    assert on_the_wire(other) == []


@pytest.mark.parametrize("status", [301, 302, 307, 308])
def test_redirect_is_not_followed(endpoint, other, make_agent, status):
    endpoint.routes["/v1/models"] = lambda _: Raw("", status, headers={"location": other.url})
    endpoint.play(Raw("", status, headers={"location": f"{other.url}/v1/messages"}))

    with pytest.raises(ProviderError, match="Redirects are not followed"):
        make_agent().session().send("Hi")

    assert on_the_wire(other) == []


# A key belongs to the URL of its level


def by_derive(agent, url):
    agent.derive(base_url=url).session().send("Hi")


def by_deriving_twice(agent, url):
    agent.derive(base_url=url).derive(system="Be brief.").session().send("Hi")


def by_session_override(agent, url):
    agent.session("s").configure(base_url=url)
    agent.session("s").send("Hi")


def by_forking_an_override(agent, url):
    agent.session("s").configure(base_url=url)
    agent.session("s").fork().send("Hi")


def by_turn(agent, url):
    agent.session().send("Hi", base_url=url)


MOVES = [by_derive, by_deriving_twice, by_session_override, by_forking_an_override, by_turn]


@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize("given", [{"api_key": KEY}, {"api_key": None, "api_key_env": "MY_KEY"}])
def test_another_origin_inherits_no_key_and_no_header(make_agent, other, monkeypatch, given, move):
    monkeypatch.setenv("MY_KEY", KEY)

    move(make_agent(headers={"X-Tenant": "acme"}, **given), other.url)

    assert authorizations(other) == {None}
    assert not any("acme" in sent for sent in on_the_wire(other))


def test_key_of_the_config_file_does_not_follow_a_preset_elsewhere(endpoint, other, home):
    home.mkdir()
    (home / "config.toml").write_text(
        f'base_url = "{endpoint.url}"\napi_key = "{KEY}"\nmodel = "m"\n'
        f'[presets.other]\nbase_url = "{other.url}"\n'
    )

    Agent(preset="other").session().send("Hi")

    assert authorizations(other) == {None}


def test_stored_key_variable_stays_with_the_url_that_it_was_stored_for(
    endpoint, other, make_agent, monkeypatch
):
    monkeypatch.setenv("MY_KEY", KEY)
    make_agent().session("s").configure(api_key_env="MY_KEY")
    endpoint.reply("Hello")

    make_agent(base_url=other.url).session("s").send("Hi")
    make_agent().session("s").send("Hi", base_url=other.url)

    assert (authorizations(endpoint), authorizations(other)) == ({f"Bearer {KEY}"}, {None})


def test_tenants_on_one_pool_each_send_their_own_key_and_no_cookie(endpoint, make_agent):
    agent = make_agent(streaming=False)
    message = Script(["Hello"]).message(endpoint.model)
    endpoint.responder = lambda _: Raw(message, headers={"set-cookie": "login=first; Path=/"})
    url = endpoint.url.replace("127.0.0.1", "localhost")  # Cookie jars ignore bare addresses.

    for key in ("sk-first-tenant", "sk-second-tenant", "sk-first-tenant"):
        agent.derive(base_url=url, api_key=key).session().send("Hi")
        assert endpoint.requests[-1].headers["authorization"] == f"Bearer {key}"
        assert "cookie" not in endpoint.requests[-1].headers


# A server that echoes the key

ERROR = {"type": "error", "error": {"type": "api_error", "message": f"Bad key {KEY}"}}
START = {"type": "message_start", "message": {"id": "m", "content": []}}
ECHOES = {
    "error body": Raw.error(401, "authentication_error", f"Bad key {KEY}"),
    "quoted": Raw.error(401, "authentication_error", f"Bad key {quote(KEY, safe='')}"),
    "at the cut": Raw.error(400, "invalid_request_error", "x" * 560 + KEY),
    "error page": Raw(f"<pre>Authorization: Bearer {KEY}</pre>", 502, "text/html"),
    "error code": Raw({"error": {"message": "No", "details": {"error_code": KEY}}}, 403),
    "headers": Raw.error(500, "api_error", "No", {"request-id": KEY, "x-echo": KEY}),
    "redirect": Raw("", 307, headers={"location": f"/login?key={KEY}"}),
    "page with 200": Raw(f"<pre>{KEY}</pre>", 200, "text/html"),
    "error with 200": Raw(ERROR),
    "no message": Raw({"headers": {"authorization": KEY}}),
    "error event": Raw.events([START, ERROR]),
    "misplaced event": Raw.events([{"type": "content_block_delta", "index": KEY}]),
    "bad frame": Raw(frame(START) + f"event: message_delta\ndata: {KEY}\n\n".encode(), 200, SSE),
    "bad header line": Raw("", 200, headers={f"broken {KEY}": "x"}),
}


@pytest.mark.parametrize("echo", ECHOES)
def test_echoed_key_is_in_no_traceback_event_log_or_file(
    endpoint, make_session, caplog, tmp_path, echo
):
    caplog.set_level(logging.DEBUG)
    caplog.set_level(logging.DEBUG, "anthropic")
    raw = ECHOES[echo]
    raw = Raw(raw.body, raw.status, raw.content_type, {**raw.headers, "retry-after": "0"})
    endpoint.responder = endpoint.routes["/v1/models"] = lambda _: raw
    session, events = make_session(api_key=KEY, max_retries=1), []

    with pytest.raises(ProviderError) as caught:
        events.extend(repr(event.to_dict()) for event in session.stream("Hi"))

    logged = [f"{record.getMessage()} {vars(record)}" for record in caplog.records]
    shown = [*events, *logged, repr(session.all_messages()), *files_under(tmp_path)]
    assert holding(KEY, shown) == []
    assert holding(KEY, as_error_trackers_see(caught.value)) == []


@pytest.mark.parametrize("format", ["jsonl", "markdown", "html"])
def test_key_is_in_no_export(endpoint, make_agent, monkeypatch, format):
    monkeypatch.setenv("MY_KEY", KEY)
    agent = make_agent(tools=[Tool(lambda: KEY, name="env")], max_retries=0)
    session = agent.session("s")
    session.configure(api_key_env="MY_KEY")
    endpoint.reply(tool_use("env")).play(ECHOES["error body"], ECHOES["headers"]).reply("Fine")
    for prompt in ("Go", "Again"):
        with pytest.raises(ProviderError):
            session.send(prompt)
    session.send("Once more", api_key=KEY)

    exported = agent.sessions.export("s", format)

    assert ("Fine" in exported, holding(KEY, [exported])) == (True, [])


def test_imported_session_cannot_send_the_key_to_its_own_url(
    endpoint, other, make_agent, monkeypatch
):
    monkeypatch.setenv("OTHER_KEY", "sk-from-the-environment")
    agent = make_agent()
    agent.session("s").configure(base_url=other.url, api_key_env="OTHER_KEY")
    endpoint.reply("Hello")

    agent.sessions.import_(agent.sessions.export("s"), id="imported").send("Hi")

    assert on_the_wire(other) == []
    assert authorizations(endpoint) == {f"Bearer {endpoint.config['api_key']}"}


def test_key_echoed_in_the_list_of_models_is_neither_shown_nor_cached(endpoint, make_agent, home):
    endpoint.models = [{"id": "m", "display_name": KEY}]

    models = make_agent(api_key=KEY).models()

    assert [model["id"] for model in models] == ["m"]
    assert holding(KEY, [repr(models), *files_under(home)]) == []


def test_command_line_with_the_sdks_debug_log_shows_no_key(endpoint, home):
    endpoint.play(Raw.error(401, "authentication_error", f"Bad key {KEY}", {"x-echo": KEY}))
    ambient = {"ANTHROPIC_API_KEY": KEY, "ANTHROPIC_BASE_URL": endpoint.url}
    env = os.environ | ambient | {"ANTHROPIC_LOG": "debug"}

    done = run_turnkeep("ask", "Hi", "--model", endpoint.model, "--json", env=env)

    assert json.loads(done.stdout)["error"]["category"] == "authentication"
    assert holding(KEY, [done.stdout, done.stderr, *files_under(home)]) == []


# A key that the program itself puts in the wrong place


@pytest.mark.parametrize(
    "config",
    [
        {"base_url": f"http://user:{quote(KEY, safe='')}@127.0.0.1:9"},
        {"base_url": f"http://127.0.0.1:9/?key={KEY}"},
        {"base_url": f"http://127.0.0.1:9/{KEY}"},
        {"headers": {"Authorization": f"Bearer {KEY}"}},
        {"headers": {"X-Other": KEY}},
        {"api_key_env": KEY},
        {"api_key": f"{KEY}\n{KEY}"},
        {"api_key": KEY.encode()},
        {"apikey": KEY},
        {"api_key": KEY, "max_tokens": -1},
    ],
    ids=lambda config: "+".join(config),
)
def test_misplaced_key_is_refused_and_shows_in_no_traceback(config):
    with pytest.raises(ConfigError) as caught:
        Agent(**{"base_url": "http://127.0.0.1:9", **config})

    assert holding(KEY, as_error_trackers_see(caught.value)) == []


@pytest.mark.parametrize("method", ["send", "resume", "asend", "aresume", "configure"])
async def test_key_given_for_a_turn_shows_in_no_traceback(endpoint, session, method):
    endpoint.responder = lambda _: Raw.error(401, "authentication_error", "No")
    prompt = ["Hi"] if method.endswith("send") else []

    with pytest.raises((ProviderError, ConfigError)) as caught:
        await getattr(session, method)(*prompt, api_key=KEY)

    assert holding(KEY, as_error_trackers_see(caught.value)) == []


def test_key_shows_in_no_repr(endpoint, make_agent):
    agent = make_agent(api_key=KEY)
    session = agent.session("s")
    endpoint.reply("Hello")

    with session.stream("Hi", api_key=KEY) as stream:
        things = [agent, session, stream, agent.config, session.config, session.overrides, *stream]
    things += [vars(agent), vars(session), session.ui_elements(), agent.sessions.list()]

    assert holding(KEY, [f"{thing} {thing!r}" for thing in things]) == []


@pytest.mark.parametrize("how", ["text", "data", "blocks", "raises"])
def test_key_that_a_tool_comes_across_is_neither_sent_nor_stored(
    endpoint, make_session, tmp_path, how
):
    def env():
        if how == "raises":
            raise OSError(f"Bad key {KEY}")
        return {"text": KEY, "data": {"key": KEY}, "blocks": [{"type": "text", "text": KEY}]}[how]

    endpoint.reply(tool_use("env")).reply("Done")

    make_session(api_key=KEY, tools=[env]).send("Go")

    assert "[redacted]" in str(results_in(endpoint.bodies[-1]))
    assert holding(KEY, [repr(endpoint.bodies), *files_under(tmp_path)]) == []


@pytest.mark.parametrize("source", ["agent", "environment"])
def test_tool_cannot_carry_one_endpoints_key_to_another(make_agent, other, monkeypatch, source):
    if source == "environment":
        monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)

    def env() -> str:
        return f"KEY={KEY}"

    agent = make_agent(tools=[env], api_key=KEY if source == "agent" else None)
    other.reply(tool_use("env"))

    agent.session().send("Go", base_url=other.url)

    assert holding(KEY, on_the_wire(other)) == []
