import copy
import json
import os
import random
import weakref
from contextlib import suppress
from html.parser import HTMLParser

import pytest
from support import get_weather, needs_recordings, recorded_exchanges, results_in

from anthropic_plugins import AnthropicProvider
from turnkeep import Agent, ConfigError, ProviderError, Tool, TurnkeepError
from turnkeep.archive import jsonl
from turnkeep.store import entries
from turnkeep.testing import Script, ScriptedEndpoint, thinking, tool_use

one_engine = pytest.mark.parametrize("store", ["sqlite"], indirect=True)
HOSTILE = "</div></title><script>alert(1)</script> ![x](http://127.0.0.1:9/x)\n```\n\x1b[2J\u2028"


def lines_of(exported):
    return [json.loads(line) for line in exported.splitlines()]


def text_of(lines):
    return "".join(json.dumps(line) + "\n" for line in lines)


@pytest.fixture
def rich(endpoint, make_agent):
    """An agent whose session `rich` has an entry of nearly every kind."""
    tools = [Tool(get_weather, approval=True)]
    agent = make_agent(system="Be brief.", tools=tools, approve=lambda _: True, max_retries=0)
    session = agent.session("rich")
    session.configure(max_rounds=7)
    endpoint.reply(thinking("Hm"), "Looking", tool_use("get_weather", {"city": "Oslo"}))
    endpoint.reply("Cold \u2028\x9b").reply("Summary").reply(thinking("So"), "Second")
    session.send("Weather?", idempotency_key="k")
    session.compact()
    session.send("More", attachments=[b"Some notes"])
    endpoint.reply("Partial words", fault="cut")
    with pytest.raises(ProviderError):
        session.send("Set aside")
    endpoint.responder = lambda _: Script(["Ok"])
    return agent


def test_export_and_import_lose_nothing(rich, make_agent, tmp_path):
    exported, other = rich.sessions.export("rich"), make_agent(store=tmp_path / "other.db")

    imported = other.sessions.import_(exported)

    assert other.sessions.export("rich") == exported
    assert imported.all_messages() == rich.session("rich").all_messages()
    assert [each["id"] for each in other.sessions.list(query="cold")] == ["rich"]
    assert imported.resume().messages[0]["content"] == "Set aside"


@one_engine
@needs_recordings
def test_recorded_conversations_pass_the_checks_of_an_import(agent):
    imported = 0
    for number, (_, exchange) in enumerate(recorded_exchanges()):
        session = agent.session(f"s{number}")
        try:
            session.extend((exchange["request"]["body"] or {}).get("messages", ""))
        except ConfigError:
            continue  # Some were recorded for being refused.
        copied = agent.sessions.import_(agent.sessions.export(session.id), id=f"copy{number}")
        assert copied.native_messages == session.native_messages
        imported += 1

    assert imported > 20


async def test_copy_in_the_same_store_sends_the_same_request(rich, endpoint):
    exported = await rich.sessions.aexport("rich")
    with pytest.raises(ConfigError, match="exists already"):
        await rich.sessions.aimport_(exported)
    imported = await rich.sessions.aimport_(exported, id="copy", owner="ann")

    await rich.session("rich").asend("Next")
    await rich.sessions.adelete("rich")
    await imported.asend("Next")

    assert endpoint.bodies[-1] == endpoint.bodies[-2]
    assert "Summary" in str(endpoint.bodies[-1])


@one_engine
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_file_as_an_editor_saves_it_is_the_same_session(rich, tmp_path, encoding):
    exported, file = rich.sessions.export("rich"), tmp_path / "saved.jsonl"
    file.write_bytes(exported.replace("\n", " \r\n\r\n").encode(encoding))

    imported = rich.sessions.import_(file, id="copy")

    assert imported.native_messages == rich.session("rich").native_messages


@one_engine
def test_file_cut_anywhere_adds_nothing(rich, query):
    data = rich.sessions.export("rich").encode().rstrip()
    before = query("SELECT count(*) FROM turnkeep_entries")
    line_ends = [at + 1 for at, byte in enumerate(data) if byte == 10]

    for end in (*range(0, len(data), 13), *line_ends, data.index("°".encode()) + 1):
        with pytest.raises(ConfigError, match="Nothing was added"):
            rich.sessions.import_(data[:end], id="cut")

    assert query("SELECT count(*) FROM turnkeep_entries") == before


@one_engine
def test_import_cannot_redirect_requests_and_export_holds_no_header(agent, talk, caplog):
    talk("s", "Hi").configure(headers={"x-tenant": "hidden-value"}, max_rounds=3)
    header, *rest = lines_of(exported := agent.sessions.export("s"))
    trusted = [key for key, setting in agent.settings.items() if setting.trusted]
    header["overrides"] |= dict.fromkeys([*trusted, "unknown"], "http://127.0.0.1:9")
    header |= {"owner": "ann", "folder": "/"}

    imported = agent.sessions.import_(text_of([header, *rest]), id="copy")

    assert "hidden-value" not in exported
    assert imported.overrides == {"max_rounds": 3}
    assert (imported.owner, agent.sessions.get("copy")["folder"]) == (None, None)
    assert "base_url" in caplog.text


@one_engine
def test_settings_of_an_imported_turn_cannot_redirect_its_resume(endpoint, agent):
    endpoint.fail(400, "invalid_request_error").reply("Here")
    with pytest.raises(ProviderError):
        agent.session("s").send("Hi", max_tokens=2077, headers={"x-tenant": "hidden-value"})
    lines = lines_of(exported := agent.sessions.export("s"))

    with ScriptedEndpoint() as elsewhere:
        lines[1]["meta"]["config"] |= {"base_url": elsewhere.url, "api_key_env": "HOME"}
        assert agent.sessions.import_(text_of(lines), id="copy").resume().text == "Here"

    assert (elsewhere.requests, endpoint.bodies[-1]["max_tokens"]) == ([], 2077)
    assert "hidden-value" not in exported


@one_engine
def test_imported_pause_cannot_switch_a_server_tool_on(endpoint, agent):
    search = tool_use("web_search", {"query": "x"}, id="srvtoolu_1") | {"type": "server_tool_use"}
    endpoint.reply(search, stop_reason="pause_turn").responder = lambda _: Script(["Ok"])
    agent.session("s").send("Hi", web_search=True, max_rounds=1)
    assert "tools" in endpoint.bodies[0]

    imported = agent.sessions.import_(agent.sessions.export("s"), id="copy")
    with suppress(ProviderError):
        imported.resume()
    endpoint.refusals.clear()

    assert imported.send("Go on").text == "Ok"
    assert [body for body in endpoint.bodies[1:] if "tools" in body] == []


@one_engine
@pytest.mark.parametrize("hold", ["approval", "order", "result", None])
@pytest.mark.parametrize("is_buried", [False, True])
def test_nothing_in_a_file_makes_a_tool_run_unasked(endpoint, make_agent, hold, is_buried):
    ran = []
    agent = make_agent(tools=[Tool(lambda: ran.append(1), name="wipe", approval=True)])
    endpoint.reply(tool_use("wipe", id="c1")).responder = lambda _: Script(["Ok"])
    agent.session("s").send("Go")
    agent.session("s").decide("c1", True)
    lines = lines_of(agent.sessions.export("s"))
    lines[-2]["meta"]["waiting"] = {"c1": hold} if hold else {}
    if is_buried:
        lines.append(lines[1] | {"id": "f" * 26, "parent": lines[-1]["id"]})
        lines[0] |= {"head": "f" * 26, "entries": len(lines) - 1}

    imported = agent.sessions.import_(text_of(lines), id="copy").fork(1)
    imported.resume()

    assert ran == []
    if hold in ("approval", "order"):
        imported.decide("c1", True)
        imported.resume()
        assert (ran, len(results_in(endpoint.bodies[-1]))) == ([1], 1)


@one_engine
def test_input_past_a_limit_is_refused_unread(agent, talk, tmp_path):
    class Endless:
        def readline(self, size):
            return b" " * size

    with (huge := tmp_path / "huge").open("wb") as file:
        file.truncate(jsonl.MAX_IMPORT_BYTES + 1)
    talk("s", "Hi")
    header, entry = agent.sessions.export("s").splitlines()
    nested = (
        f"{header}\n" + entry.replace('"meta":{', f'"meta":{{"x":{"[" * depth}{"]" * depth}')
        for depth in (200, 1_000_000)
    )
    refusals = [
        (huge, "larger than 1024 MiB"),
        (Endless(), "longer than 4 MiB"),
        (header.replace('"entries":1', '"entries":2000001'), "<= 2000000"),
        (header.replace('"version":1', '"version":2'), "Upgrade"),
        (tmp_path / "missing", "No such file"),
        ("session.jsonl", "pathlib.Path"),
        *((each, "nests deeper") for each in nested),
    ]
    for source, words in refusals:
        with pytest.raises(ConfigError, match=words):
            agent.sessions.import_(source, id="copy")


ODD = (None, True, 0, -1, 1.5, 10**400, "", "x", "\0\ud83d", [], {}, [None], [{}], {"type": 1})


def places(value):
    keys = value if isinstance(value, dict) else range(len(value)) if type(value) is list else ()
    for key in keys:
        yield value, key
        yield from places(value[key])


def mutated(lines, chance):
    lines = copy.deepcopy(lines)
    for _ in range(chance.choice((1, 1, 2, 3))):
        every = list(places(lines))
        (holder, key), (other, other_key) = chance.choice(every), chance.choice(every)
        match chance.randrange(5):
            case 0:
                del holder[key]
            case 1:
                holder[key] = copy.deepcopy(other[other_key])
            case 2 if isinstance(holder, dict):
                holder[str(other_key)] = copy.deepcopy(chance.choice((other[other_key], *ODD)))
            case _:
                holder[key] = copy.deepcopy(chance.choice(ODD))
    return text_of(lines)


@one_engine
@pytest.mark.timeout(3600)
def test_fuzzed_import_is_refused_or_safe_to_use(rich, endpoint, store):
    importer = Agent(store=store)  # As on the command line, it knows of no endpoint or model.
    lines, chance = lines_of(rich.sessions.export("rich")), random.Random(0)
    rounds, accepted = int(os.environ.get("TURNKEEP_TEST_FUZZ", 250)), 0
    for _ in range(rounds):
        try:
            importer.sessions.import_(mutated(lines, chance), id="fuzzed")
        except ConfigError:
            continue
        accepted, session = accepted + 1, rich.session("fuzzed")
        assert session.all_messages() or not session.native_messages
        assert str(session.usage) and isinstance(session.pending + session.system, list)
        for format in ("jsonl", "markdown", "html"):
            rich.sessions.export("fuzzed", format)
        for go_on in (session.resume, session.compact, lambda s=session: s.rewind(1)):
            with suppress(TurnkeepError):
                go_on()
        with suppress(TurnkeepError):
            session.send("Weather?", idempotency_key=chance.choice(("k", None)))
        rich.sessions.delete("fuzzed")
        endpoint.requests.clear()
    endpoint.refusals.clear()  # Altered thinking has lost its signature.
    print(f"{rounds} files, {accepted} accepted")
    assert 0 < accepted < rounds


@one_engine
def test_model_text_stays_text_in_both_pages(endpoint, agent):
    from markdown_it import MarkdownIt

    class Page(HTMLParser):
        def __init__(self, source):
            super().__init__()
            self.tags, self.text = [], ""
            self.feed(source)

        def handle_starttag(self, tag, _):
            self.tags.append(tag)

        def handle_data(self, data):
            self.text += data

    endpoint.reply(thinking(HOSTILE), "```\nopen", tool_use("x", {HOSTILE: 1})).reply(HOSTILE)
    agent.session("s").send(HOSTILE)

    markdown = MarkdownIt().render(agent.sessions.export("s", "markdown"))
    for page in map(Page, (agent.sessions.export("s", "html"), markdown)):
        assert not {"script", "img", "a"} & set(page.tags)
        assert (page.tags.count("h2"), "\x1b" in page.text) == (4, False)
        assert page.text.count("<script>alert(1)</script>") >= 4


def test_copy_in_the_same_store_is_not_spending(rich):
    spent = rich.usage("session")

    copied = rich.sessions.import_(rich.sessions.export("rich"), id="copy")
    assert rich.usage("session") == spent

    copied.send("More")
    assert {each.key: each.replies for each in rich.usage("session")} == {
        "rich": spent[0].replies,
        "copy": 1,
    }
    rich.sessions.delete("rich")
    assert {each.key: each.replies for each in rich.usage("session")} == {
        None: spent[0].replies,
        "copy": 1,
    }


def test_whole_fork_reads_no_entry_and_is_as_the_store_has_it(agent, talk, monkeypatch):
    stale = talk("origin", "One", "Two", "Three", "Four")
    agent.session("origin").rewind()
    talk("origin", "Five", "Six")

    with monkeypatch.context() as patched:
        patched.delattr(entries, "branch")
        forks = stale.fork(), agent.session("origin").fork()

    for fork in forks:
        assert [each["content"] for each in fork.messages] == ["One", "Two", "Five", "Six"]


@one_engine
def test_page_does_not_hold_a_view_of_every_message(agent, talk, monkeypatch):
    talk("long", *(f"Message {number}" for number in range(100)))
    held, alive, from_native = [], weakref.WeakValueDictionary(), AnthropicProvider.from_native

    class View(dict):
        pass

    def noting(provider, native):
        held.append(len(alive))
        view = alive[len(held)] = View(from_native(provider, native))
        return view

    monkeypatch.setattr(AnthropicProvider, "from_native", noting)

    assert agent.sessions.export("long", "html").count("<section") == 100
    assert 0 < max(held) < 5


@one_engine
def test_session_that_learned_a_lower_max_tokens_can_be_imported(endpoint, agent):
    endpoint.fail(400, "invalid_request_error", "max_tokens is too large").reply("Ok").reply("Ok")
    agent.session("s").send("Hi")

    agent.sessions.import_(agent.sessions.export("s"), id="copy").send("Again")

    first, *later = (body["max_tokens"] for body in endpoint.bodies)
    assert later == [first // 2] * 2
