from pathlib import Path

import pytest

import turnkeep


def test_misspelt_import_is_not_hidden_from_type_checkers(tmp_path):
    mypy = pytest.importorskip("mypy.api")
    # The package's door alone, since checking all that is behind it takes a minute.
    (package := tmp_path / "turnkeep").mkdir()
    (package / "__init__.py").write_text(Path(turnkeep.__file__).read_text("utf-8"), "utf-8")
    (package / "_api.py").write_text("class Agent: ...")
    (program := tmp_path / "program.py").write_text("from turnkeep import Agent, Agnet")

    report, _, _ = mypy.run(["--config-file=", f"--cache-dir={tmp_path}/cache", str(program)])

    assert 'has no attribute "Agnet"' in report
    assert "Found 1 error" in report
