import json
from pathlib import Path

import pytest

from turnkeep import ConfigError
from turnkeep.toolsets import McpTools
from turnkeep.toolsets.mcp.servers import from_file

CLEAN = '{"mcpServers": {\n"s": {"command": "./run", "args": ["80"], "env": {"A": "b"}}}}\n'


def read(text):
    return from_file(Path("/project/.mcp.json"), text.encode())


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("mcpServers", "servers"),
        CLEAN.replace("mcpS", "MCPs").replace("args", "Args"),
        CLEAN.replace('"80"', "80"),
        CLEAN.replace('"b"', '"${SET}"').replace("80", "${UNSET:-80}"),
        CLEAN.replace('"s": {', '"off": {"disabled": true}, "s": {"url": null, "autoApprove": [],'),
    ],
)
def test_a_file_as_people_save_it_means_the_same(saved, monkeypatch):
    monkeypatch.setenv("SET", "b")

    assert read(saved) == read(CLEAN)
    assert [(each.command, each.cwd) for each in read(saved)] == [("./run", "/project")]


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_a_file_from_powershell_or_notepad_means_the_same(encoding):
    text = CLEAN.replace('"b"', '"Zürich"')

    assert from_file(Path("/project/.mcp.json"), text.encode(encoding)) == read(text)


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({}, "either"),
        ({"command": "a", "url": "http://a"}, "either"),
        ({"type": "sse", "url": "http://a"}, "not supported"),
        ({"url": "localhost:80"}, "whole"),
        ({"command": "a", "args": "b c"}, r"\$\.args"),
        ({"command": "${NOT_SET_ANYWHERE}"}, "NOT_SET_ANYWHERE is not set"),
        ({"url": "http://a", "headers": {"A": "private\nline"}}, "line break"),
        ("text", "must be an object"),
    ],
)
def test_a_wrong_entry_is_named(entry, cause):
    with pytest.raises(ConfigError, match=cause) as caught:
        read(json.dumps({"mcpServers": {"s": entry}}))

    assert "private" not in str(caught.value)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"\0\1", "save it as UTF-8"),
        (b'{"mcpServers": {},}', "line 1"),
        (b"[" * 100_000, "not valid JSON"),
        (b"{}", "no mcpServers"),
        (b" " * 2**21, "over 1 MiB"),
    ],
    ids=["binary", "comma", "nested", "empty", "large"],
)
def test_a_wrong_file_is_named(folder, data, cause):
    (folder / "m.json").write_bytes(data)

    with pytest.raises(ConfigError, match=cause):
        McpTools(folder / "m.json")


@pytest.mark.parametrize(
    ("source", "options", "cause"),
    [
        (["a.json", "b.json"], {}, "not a list"),
        ({}, {"timeout": 0}, "timeout must be"),
        ({}, {"start_timeout": None}, "start_timeout must be"),
    ],
)
def test_a_wrong_argument_is_named_before_any_server_starts(source, options, cause):
    with pytest.raises(ConfigError, match=cause):
        McpTools(source, **options)
