import json
import subprocess
import sys


def test_sessions_are_listed_shown_and_deleted(endpoint, ask, cli):
    endpoint.reply("Answer \x1b[2J").fail(400, "invalid_request_error", "Refused")
    ask("--session", "trip", "First prompt")
    ask("--session", "trip", "Second prompt")

    assert "First prompt" in cli("sessions", "list").stdout
    shown = cli("sessions", "show", "trip").stdout
    assert ("Answer" in shown, "Second prompt" in shown, "\x1b" in shown) == (True, False, False)
    assert "Second prompt" in cli("sessions", "show", "trip", "--all").stdout
    stored = json.loads(cli("sessions", "show", "trip", "--json").stdout)
    assert (len(stored["messages"]), len(stored["native_messages"])) == (2, 2)

    assert cli("sessions", "delete", "trip", "missing").exit_code == 2
    assert cli("sessions", "delete", "trip").exit_code == 0
    assert cli("sessions", "show", "trip").exit_code == 2


def test_sessions_are_forked_exported_imported_and_found(endpoint, ask, cli, tmp_path):
    endpoint.reply("Oslo").reply("Rome")
    ask("--session", "trip", "First")
    ask("--session", "trip", "Second")
    elsewhere = "--store", tmp_path / "other.db"

    assert cli("sessions", "fork", "trip", "--at", "-1", "--id", "early").stdout == "early\n"
    found = json.loads(cli("sessions", "search", "first", "rome", "--json").stdout)
    assert [each["id"] for each in found] == ["trip"]
    exported = cli("sessions", "export", "trip").stdout
    assert cli("sessions", "import", "-", *elsewhere, stdin=exported).stdout == "trip\n"
    assert (
        cli("sessions", "show", "trip", *elsewhere).stdout == cli("sessions", "show", "trip").stdout
    )

    cli("sessions", "export", "early", "-o", page := tmp_path / "page.HTML")
    assert page.read_text("utf-8").startswith("<!doctype html>")
    refused = cli("sessions", "import", page)
    assert (refused.exit_code, "jsonl" in refused.stderr) == (2, True)
    assert cli("sessions", "export", "trip", "-o", tmp_path / "no/folder").exit_code == 2


def test_import_of_a_missing_file_says_so_in_plain_words(cli, tmp_path):
    result = cli("sessions", "import", missing := tmp_path / "gone.jsonl")

    assert result.exit_code == 2
    assert result.stderr == f"Error: Cannot read {missing}: No such file or directory.\n"


def test_listing_creates_no_store_and_loads_no_engine(home):
    command = [sys.executable, "-X", "importtime", "-m", "turnkeep", "sessions", "list"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr

    assert "There are no sessions" in imports
    assert [name for name in ("turnkeep.engine", "anthropic", "psycopg") if name in imports] == []
    assert not home.exists()
