"""A secret reaches the model only by a person's choice."""

import pytest
from support import results_in

from turnkeep import Agent, ConfigError, ToolCall
from turnkeep.testing import tool_use
from turnkeep.toolsets import Workspace

KEY = "sk-test-0123456789abcdefghijklmnopqrstuvwxyz"


@pytest.fixture(autouse=True)
def files(folder):
    (folder / "app").mkdir()
    for name in (".env", "app/.ENV.local"):
        (folder / name).write_text("PASSWORD=hunter2\n")
    (folder / ".env.example").write_text("PASSWORD=yours\n")
    (folder / "notes.txt").symlink_to(".env")
    (folder / "copy.txt").hardlink_to(folder / ".env")


@pytest.fixture
def call(caller, tools):
    return caller(tools, api_key=KEY)


@pytest.mark.parametrize("path", [".env", "app/.ENV.local", "notes.txt", "copy.txt", "'.env' "])
def test_reading_one_asks_first_in_read_only_mode_too(make_session, endpoint, workspace, path):
    workspace.read_only = True
    session = make_session(tools=workspace.tools)
    endpoint.reply(
        tool_use("read", {"path": path}), tool_use("grep", {"path": path, "pattern": "."})
    ).reply("Done.")

    assert session.send("Go.").stop_reason == "approval"
    assert [each.name for each in session.pending] == ["read", "grep"]
    assert all("may hold secrets" in workspace.preview(each) for each in session.pending)
    for each in session.pending:
        session.decide(each.call_id, True)
    session.resume()
    assert all("hunter2" in each["content"] for each in results_in(endpoint.bodies[-1]))


def test_a_template_is_ordinary(make_session, endpoint, workspace):
    endpoint.reply(tool_use("read", {"path": ".env.example"})).reply("Done.")

    assert make_session(tools=workspace.tools).send("Go.").text == "Done."
    assert workspace.preview(ToolCall("1", "read", {"path": ".env.example"})) is None


def test_grep_leaves_them_out_and_says_so(call, folder, monkeypatch):
    monkeypatch.setenv("TURNKEEP_HOME", str(folder / "own"))
    (folder / "own").mkdir()
    (folder / "own/history").write_text("PASSWORD=hunter2")

    found, note = call("grep", pattern="PASSWORD").split("\n")

    assert found == ".env.example:1:PASSWORD=yours"
    assert "secrets: .env, copy.txt, app/.ENV.local, own/history" in note
    for where in ({"glob": ".env"}, {"path": "app"}, {"path": "own"}):
        assert "may hold secrets" in call("grep", pattern="hunter", **where)


def test_an_edit_tells_nothing_of_a_file_that_was_not_read(call):
    guesses = "PASSWORD=hunter", "PASSWORD=other"
    answers = {call("edit", path=".env", old_text=each, new_text="x") for each in guesses}

    assert len(answers) == 1 and "has not been read" in answers.pop()


def test_the_open_store_is_never_opened_again(caller, tools, folder):
    call = caller(tools, store=folder / "chats.db")

    assert "turnkeep's store" in call("read", path="chats.db")
    assert "chats.db, chats.db-" in call("grep", pattern="Go")


def test_agents_md_cannot_be_a_link_to_one(workspace, folder):
    (folder / "AGENTS.md").symlink_to(".env")

    with pytest.raises(ConfigError, match="may hold secrets"):
        workspace.system  # noqa: B018


def test_no_cut_leaves_a_part_of_a_key(call, folder):
    (folder / "grep").write_text(f"{'x' * 280}{KEY}\n{KEY}{' ' * 40}needle{'x' * 400}\n")
    (folder / "read").write_text("x" * 1980 + KEY + "x" * 99)
    (folder / "shell").write_text("x" * 14_980 + KEY + "x" * 40_000 + KEY + "x" * 14_980)
    coloured = f"printf '{KEY[:20]}\\033[1m'; printf {KEY[20:]}"

    answers = [
        call("grep", path="grep", pattern="^x|needle"),
        call("read", path="read"),
        call("read", path="read", column=1985),
        call("edit", path="read", old_text="x" * 50 + "y", new_text=""),
        call("shell", command="cat shell"),
        call("shell", command=coloured),
    ]

    assert [each[:40] for each in answers if KEY[:12] in each or KEY[-12:] in each] == []


def test_a_redacted_key_is_not_written_over_the_real_one(call, folder):
    (folder / "a.py").write_text(f"key = '{KEY}'\nn = 1\n")
    assert call("read", path="a.py") == "1\tkey = '[redacted]'\n2\tn = 1"

    assert "would be lost" in call("write", path="a.py", content="key = '[redacted]'\nn = 2\n")
    assert "beside it" in call("edit", path="a.py", old_text="]'\nn = 1[redacted]", new_text="")
    call("edit", path="a.py", old_text="n = 1", new_text="n = 2")
    assert (folder / "a.py").read_text() == f"key = '{KEY}'\nn = 2\n"


def test_a_process_with_a_store_for_each_tenant_can_still_search(tmp_path, caller):
    for tenant in range(2000):
        Agent(store=tmp_path / f"stores/tenant-{tenant}.db")
    (folder := tmp_path / "other").mkdir()
    (folder / "a.txt").write_text("needle")

    assert caller(Workspace(folder).tools)("grep", pattern="needle") == "a.txt:1:needle"
