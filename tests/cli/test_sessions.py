import json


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
