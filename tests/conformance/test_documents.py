"""The pages that list things are held to what exists."""

import re

import pytest
from support import ROOT

from anthropic_plugins import AnthropicProvider
from turnkeep import Agent
from turnkeep.core.plugins import Extension, RequestState


def page(name):
    return (ROOT / "docs" / f"{name}.md").read_text("utf-8")


def first_cells(name):
    cells = re.findall(r"^\| (.+?) \|", page(name), re.MULTILINE)
    return {word for cell in cells for word in re.findall(r"`([^`(]+)", cell)}


@pytest.fixture(scope="module")
def sources():
    """The text of each test's file, by the test's name."""
    texts = [file.read_text("utf-8") for file in (ROOT / "tests").rglob("test_*.py")]
    return {name: text for text in texts for name in re.findall(r"def (test_\w+)", text)}


def test_every_test_that_conformance_names_exists(sources):
    named = set(re.findall(r"`(test_\w+)`", page("conformance")))

    assert len(named) > 50
    assert named - sources.keys() == set()


def test_the_reference_has_every_setting_and_no_other():
    reference = page("configuration").partition("## Reference")[2]

    assert set(re.findall(r"^\| `(\w+)` \|", reference, re.M)) == Agent().settings.keys()


def test_the_plugin_guide_has_every_hook_and_every_key_of_the_state():
    hooks = {name for name in dir(Extension) if not name.startswith("_")}

    assert (hooks | RequestState.__annotations__.keys()) - first_cells("plugins") == set()


def test_the_doctor_s_page_has_every_probe():
    assert AnthropicProvider().checks().probes.keys() - first_cells("doctor") == set()
