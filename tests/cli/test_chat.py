import shlex
import sys
from types import SimpleNamespace

import pytest

from turnkeep.cli.main import main


@pytest.fixture
def parting_command(capsys, monkeypatch):
    """Runs `chat` with an app that only gives its session a title."""

    def run_app(make_app):
        session = make_app().session
        session.rename("A talk")
        return SimpleNamespace(session=session, return_code=0)

    def run(*flags):
        with monkeypatch.context() as patch:
            for stream in (sys.stdin, sys.stdout):
                patch.setattr(stream, "isatty", lambda: True)
            main(["chat", *flags], standalone_mode=False)
        return shlex.split(capsys.readouterr().err.removeprefix("To go on: "))

    monkeypatch.setattr("turnkeep.app.launch.run", run_app)
    return run


def test_parting_command_reopens_the_same_session_in_the_same_store(parting_command, tmp_path):
    flags = ["--session", "my trip; $HOME", "--store", str(tmp_path / "other store.db")]

    assert parting_command(*flags) == ["turnkeep", "chat", *flags]
    assert parting_command("--session", "trip") == ["turnkeep", "chat", "--session", "trip"]


def test_options_with_no_command_and_no_terminal_point_to_ask(cli):
    result = cli("--workspace", ".")

    assert (result.exit_code, "use `turnkeep ask`" in result.stderr) == (2, True)
    assert "Commands:" in cli().output
