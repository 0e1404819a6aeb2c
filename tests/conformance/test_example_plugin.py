"""The example of docs/plugins.md, found by entry point in a process that knows nothing of it."""

import json
import os
import tomllib

import pytest
from support import ROOT, run_turnkeep

EXAMPLE = ROOT / "examples" / "plugin"


@pytest.fixture
def installed(tmp_path):
    """What pip would write for its pyproject.toml, with no network and no change to this Python."""
    project = tomllib.loads((EXAMPLE / "pyproject.toml").read_text("utf-8"))["project"]
    (info := tmp_path / "turnkeep_stop_words-0.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: {project['name']}\nVersion: {project['version']}\n")
    [(group, points)] = project["entry-points"].items()
    lines = [f"[{group}]", *(f"{name} = {target}" for name, target in points.items())]
    (info / "entry_points.txt").write_text("\n".join(lines))
    return os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{EXAMPLE}"}


def test_a_stranger_s_extension_loads_by_entry_point_and_can_be_removed_again(endpoint, installed):
    endpoint.reply("One, two, ", stop_reason="stop_sequence", fields={"stop_sequence": "three"})
    endpoint.reply("Four")
    flags = "ask", "--json", "--session", "s", "--base-url", endpoint.url

    first = run_turnkeep(*flags, "--set", 'stop_words=["three"]', "Count", env=installed)
    second = run_turnkeep(*flags, "Go on")

    assert json.loads(first.stdout)["messages"][-1]["metadata"]["stop_word"] == "three"
    assert json.loads(second.stdout)["text"] == "Four"
    assert [body.get("stop_sequences") for body in endpoint.bodies] == [["three"], None]


def test_the_guide_shows_the_example_as_it_is():
    guide = (ROOT / "docs" / "plugins.md").read_text("utf-8")

    assert (EXAMPLE / "turnkeep_stop_words.py").read_text("utf-8") in guide
