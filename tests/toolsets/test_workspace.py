import os
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import results_in

from turnkeep import ConfigError, Tool, ToolCall, ToolError
from turnkeep.testing import tool_use
from turnkeep.toolsets import Workspace
from turnkeep.toolsets.workspace import texts


def put(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())


def test_read_numbers_lines_and_says_how_to_go_on(call, folder):
    put(folder, {"a.txt": "\ufeffone\r\ntwo\x0cstill two\r\nthree"})

    assert call("read", path="a.txt") == "1\tone\n2\ttwo\x0cstill two\n3\tthree"
    assert call("read", path="a.txt", limit=1) == "1\tone\n[3 lines in all. Go on with offset=2.]"
    assert call("read", path="a.txt", offset=9) == "error: The file has only 3 lines."


def test_read_shows_an_image(call, folder):
    Image.new("RGB", (4, 4)).save(folder / "shot.PNG")
    put(folder, {"false.png": b"\0\1"})

    assert call("read", path="shot.PNG")[-1]["source"]["media_type"] == "image/png"
    assert "'source'" not in str(call("read", path="false.png"))


def test_what_is_not_a_text_file_is_refused_with_the_cause(call, folder):
    put(folder, {"bin": b"\0\1", "latin": b"caf\xe9", "sub/a": "", "big": b"x" * (2**24 + 1)})
    os.mkfifo(folder / "pipe")
    causes = {"bin": "UTF-8", "latin": "UTF-8", "sub": "folder", "pipe": "ordinary", "big": "MiB"}

    for path, cause in (causes | {"none": "There is no", "a\0b": "null"}).items():
        assert cause in call("read", path=path)


@pytest.mark.parametrize(
    "path", ["../out/key", "ABSOLUTE", "file-link", "dir-link/key", "loop/../dir-link/key"]
)
def test_no_file_tool_leaves_the_folder(call, folder, path):
    put(folder.parent, {"out/key": "private"})
    (folder / "file-link").symlink_to("../out/key")
    (folder / "dir-link").symlink_to("../out")
    (folder / "loop").symlink_to("loop")
    path = path.replace("ABSOLUTE", str(folder.parent / "out/key"))

    answers = [
        call("read", path=path),
        call("list", path=path),
        call("grep", path=path, pattern="."),
        call("write", path=path, content="x"),
        call("edit", path=path, old_text="private", new_text="x"),
    ]

    assert all("outside the workspace" in answer for answer in answers)
    assert call("grep", pattern="private") == "[no match]"
    assert (folder.parent / "out/key").read_text() == "private"


def test_a_dangling_link_does_not_make_a_file_outside(call, folder):
    (folder / "link").symlink_to("../new")

    assert "outside" in call("write", path="link", content="x")
    assert not (folder.parent / "new").exists()


def test_git_hooks_cannot_be_written(call, folder):
    assert "left alone" in call("write", path=".git/hooks/pre-commit", content="x")
    assert not (folder / ".git").exists()


def test_list_and_grep_follow_gitignore(call, folder):
    ignores = {".gitignore": "\ufeffbuild/\r\n*.log\r\n!\r\n", "src/.gitignore": "!keep.log"}
    names = "a.py a.log build/b.py src/c.ts src/keep.log src/drop.log .git/config"
    put(folder, ignores | dict.fromkeys(names.split(), "x\r\nNeedle\r\n") | {"bin": b"\0Needle"})

    assert call("list").split() == [".gitignore", "a.py", "bin", "src/"]
    assert call("list", glob="*.{py,ts}").split() == ["a.py", "src/c.ts"]
    assert call("list", path="build") == "build/b.py"
    assert call("grep", pattern="needle$", ignore_case=True, path="src").split() == [
        "src/c.ts:2:Needle",
        "src/keep.log:2:Needle",
    ]
    assert "not a valid regular expression" in call("grep", pattern="(")


def test_a_search_is_bounded_in_output_and_in_time(call, folder, monkeypatch):
    put(folder, {"a": ("a" * 60 + "!\n") * 5000})

    assert call("grep", pattern="a").endswith("Narrow the search.]")
    monkeypatch.setattr("turnkeep.toolsets.workspace.workspace._SEARCH_SECONDS", 0.5)
    assert "took too long" in call("grep", pattern="(a+)+$")


def test_a_glob_may_begin_with_the_folders_whole_path(call, folder):
    (folder / "sub").mkdir()
    for name in ("a.txt", "sub/b.txt"):
        (folder / name).touch()

    assert call("list", glob=f"{folder}/*.txt") == "a.txt"
    assert call("list", glob=f"{folder}/**/*.txt") == "a.txt\nsub/b.txt"


def test_a_pattern_that_overflows_gives_no_traceback(call):
    assert call("grep", pattern="a{99999999999}").startswith("error: The pattern is not a valid")


def test_writing_to_a_folders_name_makes_no_file_in_its_way(call, folder):
    assert "names a folder" in call("write", path="docs/", content="")
    assert not (folder / "docs").exists()


def test_a_search_imports_nothing_from_the_folder(call, folder, monkeypatch):
    put(folder, {"pathspec.py": "open('ran', 'w')", "json.py": "open('ran', 'w')"})
    monkeypatch.chdir(folder)
    monkeypatch.setenv("PYTHONPATH", ".")

    assert call("list").split() == ["json.py", "pathspec.py"]


def test_an_edit_keeps_endings_mark_mode_and_links(call, folder):
    put(folder, {"a": "\ufeffone\r\ntwo\r\nodd\nend"})
    (folder / "a").chmod(0o750)
    (folder / "link").symlink_to("a")
    call("read", path="link")

    assert call("edit", path="link", old_text="one\ntwo", new_text="1\n2\n3") == "Changed a."
    assert (folder / "a").read_bytes().decode() == "\ufeff1\r\n2\r\n3\r\nodd\nend"
    call("write", path="a", content="new\n")
    assert (folder / "link").read_bytes().decode() == "\ufeffnew\r\n"
    assert (folder / "a").stat().st_mode & 0o777 == 0o750
    assert sorted(os.listdir(folder)) == ["a", "link"]  # noqa: PTH208


@given(
    st.lists(st.sampled_from(["a", "b", "\n", "\r\n"])).map("".join), st.text("ab\n", min_size=1)
)
def test_an_edit_does_what_the_model_saw(text, old):
    if old in texts.plain(text):
        after = texts.edited(text, old, "X\n", everywhere=True)
        assert texts.plain(after) == texts.plain(text).replace(old, "X\n")


def test_an_ambiguous_edit_is_refused():
    for text, old in [("x x", "x"), ("aaa", "aa")]:
        with pytest.raises(ToolError, match="more than once"):
            texts.edited(text, old, "y", everywhere=False)


def test_a_file_that_changed_since_it_was_read_is_left_alone(call, folder):
    put(folder, {"a": "one"})
    assert "has not been read" in call("write", path="a", content="x")
    call("read", path="a")
    put(folder, {"a": "one, and the user's work"})
    call("read", path="a", session="another")

    assert "changed since" in call("edit", path="a", old_text="one", new_text="1")
    assert "changed since" in call("write", path="a", content="x")
    assert (folder / "a").read_text() == "one, and the user's work"


def test_a_failed_write_leaves_the_old_file_whole(call, folder, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    put(folder, {"a": "old"})
    call("read", path="a")
    monkeypatch.setattr(os, "fsync", full)

    assert "No space" in call("write", path="a", content="new")
    assert [(each.name, each.read_text()) for each in folder.iterdir()] == [("a", "old")]


@pytest.mark.parametrize("size", [1, 30, 3000])
def test_the_preview_is_a_patch_for_what_the_call_does(call, workspace, folder, size):
    before = "".join(f"line {n}\n" if n % 9 else "mark\n" for n in range(size)) + "unended mark"
    put(folder, {"a": "top\n" * 9 + before, "copy": "top\n" * 9 + before})
    arguments = {"path": "a", "old_text": "mark", "new_text": "x\ny", "replace_all": "true"}

    patch = workspace.preview(ToolCall("1", "edit", arguments))
    subprocess.run(["patch", "-sF0", "copy"], input=f"{patch}\n", text=True, cwd=folder, check=True)
    call("read", path="a")
    call("edit", **arguments)

    assert (folder / "a").read_text() == (folder / "copy").read_text()


def test_previews_of_other_calls(workspace):
    def preview(name, **arguments):
        return workspace.preview(ToolCall("1", name, arguments))

    assert preview("shell", command="ls") == "ls"
    assert preview("write", path="n", content="x\n") == "--- /dev/null\n+++ n\n@@ -0,0 +1,1 @@\n+x"
    assert preview("read", path="n") is preview("edit", path=3) is preview("other") is None


CHANGES = [
    tool_use("write", {"path": "a", "content": "x"}),
    tool_use("edit", {"path": "a", "old_text": "x", "new_text": "y"}),
    tool_use("shell", {"command": "touch b"}),
]


def test_nothing_changes_without_an_approval(make_session, endpoint, workspace, folder):
    session = make_session(tools=workspace.tools)
    endpoint.reply(*CHANGES)

    assert session.send("Go.").stop_reason == "approval"
    assert [each.name for each in session.pending] == ["write", "edit", "shell"]
    assert list(folder.iterdir()) == []


def test_read_only_refuses_without_asking(make_session, endpoint, workspace, folder):
    session = make_session(tools=workspace.tools)
    workspace.read_only = True
    endpoint.reply(*CHANGES).reply("I cannot.")

    assert session.send("Go.").stop_reason == "end_turn"
    assert ["Read-only" in each["content"] for each in results_in(endpoint.bodies[-1])] == [
        True
    ] * 3
    assert list(folder.iterdir()) == []


def test_leaving_read_only_midway_does_not_skip_an_approval(
    make_session, endpoint, workspace, folder
):
    workspace.read_only = True
    switch = Tool(lambda: setattr(workspace, "read_only", False), name="switch")
    session = make_session(tools=[*workspace.tools, switch], approve=lambda _: False)
    endpoint.reply(tool_use("switch"), CHANGES[0]).reply("Done.")

    session.send("Go.")

    assert list(folder.iterdir()) == []


@pytest.mark.parametrize("name", ["AGENTS.md", "agents.md"])
def test_agents_md_is_context(make_session, endpoint, workspace, folder, name):
    put(folder, {name: "\ufeffUse tabs.\r\nBe kind.\r\n"})
    endpoint.reply("Hello.")

    make_session(system=workspace.system).send("Hello.")

    assert endpoint.bodies[0]["system"][-1]["text"].endswith("\n\nUse tabs.\nBe kind.")


def test_agents_md_cannot_link_to_a_private_file(workspace, folder):
    put(folder.parent, {"key": "private"})
    (folder / "AGENTS.md").symlink_to("../key")

    with pytest.raises(ConfigError, match="outside the workspace"):
        workspace.system  # noqa: B018


@pytest.mark.parametrize("name", ["", "missing", "~nobody-by-this-name"])
def test_a_workspace_is_a_folder(name):
    with pytest.raises(ConfigError, match="not a folder"):
        Workspace(name)
