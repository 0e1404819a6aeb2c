import pytest
from support import turnkeep_command


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "project").mkdir()
    (folder / "a.txt").write_text("one\ntwo\n")
    return folder


@pytest.fixture
def command(endpoint, store):
    """`turnkeep acp` on the scripted endpoint."""
    settings = [word for pair in endpoint.config.items() for word in ("--set", "=".join(pair))]
    return turnkeep_command("acp", *settings, "--store", store)
