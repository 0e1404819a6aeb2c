import shlex
from types import SimpleNamespace

import pytest


@pytest.fixture
def parting_command(cli, monkeypatch):
    """Runs `chat` with an app that only gives its session a title."""

    def run_app(make_app):
        session = make_app().session
        session.rename("A talk")
        return SimpleNamespace(session=session, return_code=0)

    monkeypatch.setattr("click.testing._NamedTextIOWrapper.isatty", lambda _: True, raising=False)
    monkeypatch.setattr("turnkeep.app.launch.run", run_app)
    return lambda *flags: shlex.split(cli("chat", *flags).stderr.removeprefix("To go on: "))


def test_parting_command_reopens_the_same_session_in_the_same_store(parting_command, tmp_path):
    flags = ["--session", "my trip; $HOME", "--store", str(tmp_path / "other store.db")]

    assert parting_command(*flags) == ["turnkeep", "chat", *flags]
    assert parting_command("--session", "trip") == ["turnkeep", "chat", "--session", "trip"]


def test_options_with_no_command_and_no_terminal_point_to_ask(cli):
    result = cli("--workspace", ".")

    assert (result.exit_code, "use `turnkeep ask`" in result.stderr) == (2, True)
    assert "Commands:" in cli().output
