"""The list of requirements is held to what exists."""

import re

from support import ROOT


def test_every_test_that_a_requirement_names_exists():
    tests = ROOT / "tests"
    source = "".join(file.read_text("utf-8") for file in tests.rglob("test_*.py"))

    named = set(re.findall(r"`(test_\w+)`", (tests / "conformance/README.md").read_text("utf-8")))

    assert len(named) > 50
    assert named - set(re.findall(r"def (test_\w+)", source)) == set()
