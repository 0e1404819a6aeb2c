"""The manual's examples run, its links lead somewhere, and each public name has a reference.

A scripted server stands in for Claude. The examples of one page share their variables, and a block
after `<!-- not run: WHY -->` is left out.
"""

import ast
import asyncio
import inspect
import re
import typing
from dataclasses import fields

import pytest
from msgspec.structs import replace
from support import ROOT

import turnkeep
from anthropic_plugins.endpoints.profiles import built_in, choose
from turnkeep import doctor, testing, toolsets
from turnkeep.agent.assets import Assets
from turnkeep.agent.files import Files
from turnkeep.agent.sessions import Sessions
from turnkeep.core.plugins import Provider
from turnkeep.core.registry import installed_plugins
from turnkeep.core.settings import Setting
from turnkeep.gateway.settings import Options, Upstream
from turnkeep.testing import Script, thinking

PAGES = [ROOT / "README.md", ROOT / "ARCHITECTURE.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCED = re.compile(r"^```.*?^```", re.DOTALL | re.MULTILINE)
HEADING = re.compile(r"^(#+) (.+)$", re.MULTILINE)
EXAMPLE = re.compile(r"(<!-- not run: [^\n]+ -->\n)?```python\n(.*?)```", re.DOTALL)


def examples(page):
    return [code for skipped, code in EXAMPLE.findall(page.read_text("utf-8")) if not skipped]


@pytest.mark.parametrize("page", [p for p in PAGES if examples(p)], ids=lambda page: page.name)
def test_examples_run(page, endpoint, tmp_path, monkeypatch, request):
    endpoint.responder = lambda _: Script([thinking("Simple."), "It is 18 °C."])
    monkeypatch.setenv("ANTHROPIC_BASE_URL", endpoint.url)
    monkeypatch.setenv("ANTHROPIC_API_KEY", endpoint.config["api_key"])
    # The examples name no endpoint, so this one has to be known for Claude by its port.
    port = int(endpoint.url.rpartition(":")[2])
    monkeypatch.setitem(built_in(), "anthropic", replace(built_in()["anthropic"], port=port))
    request.addfinalizer(choose.cache_clear)
    choose.cache_clear()
    monkeypatch.chdir(tmp_path)
    variables = {"__name__": "example"}

    for code in examples(page):
        compiled = compile(code, page.name, "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        if inspect.iscoroutine(running := eval(compiled, variables)):
            asyncio.run(running)


def sections(page):
    """A page's prose by anchor, without its examples. A section includes those below it."""
    text = FENCED.sub("", page.read_text("utf-8"))
    headings, found = list(HEADING.finditer(text)), {"": text}
    for at, heading in enumerate(headings):
        ends = (each.start() for each in headings[at + 1 :] if len(each[1]) <= len(heading[1]))
        title = re.sub(r"\]\(.*?\)|[^\w -]", "", heading[2])
        found[title.lower().replace(" ", "-")] = text[heading.start() : next(ends, None)]
    return found


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    def leads_somewhere(path, anchor):
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in sections(target))

    links = re.findall(r"\](?:\(|: )(?!https?:)([^)#\s]*)#?([^)\s]*)", sections(page)[""])

    assert [link for link in links if not leads_somewhere(*link)] == []


EXPORTED = {
    name: getattr(module, name)
    for module in (turnkeep, testing, toolsets, doctor)
    for name in module.__all__
    if name == "Event" or not name.endswith("Event")
}
# Public too, though they are reached through an attribute or imported by a plugin.
UNEXPORTED = {each.__name__: each for each in (Sessions, Files, Assets, Provider, Setting)}
PUBLIC = EXPORTED | UNEXPORTED

# The section that is the reference of each public name, and of its members.
REFERENCES = {
    "python#agent": "Agent",
    "python#session": "Session",
    "python#reply-and-usage": "Reply Usage",
    "python#messages": "Message",
    "python#events": "Stream AsyncStream Event printable",
    "hooks#hooks": "ModelRequest",
    "hooks#toolsets": "Toolset",
    "workers#workers": "TurnInfo",
    "python#errors": "TurnkeepError ConfigError SessionBusy SessionNotFound StoreError "
    "QueueFull TurnInterrupted OutputError ProviderRequestCancelled ProviderError ProtocolError",
    "configuration#changing-it": "save_settings",
    "storage#agentsessions": "Sessions SessionInfo",
    "tools#tool": "Tool",
    "tools#results": "ToolError",
    "tools#context": "ToolContext",
    "tools#approvals": "ToolCall",
    "attachments#": "Attachment",
    "attachments#assets": "Assets",
    "attachments#uploads": "Files FileInfo RemoteFile",
    "long-conversations#": "TokenCount",
    "cost#in-python": "Spending",
    "workspace#": "Workspace",
    "workspace#from-python": "Buffers Conflict FileChange Job MODES Mode Permissions Restored "
    "Review",
    "workspace#the-shell": "run_shell ShellResult",
    "mcp#from-python": "McpTools",
    "doctor#from-python": "Checkup Finding Checks",
    "plugins#settings": "Setting",
    "plugins#a-provider": "Provider",
    "testing#the-endpoint": "ScriptedEndpoint",
    "testing#replaying-a-conversation": "Replay",
    "testing#scripts": "Raw text thinking redacted_thinking tool_use stream_events",
    "testing#": "Script Request PromptCache ScriptedResponses",
    "testing#what-it-refuses": "check_request Refusal",
    "testing#the-bank-model": "BankModel",
}
PLACES = {name: place for place, names in REFERENCES.items() for name in names.split()}

# Members that only turnkeep's own modules call.
INTERNAL = {
    "BankModel": {"seen"},
    "Event": {"of"},
    "ModelRequest": {"with_settings"},
    "ProviderError": {"retries_made"},
    "ProtocolError": {"retries_made"},
    "TurnInfo": set(turnkeep.SessionInfo.__annotations__),
    "Conflict": {"category", "provider_request_id", "retryable", "to_dict"},  # As TurnkeepError's.
    "Job": {"note", "process", "redact"},
    "McpTools": {"fn", "reset"},
    "Permissions": {
        *("allows_path", "allows_tool", "check_command", "check_path", "check_tool", "denying"),
        *("parts_not_allowed", "saved_in", "wrap_tool"),
    },
    "PromptCache": {"begin", "look_up"},
    "Raw": {"data"},
    "Script": {"cut", "message"},
    "ScriptedEndpoint": {"check", "events", "response", "sent"},
    "ScriptedResponses": {"check", "events", "response", "sent"},
    "Setting": {"check", "choices", "parse", "shape"},
    "Tool": {"agent", "bind", "is_async", "needs_approval"},
    "Usage": {"known"},
}


def code_words(place):
    page, _, anchor = place.partition("#")
    spans = re.findall(r"`([^`]+)`", sections(ROOT / "docs" / f"{page}.md")[anchor])
    return set(re.findall(r"\w+", " ".join(spans)))


def members(thing):
    """Public methods, properties and attributes, without the async twin of a method among them."""
    if kinds := [*filter(inspect.isclass, typing.get_args(thing))]:
        return {name for kind in kinds for name in (kind.type, *shown_members(kind))}
    if not inspect.isclass(thing):
        return set()
    names = set()
    for each in thing.__mro__:
        if each.__module__.startswith("turnkeep"):
            assigned = re.findall(r"\bself\.(\w+)(?:: .+?)? = ", inspect.getsource(each))
            names |= {*vars(each), *inspect.get_annotations(each), *assigned}
    twins = {f"a{name}" for name in names}
    return {name for name in names - twins if not name.startswith("_")}


def shown_members(event):
    return members(event) - {each.name for each in fields(event) if not each.repr}


def test_each_public_name_has_a_place_in_the_manual():
    assert PUBLIC.keys() == PLACES.keys()


@pytest.mark.parametrize("name", PLACES)
def test_the_reference_gives_the_name_and_each_of_its_members(name):
    found, internal = members(PUBLIC[name]), INTERNAL.get(name, set())
    wanted = (found - internal) | ({name} & EXPORTED.keys())

    assert internal <= found
    assert wanted - code_words(PLACES[name]) == set()


def test_each_kind_of_notice_is_listed():
    source = "".join(file.read_text("utf-8") for file in (ROOT / "src").rglob("*.py"))
    table = sections(ROOT / "docs" / "python.md")["notices"].partition("|---|")[2]
    first_cells = " ".join(re.findall(r"^\| (.+?) \|", table, re.MULTILINE))

    kinds = set(re.findall(r'NoticeEvent\(\s*"(\w+)"', source))

    assert kinds == set(re.findall(r"\w+", first_cells))


def test_each_built_in_extension_is_listed():
    ours = [each for each in installed_plugins() if each.__module__.startswith("anthropic_plugins")]
    names = {each.name for each in ours if hasattr(each, "required_tags")}

    assert names
    assert names - code_words("plugins#the-built-in-extensions") == set()


def test_each_setting_of_the_gateway_is_listed():
    names = {*Options.__struct_fields__, *Upstream.__struct_fields__}

    assert names - code_words("gateway#settings") == set()


def test_each_command_of_the_app_is_listed_with_its_key():
    commands = pytest.importorskip("turnkeep.app.commands").COMMANDS
    table = sections(ROOT / "docs" / "app.md")["commands"]
    rows = re.findall(r"^\| (`/.+?) \| ?(.*?) ?\|", table, re.MULTILINE)

    listed = {name: key.lower() for cell, key in rows for name in re.findall(r"`/(\w+)", cell)}

    assert listed == {name: each.key for name, each in commands.items()}
