import re

from support import ROOT


def test_each_test_that_the_list_of_failures_names_exists():
    page = (ROOT / "tests/reliability/README.md").read_text("utf-8")
    named = re.findall(r"\| `(\S+\.py)` \| `(\w+)` \|", page)

    missing = [
        (file, name)
        for file, name in named
        if f"def test_{name}(" not in (ROOT / "tests" / file).read_text("utf-8")
    ]

    assert named and not missing
