import json
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from support import WEATHER_TOOLS

from turnkeep import Agent, ConfigError, ProviderError, save_settings

KEY = "sk-fake-0123456789"
SAMPLE = """# Mine.
max_tokens = 500  # Short, please.
preset = "fast"

[presets.fast]
# The small one.
model = "small"

[profiles.mine]
extends = "ollama"
"""


@pytest.fixture
def file(home):
    home.mkdir()
    return home / "config.toml"


@pytest.fixture
def shown(cli):
    return lambda *flags: json.loads(cli("config", "show", "--json", *flags).stdout)


def test_each_level_beats_all_below_it(endpoint, file, monkeypatch):
    levels = ["environment", "config.toml", "preset p", "agent", "session", "turn"]
    for count in range(1, len(levels) + 1):
        given = {
            level: {"base_url": f"{endpoint.url}/{at}"} if at < count else {}
            for at, level in enumerate(levels)
        }
        file.write_text("")
        monkeypatch.setenv("ANTHROPIC_BASE_URL", given["environment"]["base_url"])
        save_settings(given["config.toml"])
        save_settings(given["preset p"], "p")
        with Agent(preset="p", model="m", **given["agent"]) as agent:
            session = agent.session()
            session.configure(**given["session"])
            with pytest.raises(ProviderError, match="404"):
                session.send("Hi", **given["turn"])

        assert endpoint.other_requests[-1].path == f"/{count - 1}/v1/messages"
        assert session.config.sources["base_url"] == levels[min(count, 5) - 1]


def test_the_library_reads_the_file_only_when_given_a_preset(file):
    file.write_text(SAMPLE)

    assert Agent().config["max_tokens"] is None
    assert [Agent(preset="default").config[key] for key in ("max_tokens", "model")] == [
        500,
        "small",
    ]


def test_a_named_preset_replaces_the_usual_one(file, shown):
    file.write_text(f"{SAMPLE}[presets.other]\ntimeout = 5\n")

    config = shown("--preset", "other")

    assert config["timeout"] == {"value": 5, "source": "preset other"}
    assert config["model"]["source"] == "default"
    assert config["max_tokens"] == {"value": 500, "source": "config.toml"}


def test_show_names_each_source_and_hides_the_key(cli, file, shown, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    file.write_text(f'request_options = {{ metadata = {{ user_id = "{KEY}" }} }}\n{SAMPLE}')

    config = shown("--set", "max_retries=0")

    assert config["api_key"] == {"value": "[redacted]", "source": "environment"}
    assert config["max_retries"] == {"value": 0, "source": "flag"}
    assert config["model"] == {"value": "small", "source": "preset fast"}
    assert config.keys() == Agent().settings.keys()
    assert KEY not in json.dumps(config) + cli("config", "show").output


def test_a_preset_for_another_endpoint_inherits_no_key(endpoint, file, cli):
    file.write_text(f'api_key = "{KEY}"\n[presets.p]\nbase_url = "{endpoint.url}"\n')
    endpoint.reply("Hello")

    assert cli("ask", "--preset", "p", "Hi").stdout == "Hello\n"
    assert KEY not in str([each.headers for each in endpoint.requests + endpoint.other_requests])


@pytest.mark.parametrize("mark", ["", "\ufeff"], ids=["plain", "BOM"])
@pytest.mark.parametrize("ending", ["\n", "\r\n"], ids=["LF", "CRLF"])
def test_set_keeps_comments_line_endings_and_the_mark(cli, file, shown, mark, ending):
    def saved(text):
        return (mark + text.replace("\n", ending)).encode()

    file.write_bytes(saved(SAMPLE))

    cli("config", "set", "Max-Tokens", "600")
    cli("config", "set", "--preset", "fast", "model=tiny")

    assert file.read_bytes() == saved(SAMPLE.replace("500", "600").replace('"small"', '"tiny"'))
    assert (shown()["max_tokens"]["value"], shown()["model"]["value"]) == (600, "tiny")


@pytest.mark.parametrize(
    "text",
    [
        "",
        "timeout = 5",
        "[presets.p]\ntimeout = 5",
        "presets = { p = { timeout = 5 } }\n",
        "[presets]\np = { timeout = 5 }\n",
        "[presets.p]\ntimeout = 5\n[app]\nx = 1\n[presets.q]\n[presets.p.headers]\na = 'b'\n",
    ],
)
def test_a_value_lands_in_the_right_table_however_the_file_is_laid_out(file, text):
    file.write_text(text)
    values = {"capabilities": {"images": True}, "max_tokens": 7, "betas": ["a"]}

    for preset in ("p", "new one", None):
        save_settings(values, preset, make_default=preset == "p")

    expected = tomllib.loads(text) | values | {"preset": "p"}
    presets = expected.setdefault("presets", {})
    presets |= {"p": presets.get("p", {}) | values, "new one": values}
    assert tomllib.loads(file.read_text()) == expected


def test_a_layout_that_would_be_edited_wrongly_is_left_alone(file):
    file.write_text(text := "presets.p.timeout = 5\npresets.p.model = 'm'\nmax_retries = 1\n")

    with pytest.raises(ConfigError, match="cannot be changed safely"):
        save_settings({"capabilities": {"images": True}, "max_tokens": 7}, "new", make_default=True)

    assert file.read_text() == text


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["set", "max_token", "5"], "Did you mean 'max_tokens'"),
        (["set", "max_tokens", "-5"], "max_tokens"),
        (["set", "max_tokens"], "KEY VALUE"),
        (["set", "profile", "olama"], "Did you mean 'ollama'"),
        (["set", "preset", "fsat"], "Did you mean 'fast'"),
        (["set", "--preset", "new", "profile", "ollama"], "needs a base_url"),
        (["set", "--preset", "fast", "preset", "fast"], "top of the file"),
        (["set", "--default", "timeout", "5"], "needs a name"),
        (["set", "request_options", '{"thinking": null}'], "no null"),
        (["unset", "max_token"], "Did you mean 'max_tokens'"),
        (["unset", "--preset", "fsat", "model"], "Did you mean 'fast'"),
    ],
)
def test_a_bad_change_is_explained_and_writes_nothing(cli, file, arguments, words):
    file.write_text(SAMPLE)

    result = cli("config", *arguments)

    assert (result.exit_code, file.read_text()) == (2, SAMPLE)
    assert words in result.stderr


@pytest.mark.parametrize("preset", [None, "p"])
def test_a_saved_key_does_not_follow_a_new_base_url(file, preset):
    save_settings({"api_key": KEY}, preset)

    with pytest.raises(ConfigError, match="would now go to") as caught:
        save_settings({"base_url": "http://127.0.0.1:1"})

    assert KEY not in str(caught.value)
    save_settings({"base_url": "http://127.0.0.1:1", "api_key": "another"}, preset)


def test_a_key_is_read_unseen_and_kept_from_other_users(cli, file):
    file.write_text('api_key_env = "OLD"\n')
    file.chmod(0o644)

    result = cli("config", "set", "api_key", "-", stdin=f"{KEY}\n")

    assert tomllib.loads(file.read_text()) == {"api_key": KEY}
    assert KEY not in result.output
    assert os.name == "nt" or file.stat().st_mode & 0o777 == 0o600


def test_a_piped_key_is_read_with_no_prompt(file):
    command = [sys.executable, "-m", "turnkeep", "config", "set", "api_key", "-"]

    done = subprocess.run(command, input=f"{KEY}\r\n", capture_output=True, text=True, check=True)

    assert tomllib.loads(file.read_text()) == {"api_key": KEY}
    assert done.stderr == f"Saved in {file}.\n"


@pytest.mark.parametrize("piped", [b"", b"\n", b"\xff\n", b"k" * 2**21], ids=len)
def test_a_pipe_with_no_usable_value_leaves_the_saved_key(cli, file, piped):
    file.write_text(saved := f'api_key = "{KEY}"\n')

    assert cli("config", "set", "api_key", "-", stdin=piped).exit_code == 2
    assert file.read_text() == saved


def test_a_file_with_two_faults_can_be_mended_one_at_a_time(cli, file):
    file.write_text('max_token = 5\ntimeout = "long"\n')

    assert cli("config", "unset", "max_token").exit_code == 0
    assert cli("config", "set", "timeout", "5").exit_code == 0
    assert cli("config", "show").exit_code == 0


def test_a_failed_write_leaves_the_old_file_and_nothing_else(file, monkeypatch):
    def disk_full(_):
        raise OSError(28, "No space left on device")

    file.write_text(SAMPLE)
    monkeypatch.setattr(os, "fsync", disk_full)

    with pytest.raises(ConfigError, match="No space left"):
        save_settings({"timeout": 5})

    assert ([*file.parent.iterdir()], file.read_text()) == ([file], SAMPLE)


def test_a_linked_file_stays_a_link(cli, file, tmp_path):
    file.symlink_to(target := tmp_path / "dotfiles.toml")

    cli("config", "set", "timeout", "5")

    assert (file.is_symlink(), target.read_text()) == (True, "timeout = 5.0\n")
    assert cli("config", "path").stdout == f"{file}\n"


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ("# これは日本語の文章です。".encode("shift_jis"), "save it as UTF-8"),
        (b"a." * 60_000 + b"a = 1", "more than 32 dotted parts"),
        (b"[" + b"'a' . \"b\"." * 20_000 + b"a]", "more than 32 dotted parts"),
        (b"a = {" + b"a." * 60_000 + b"a = 1}", "more than 32 dotted parts"),
        (f'\napi_key = "{KEY}'.encode(), "not valid TOML"),
        (b"a = " + b"[" * 5000, "not valid TOML"),
        (b"#" * 2**21, "over 1 MiB"),
        (b"presets = 5", "[presets.NAME]"),
        (b"[preset.fast]\nmodel = 'm'", "[presets.NAME]"),
        (b"MAX_TOKENS = 5", "Did you mean 'max_tokens'"),
        (b"preset = 'p'\n[presets.p]\ntimeout = 'long'", "In preset p of"),
        (b"timeout = 2027-01-01", "timeout"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unusable_file_is_named_with_its_fault(cli, file, data, words):
    file.write_bytes(data)

    result = cli("config", "show")

    assert result.exit_code == 2
    assert words in result.stderr
    assert str(file) in result.stderr
    assert KEY not in result.stderr


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_an_edit_keeps_the_encoding_and_only_a_guess_is_named(cli, file, shown, caplog, encoding):
    file.write_bytes("# Café\r\nmax_tokens = 5\r\n".encode(encoding))

    assert shown()["max_tokens"]["value"] == 5
    assert caplog.text.count("Windows-1252") == (encoding == "cp1252")
    cli("config", "set", "max_tokens", "-", stdin="7\r\n".encode(encoding))

    assert file.read_bytes() == "# Café\r\nmax_tokens = 7\r\n".encode(encoding)


def test_a_layout_that_would_take_minutes_to_edit_is_refused(cli, file):
    file.write_text("".join(f"presets.p{number}.timeout = 1\n" for number in range(300)))

    assert "[presets.NAME]" in cli("config", "set", "timeout", "5").stderr


def test_a_value_that_the_code_page_lacks_is_not_mangled(cli, file, caplog):
    file.write_bytes("# Café\n".encode("cp1252"))

    cli("config", "set", "model", "模型")

    assert file.read_text("utf-8") == '# Café\nmodel = "模型"\n'
    assert "now saved as UTF-8" in caplog.text


def test_a_piped_value_is_taken_whole_but_a_key_without_the_notes_below_it(cli, file):
    cli("config", "set", "capabilities", "-", stdin='{\n  "images": true\n}\n')
    cli("config", "set", "api_key", "-", stdin=f"{KEY}\nlogin: me\n")

    assert tomllib.loads(file.read_text()) == {"capabilities": {"images": True}, "api_key": KEY}


def test_a_tools_file_saved_on_windows_gives_the_same_tools(ask, endpoint, tmp_path):
    windows = tmp_path / "tools.py"
    windows.write_text(Path(WEATHER_TOOLS).read_text("utf-8"), "utf-8-sig", newline="\r\n")
    endpoint.reply("One").reply("Two")

    ask("--tools", WEATHER_TOOLS, "Hi")
    ask("--tools", windows, "Hi")

    assert endpoint.bodies[0]["tools"] == endpoint.bodies[1]["tools"]


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@pytest.mark.parametrize(
    ("line", "offered"), [("doc", "doctor"), ("config set max_tok", "max_tokens")]
)
def test_completion_works_in_a_real_shell(line, offered):
    script = f"""eval "$(turnkeep completion bash)"
        COMP_WORDS=(turnkeep {line}); COMP_CWORD={len(line.split())}
        _turnkeep_completion turnkeep; echo "${{COMPREPLY[@]}}" """
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"

    done = subprocess.run(
        ["bash", "-c", script], env=os.environ | {"PATH": path}, capture_output=True, text=True
    )

    assert done.stdout.split() == [offered]
