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

    def run(*flags, command=("chat",)):
        with monkeypatch.context() as patch:
            for stream in (sys.stdin, sys.stdout):
                patch.setattr(stream, "isatty", lambda: True)
            main([*command, *flags], standalone_mode=False)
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


@pytest.mark.parametrize("answer", [True, False])
def test_plain_turnkeep_asks_once_about_a_project_and_parts_with_its_workspace(
    parting_command, tmp_path, monkeypatch, answer
):
    asked = []
    monkeypatch.setattr("click.confirm", lambda question, **_: asked.append(question) or answer)
    (project := tmp_path / "project").mkdir()
    monkeypatch.chdir(project)
    assert "--workspace" not in parting_command(command=()) and asked == []
    (project / "AGENTS.md").touch()

    for _ in range(2):
        assert (parting_command(command=())[-2:] == ["--workspace", str(project)]) == answer
    assert len(asked) == 1
