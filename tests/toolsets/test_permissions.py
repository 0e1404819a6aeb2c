import pytest

from turnkeep import ConfigError, Tool, ToolCall, ToolError
from turnkeep.testing import tool_use
from turnkeep.toolsets import Permissions, Workspace


def review(workspace, name, **arguments):
    return workspace.review(ToolCall("1", name, arguments))


@pytest.mark.parametrize(
    "command",
    [
        "git diff",
        "git  diff --stat 'a b' *.py",
        '"git" diff 2>&1 | head -n 3',
        "git diff >/dev/null && (make test; ! head x) # note",
        "git diff\nmake test",
    ],
)
def test_a_command_whose_parts_are_all_allowed_runs(folder, command):
    workspace = Workspace(folder, allow=["shell(git diff *),shell(head *) shell(make test)"])

    assert review(workspace, "shell", command=command).is_allowed


@pytest.mark.parametrize(
    "command",
    [
        *(f"git diff{joint}touch x" for joint in ("; ", " && ", " || ", " | ", " & ", "\n")),
        *(f"git diff {word}" for word in ("$(touch x)", "`touch x`", '"$(touch x)"', "<(touch x)")),
        *(f"git diff {word}" for word in ("> x", ">> x", "&> x", ">&x", "2>&1 >x", "< x", "$X")),
        "git diff\n\\\ntouch x",
        "git diff <<E\n$(touch x)\nE",
        "git diff | git diff > x",
        "PAGER=touch git diff",
        "git difftool",
        "git 'diff x'",
        "./git diff",
        "git diff 'unended",
        "git() { touch x; }; git diff",
        "git diff" + " && git diff" * 5000,
        "",
    ],
    ids=lambda command: command[:40],
)
def test_a_rule_covers_nothing_that_it_does_not_say(folder, command):
    workspace = Workspace(folder, allow=["shell(git diff *)"])

    assert not review(workspace, "shell", command=command).is_allowed


@pytest.mark.parametrize("command", ["rm x", "ls; /bin/rm -r x", "'r'm x", "\\rm x | cat", "rm"])
def test_a_denial_beats_every_allowance(coder, put, folder, command):
    put({"x": ""})
    denier = coder(mode="auto", allow=["shell"], deny=["shell(rm *)"])

    assert "shell(rm *) denies" in denier.sh(command)
    assert denier.asked == [] and (folder / "x").exists()


@pytest.mark.parametrize(
    "command", ["echo $(rm x)", "sh -c 'rm x'", "env rm x", "r{m,} x", "/bin/r? x", "ls > y"]
)
def test_what_could_hide_a_denied_command_asks(folder, command):
    guarded = Workspace(folder, allow=["shell"], deny=["shell(rm *)"])

    assert "could hide" in review(guarded, "shell", command=command).reason
    assert review(Workspace(folder, allow=["shell"]), "shell", command=command).is_allowed


@pytest.mark.parametrize(
    ("command", "offer"),
    [
        ("pytest tests -q", "`pytest *`"),
        ("git commit -m 'a b' && ruff check", "`git commit *` and `ruff *`"),
        ("python -m pytest x", "`python -m pytest *`"),
        ("uv run mypy src", "`uv run mypy *`"),
        ("python -c 'print(1)'", "`python -c 'print(1)'`"),
        ("sudo make install", "`sudo make install`"),
        ("rm -r build", "`rm -r build`"),
        ("rm *.o", ""),
        ("echo $(date)", ""),
    ],
)
def test_the_rule_on_offer_is_narrow_and_does_allow_the_command(workspace, command, offer):
    asked = review(workspace, "shell", command=command)
    workspace.permissions.allow(*asked.rules)

    assert asked.offer == offer
    assert review(workspace, "shell", command=command).is_allowed == bool(offer)


def test_a_saved_rule_holds_for_that_project_alone_and_lives_outside_it(folder, tmp_path):
    first = Permissions.of_user(folder)
    first.allow("shell(pytest *)", save=True)
    first.allow("write")

    assert [*map(str, Permissions.of_user(folder).allowed)] == ["shell(pytest *)"]
    assert Permissions.of_user(tmp_path).allowed == [] == list(folder.iterdir())


@pytest.mark.parametrize(
    "rule",
    ["shell(ls", "shell()", "task(x)", "shell(a && b)", "shell('a)", "read(!a)", "read(../a)"],
)
def test_a_rule_that_could_never_match_is_refused(rule):
    with pytest.raises(ConfigError, match="is not a rule"):
        Permissions(deny=[rule])


@pytest.mark.usefixtures("sandbox")
def test_a_rule_lifts_the_sandbox_only_in_ask_mode(coder, folder):
    allowed = coder(mode="auto", allow=["shell"])

    allowed.sh("touch ../out"), allowed.sh("touch ../out", access="full")
    allowed.workspace.mode = "read-only"
    assert "Read-only mode" in allowed.sh("touch ../out", access="full")
    assert len(allowed.asked) == 1 and not (folder.parent / "out").exists()

    allowed.workspace.mode = "ask"
    allowed.sh("touch ../out")
    assert len(allowed.asked) == 1 and (folder.parent / "out").exists()


def test_a_path_rule_covers_edit_and_write_by_the_real_path(coder, folder):
    (folder / "docs").mkdir()
    (folder / "docs/up").symlink_to("..")
    writer = coder(allow=["edit(docs/**)"], deny=["edit(docs/fixed.md)"])

    for path in ("docs/a.md", "docs/../b", "docs/up/c", "docs/FIXED.md", "docs/.mcp.json"):
        writer.call("write", path=path, content="")

    assert [each.title for each in writer.asked] == [
        "Create b",
        "Create c",
        "Create docs/.mcp.json",
    ]
    assert sorted(each.name for each in (folder / "docs").iterdir()) == ["a.md", "up"]


def test_auto_mode_edits_unasked_but_not_what_runs_later(coder, folder):
    (folder / "shared").mkdir()
    (folder / ".claude").symlink_to("shared")
    auto = coder(mode="auto")

    for path in ("a.py", ".mcp.json", ".VSCode/tasks.json", "shared/settings.json", ".env"):
        auto.call("write", path=path, content="")

    assert len(auto.asked) == 4 and not any(each.rules for each in auto.asked)
    assert [each.name for each in folder.rglob("*") if each.is_file()] == ["a.py"]


def test_a_file_denied_to_read_is_closed_to_read_and_grep(coder, put, folder):
    put({"hr/pay.csv": "needle", "a": "needle"})
    (folder / "link").symlink_to("hr/pay.csv")
    reader = coder(allow=["read"], deny=["read(hr/)"])

    for path in ("hr/pay.csv", "link", f"{folder}/hr/../hr/pay.csv"):
        assert "denies" in reader.call("read", path=path)
        assert "denies" in reader.call("grep", path=path, pattern=".")
    assert reader.call("grep", pattern="needle").startswith("a:1:needle\n[Not searched")
    assert "rules deny reading them: hr/pay.csv" in reader.call("grep", pattern="absent")


def test_read_leaves_the_workspace_only_with_approval(coder, put, tmp_path):
    put({"lib/a": "one", "lib/b": "two", "lib/.env": "private"}, tmp_path)
    reader = coder()

    assert "one" not in reader.call("read", path="../lib/a")
    reader.workspace.permissions.allow(*reader.asked[0].rules)

    assert reader.call("read", path="../lib/b") == "1\ttwo"
    assert "private" not in reader.call("read", path="../lib/.env")
    assert [each.text for each in reader.asked] == [f"{tmp_path}/lib/a", f"{tmp_path}/lib/.env"]


def test_rules_hold_for_the_agents_other_tools(coder):
    tools = [Tool(lambda: "ran", name=name, approval=name != "c") for name in "abc"]
    user = coder(tools=tools, allow=["a"], deny=["c"])

    assert [user.call(name) == "ran" for name in "abc"] == [True, False, False]
    assert [each.rules for each in user.asked] == [("b",)]
    with pytest.raises(ToolError):
        user.workspace.permissions.check_tool("c")


def test_an_edit_that_cannot_succeed_asks_nobody(coder, put, folder):
    put({"a": "one one", "unread": "x", "locked": "x"})
    (folder / "locked").chmod(0o444)
    editor = coder()
    editor.call("read", path="a"), editor.call("read", path="locked")
    cases = {
        "not in the file": ("a", "two"),
        "more than once": ("a", "one"),
        "has not been read": ("unread", "x"),
        "write-protected": ("locked", "x"),
        "There is no": ("missing", "x"),
        "outside": ("../a", "x"),
    }

    for cause, (path, old) in cases.items():
        assert cause in editor.call("edit", path=path, old_text=old, new_text="y")
    assert editor.asked == []


def test_an_edit_that_an_earlier_call_makes_possible_still_asks(coder, put, folder):
    put({"a": "one"})
    editor = coder()

    editor.turn(
        tool_use("read", {"path": "a"}),
        tool_use("edit", {"path": "a", "old_text": "one", "new_text": "two"}),
    )

    assert [each.change.after for each in editor.asked] == ["two"]
    assert (folder / "a").read_text() == "one"


def test_an_editors_unsaved_text_is_read_and_edited(coder, put, folder):
    class Editor(dict):
        read, write = dict.get, dict.__setitem__

    put({"a": "saved\r\n"})
    editor = coder(mode="auto", buffers=(buffers := Editor({folder / "a": "saved\nunsaved\n"})))

    assert editor.call("read", path="a") == "1\tsaved\n2\tunsaved"
    editor.call("edit", path="a", old_text="unsaved", new_text="edited")

    assert buffers[folder / "a"] == (folder / "a").read_bytes().decode() == "saved\r\nedited\r\n"


def test_a_rename_takes_one_approval_and_a_dependent_edit_waits_for_it(
    make_agent, endpoint, workspace, folder
):
    session = workspace.equip(make_agent()).session("test")
    edit = tool_use("edit", {"path": "a", "old_text": "one", "new_text": "two"})
    endpoint.reply(*(tool_use("write", {"path": name, "content": "one"}) for name in "ab"), edit)
    endpoint.reply("Done.")
    questions = []

    session.send("Go.")
    while pending := session.pending:
        for call in pending:
            if not (review := workspace.review(call)).is_allowed:
                questions.append(review.title)
                workspace.permissions.allow(*review.rules)
            session.decide(call.call_id, True)
        session.resume()

    assert questions == ["Create a"] and (folder / "a").read_text() == "two"


def test_a_call_that_comes_to_need_approval_pauses_the_turn(make_session, endpoint, tools, put):
    put({"a": "one"})
    session = make_session(tools=tools)
    edit = tool_use("edit", {"path": "a", "old_text": "one", "new_text": "two"})
    endpoint.reply(tool_use("read", {"path": "a"}), edit).reply("Done.")

    assert session.send("Go.").stop_reason == "approval"
    session.decide(session.pending[0].call_id, True)
    session.resume()

    assert "Changed a." in str(endpoint.bodies[-1])
