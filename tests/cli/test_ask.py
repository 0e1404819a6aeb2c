import json
import os
import signal
import subprocess

import pytest
from support import WEATHER_TOOLS, assert_append_only, flat, run_turnkeep, turnkeep_command

from turnkeep.local.server import BUILT_IN
from turnkeep.testing import ScriptedEndpoint, thinking, tool_use


def script_a_turn(endpoint):
    endpoint.reply(thinking("Need it."), "Checking.", tool_use("get_weather", {"city": "Lima"}))
    return endpoint.reply("Mild.")


def test_in_a_pipe_standard_output_holds_only_the_answer(endpoint, ask):
    script_a_turn(endpoint)

    result = ask("--tools", WEATHER_TOOLS, "Weather in Lima?")

    assert (result.exit_code, result.stdout) == (0, "Mild.\n")
    assert all(part in result.stderr for part in ("Need it.", "get_weather", "overcast", "20 in"))


def test_on_a_terminal_the_answer_streams_and_no_escape_gets_through(endpoint):
    pty = pytest.importorskip("pty")
    endpoint.reply(
        thinking("\x1b]0;title\x07"), "Early \x1b[2J\x9b1m", fault="stall", at="message_delta"
    )
    ours, theirs = pty.openpty()
    command = turnkeep_command("ask", "--base-url", endpoint.url, "Hi")

    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        shown = b""
        while b"1m" not in shown.partition(b"Early")[2]:
            shown += os.read(ours, 4096)
        process.send_signal(signal.SIGINT)
    os.close(ours)
    os.close(theirs)

    assert process.returncode == 130
    assert not any(escape in shown for escape in (b"\x1b]0", b"\x1b[2J", b"\xc2\x9b", b"\x07"))


def test_continue_in_a_new_process_keeps_the_settings_and_the_bytes(endpoint, ask):
    script_a_turn(endpoint).reply("Still mild.")
    ask(
        "--tools",
        WEATHER_TOOLS,
        "--system",
        "Be brief.",
        "--set",
        "max_tokens=2000",
        "Weather in Lima?",
    )

    result = run_turnkeep("ask", "--continue", "--tools", WEATHER_TOOLS, "And now?")

    assert (result.stdout, endpoint.bodies[-1]["max_tokens"]) == ("Still mild.\n", 2000)
    assert_append_only(endpoint.bodies)
    earlier, later = (
        request.data.partition(b'"messages":')[2] for request in endpoint.requests[1:]
    )
    assert later.startswith(earlier[: earlier.index(b"overcast")])


def test_continue_takes_only_this_folders_session(endpoint, ask, tmp_path, monkeypatch):
    endpoint.reply("Ok")
    ask("Hi")
    monkeypatch.chdir(tmp_path)

    assert ask("--continue", "Again").exit_code == 2


def test_continue_with_no_prompt_resumes(endpoint, ask):
    endpoint.fail(401).reply("Ok")

    assert [ask("Hi").exit_code, ask("--continue").stdout] == [1, "Ok\n"]


@pytest.mark.parametrize("piped", [b"one\ntwo\n", b"\xef\xbb\xbfone\r\ntwo\r\n\r\n"])
def test_piped_input_is_added_to_the_prompt(endpoint, ask, piped):
    endpoint.reply("Ok")

    ask("Sum up", stdin=piped)

    assert flat(endpoint.bodies[0])[0][1]["text"] == "Sum up\n\none\ntwo"


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_input_piped_by_windows_is_read_and_a_guess_is_named(endpoint, ask, caplog, encoding):
    endpoint.reply("Ok")

    ask(stdin="José;Zürich\r\n".encode(encoding))

    assert flat(endpoint.bodies[0])[0][1]["text"] == "José;Zürich"
    assert ("standard input is not Unicode" in caplog.text) == (encoding == "cp1252")


def test_a_pipe_gets_utf_8_with_nothing_changed_but_escape_sequences(endpoint):
    kept = "Привет 你好\f1\r2\r\n\u2067שמש\u2069\b\x85"
    endpoint.reply(f"\x1b[1;31m{kept}\x1b[0m\x1b]0;title\x07")
    command = turnkeep_command("ask", "--base-url", endpoint.url, "Hi")
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}

    printed = subprocess.check_output(command, stdin=subprocess.DEVNULL, env=environment)

    assert printed == f"{kept}\n".encode()


def test_json_gives_one_object_for_an_answer_and_for_an_error(endpoint, ask):
    endpoint.reply("Ok").fail(401, "authentication_error")

    answer, failure = (json.loads(ask("--json", "Hi").stdout) for _ in range(2))

    assert answer.keys() == {
        "session",
        "text",
        "reasoning",
        "stop_reason",
        "usage",
        "messages",
        "denied",
    }
    del failure["error"]["message"]
    assert failure["error"] == {
        "category": "authentication",
        "retryable": False,
        "status": 401,
        "provider_request_id": "req_2",
    }


@pytest.mark.parametrize(
    ("reason", "status"), [("stop_sequence", 0), ("max_tokens", 3), ("refusal", 3)]
)
def test_exit_status_tells_whether_there_is_an_answer(endpoint, ask, reason, status):
    endpoint.reply("Some", stop_reason=reason)

    assert ask("Hi").exit_code == status


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "no prompt"),
        (["--set", "max_token=5", "Hi"], "Did you mean 'max_tokens'"),
        (["--set", "betas=a,b", "Hi"], "write JSON"),
        (["--set", "streaming", "Hi"], "KEY=VALUE"),
        (["--tools", "missing.py", "Hi"], "no tools file"),
        (["--local", "Hi"], "Leave out"),
    ],
)
def test_wrong_usage_is_status_2_and_leaves_no_session(ask, cli, arguments, words):
    result = ask(*arguments)

    assert (result.exit_code, words in result.stderr) == (2, True)
    assert cli("sessions", "list", "--json").stdout == "[]\n"


def test_no_key_and_no_endpoint_downloads_nothing(cli, home):
    result = cli("ask", "Hi")

    assert (result.exit_code, "--local" in result.stderr) == (2, True)
    assert not home.exists()


def test_no_store_keeps_nothing(endpoint, ask, home):
    endpoint.reply("Ok")

    assert ask("--no-store", "--no-stream", "Hi").stdout == "Ok\n"
    assert not (home / "sessions.db").exists()


def test_key_given_by_flag_is_sent_and_not_stored(endpoint, ask, home):
    endpoint.reply("Ok")

    ask("--set", "api_key=sk-flag-secret", "Hi")

    assert endpoint.requests[0].headers["authorization"] == "Bearer sk-flag-secret"
    assert not any(
        b"sk-flag-secret" in file.read_bytes() for file in home.rglob("*") if file.is_file()
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_tools_file_offers_its_own_public_functions_however_it_was_saved(
    endpoint, ask, tmp_path, encoding
):
    file = tmp_path / "tools.py"
    source = (
        'from os.path import join\nprint("noise")\ndef _hidden(): ...\ndef size():\n  "Größe"\n'
    )
    file.write_text(source, encoding, newline="\r\n")
    endpoint.reply("Ok")

    assert ask("--tools", file, "Hi").stdout == "Ok\n"
    assert [(t["name"], t["description"]) for t in endpoint.bodies[0]["tools"]] == [
        ("size", "Größe")
    ]


def test_proxy_in_a_tools_file_is_not_taken_for_a_decorated_function(endpoint, ask, tmp_path):
    (file := tmp_path / "tools.py").write_text(
        "import functools\n"
        "class Proxy:\n"
        "    def __call__(self): ...\n"
        "    def __getattr__(self, name): return Proxy()\n"
        "client = Proxy()\n"
        "@functools.cache\n"
        "def size(): ...\n"
        "alias = size\n"
    )
    endpoint.reply("Ok")

    ask("--tools", file, "Hi")

    assert [tool["name"] for tool in endpoint.bodies[0]["tools"]] == ["size"]


def test_broken_tools_file_is_reported_with_its_line(ask, tmp_path):
    (file := tmp_path / "tools.py").write_text("\nimport not_installed\n")

    assert "line 2: ModuleNotFoundError" in ask("--tools", file, "Hi").stderr
    file.write_text("__all__ = 5")
    assert "Cannot load" in ask("--tools", file, "Hi").stderr


def test_attached_file_is_sent_and_citations_are_footnotes(endpoint, ask, tmp_path):
    (file := tmp_path / "notes.txt").write_text("The sky is blue.")
    citation = {
        "type": "char_location",
        "cited_text": "The sky is blue.",
        "document_title": "notes.txt",
    }
    endpoint.reply({"type": "text", "text": "Blue.", "citations": [citation]})

    result = ask("--attach", file, "Colour?")

    assert flat(endpoint.bodies[0])[0][1]["title"] == "notes.txt"
    assert (result.stdout, "[1] notes.txt: “The sky is blue.”" in result.stderr) == (
        "Blue.\n",
        True,
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_schema_gives_json_or_status_3(endpoint, ask, tmp_path, encoding):
    (file := tmp_path / "schema.json").write_text(
        '{"title": "Größen", "type": "array", "items": {"type": "integer"}}', encoding
    )
    endpoint.reply("[1,\n2]").reply("No.")

    assert ask("--schema", file, "Count").stdout == "[1, 2]\n"
    assert ask("--schema", file, "--set", "output_retries=0", "Count").exit_code == 3


def test_effort_given_by_flag_that_the_model_lacks_is_refused(ask):
    result = ask("--set", "anthropic_reasoning_effort=extreme", "Hi")

    assert (result.exit_code, "offered: low" in result.stderr) == (2, True)


def test_preset_given_now_beats_the_endpoint_that_the_session_stored(endpoint, ask, cli, home):
    endpoint.reply("First")
    ask("Hi")

    with ScriptedEndpoint(checks=False) as other:
        other.reply("Second")
        (home / "config.toml").write_text(f'[presets.two]\nbase_url = "{other.url}"\nmodel = "two"')
        assert cli("ask", "--continue", "--preset", "two", "Again").stdout == "Second\n"

    assert other.bodies[0].keys() == {"model", "max_tokens", "messages", "stream"}


def test_structured_answer_is_not_altered_on_its_way_through_a_pipe(endpoint, tmp_path):
    (file := tmp_path / "schema.json").write_text('{"type": "string"}')
    value = "Zürich \u202e \x9b2J"
    endpoint.reply(json.dumps(value))
    flags = "--base-url", endpoint.url, "--model", endpoint.model, "--profile", "anthropic"

    printed = run_turnkeep("ask", *flags, "--schema", file, "Where?").stdout

    assert (json.loads(printed), printed.isascii()) == (value, True)


def test_endless_schema_file_is_refused(ask, tmp_path):
    with (file := tmp_path / "schema.json").open("wb") as opened:
        opened.truncate(2**25)

    result = ask("--schema", file, "Hi")

    assert (result.exit_code, "is over" in result.stderr) == (2, True)


def test_failure_of_the_system_is_json_too_and_stays_text(ask):
    name = "\x1b]0;title\x07" + "a" * 5000

    assert "too long" in json.loads(ask("--json", "--tools", name, "Hi").stdout)["error"]["message"]
    assert "\x1b" not in ask("--tools", name, "Hi").stderr


def test_logged_words_cannot_drive_the_terminal(endpoint, tmp_path):
    (file := tmp_path / "tools.py").write_text(
        "import logging\nlogging.warning('Logged \\x1b]0;title\\x07')\ndef size(): ..."
    )
    endpoint.reply("Ok")

    result = run_turnkeep("ask", "--base-url", endpoint.url, "--tools", file, "Hi")

    assert ("Logged" in result.stderr, "\x1b" in result.stderr) == (True, False)


def test_built_in_model_s_name_is_not_taken_for_a_path(cli, tmp_path, monkeypatch):
    def model(name):
        shown = cli("config", "show", "--json", "--local", "--model", name).stdout
        return json.loads(shown)["model"]["value"]

    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.gguf").touch()

    assert [model(BUILT_IN), model("own.gguf")] == [BUILT_IN, str(tmp_path / "own.gguf")]


def test_answer_that_is_asked_again_reaches_a_pipe_once(endpoint, ask, tmp_path):
    (file := tmp_path / "schema.json").write_text(
        '{"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}'
    )
    endpoint.reply('{"n": "x"}').reply('{"n": 1}')

    result = ask("--schema", file, "Count")

    assert (result.stdout, "asked again" in result.stderr) == ('{"n": 1}\n', True)


def test_user_is_told_of_a_guessed_encoding_and_a_shrunk_image(endpoint, ask, tmp_path):
    pytest.importorskip("PIL.Image").new("RGB", (4000, 100)).save(tmp_path / "wide.png")
    (tmp_path / "a.csv").write_bytes("José;Zürich".encode("cp1252"))
    endpoint.reply("Ok")

    told = ask("-a", tmp_path / "a.csv", "-a", tmp_path / "wide.png", "Look").stderr

    assert "a.csv is not Unicode" in told and "wide.png was shrunk" in told
