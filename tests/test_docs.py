"""The manual's examples run, and its links lead somewhere.

A scripted server stands in for Claude. The examples of one page share their variables, and a block
after `<!-- not run: WHY -->` is left out.
"""

import ast
import asyncio
import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace
from support import ROOT

from anthropic_plugins.endpoints.profiles import built_in, choose
from turnkeep.testing import Script, thinking

TUTORIAL = ROOT / "docs" / "tutorial.md"
PAGES = [ROOT / "README.md", ROOT / "ARCHITECTURE.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCED = re.compile(r"^```.*?^```", re.DOTALL | re.MULTILINE)
HEADING = re.compile(r"^(#+) (.+)$", re.MULTILINE)
EXAMPLE = re.compile(r"(<!-- not run: [^\n]+ -->\n)?```python\n(.*?)```", re.DOTALL)


def examples(page):
    return [code for skipped, code in EXAMPLE.findall(page.read_text("utf-8")) if not skipped]


@pytest.mark.parametrize(
    "page", [p for p in PAGES if examples(p) and p != TUTORIAL], ids=lambda page: page.name
)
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


def test_the_tutorial_prints_what_it_says(tmp_path):
    for code in examples(TUTORIAL):
        (tmp_path / code.split()[1]).write_text(code, "utf-8")  # Its first line names it.
    consoles = "".join(re.findall(r"```console\n(.*?)```", TUTORIAL.read_text("utf-8"), re.DOTALL))
    steps = [each.partition("\n") for each in re.split(r"(?m)^\$ ", consoles)[1:]]
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}

    assert steps
    for command, _, shown in steps:
        ran = subprocess.run(
            command, shell=True, cwd=tmp_path, env=env, capture_output=True, text=True
        )
        assert (ran.stdout, ran.returncode != 0) == (shown, "CRASH" in command), ran.stderr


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


def test_each_command_of_the_app_is_listed_with_its_key():
    commands = pytest.importorskip("turnkeep.app.commands").COMMANDS
    table = sections(ROOT / "docs" / "app.md")["commands"]
    rows = re.findall(r"^\| (`/.+?) \| ?(.*?) ?\|", table, re.MULTILINE)

    listed = {name: key.lower() for cell, key in rows for name in re.findall(r"`/(\w+)", cell)}

    assert listed == {name: each.key for name, each in commands.items()}
