"""Every Python example in the manual runs, against a scripted server that stands in for Claude.

The examples of one page share their variables. A block after `<!-- not run: WHY -->` is left out.
"""

import ast
import asyncio
import inspect
import re

import pytest
from msgspec.structs import replace
from support import ROOT

from anthropic_plugins.profiles import _choose, built_in
from turnkeep.testing import Script, thinking

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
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
    request.addfinalizer(_choose.cache_clear)
    _choose.cache_clear()
    monkeypatch.chdir(tmp_path)
    variables = {"__name__": "example"}

    for code in examples(page):
        compiled = compile(code, page.name, "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        if inspect.iscoroutine(running := eval(compiled, variables)):
            asyncio.run(running)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8"))

    assert [link for link in links if not (page.parent / link).exists()] == []
