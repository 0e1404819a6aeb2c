import os
import re
import shutil
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import results_in

from turnkeep import ConfigError, Tool, ToolCall, ToolError
from turnkeep.testing import tool_use
from turnkeep.toolsets import FileChange, Workspace, texts


def test_read_numbers_lines_and_says_how_to_go_on(call, put):
    put({"a.txt": "\ufeffone\r\ntwo\x0cstill two\r\nthree"})

    assert call("read", path="a.txt") == "1\tone\n2\ttwo\x0cstill two\n3\tthree"
    assert call("read", path="a.txt", limit=1) == "1\tone\n[3 lines in all. Go on with offset=2.]"
    assert call("read", path="a.txt", offset=9) == "error: The file has only 3 lines."


def test_read_shows_an_image(call, folder, put):
    Image.new("RGB", (4, 4)).save(folder / "shot.PNG")
    put({"false.png": b"\0\1"})

    assert call("read", path="shot.PNG")[-1]["source"]["media_type"] == "image/png"
    assert "'source'" not in str(call("read", path="false.png"))


def test_what_is_not_a_text_file_is_refused_with_the_cause(call, folder, put):
    put({"bin": b"\0\1", "sub/a": "", "big": b"x" * (2**24 + 1)})
    os.mkfifo(folder / "pipe")
    causes = {"bin": "UTF-8", "sub": "folder", "pipe": "ordinary", "big": "MiB"}

    for path, cause in (causes | {"none": "There is no", "a\0b": "null"}).items():
        assert cause in call("read", path=path)


@pytest.mark.parametrize(
    "path", ["../out/key", "ABSOLUTE", "file-link", "dir-link/key", "loop/../dir-link/key"]
)
def test_no_search_or_change_leaves_the_folder(call, folder, path, put):
    put({"../out/key": "private"})
    (folder / "file-link").symlink_to("../out/key")
    (folder / "dir-link").symlink_to("../out")
    (folder / "loop").symlink_to("loop")
    path = path.replace("ABSOLUTE", str(folder.parent / "out/key"))

    answers = [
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


def test_list_and_grep_follow_gitignore(call, put):
    ignores = {".gitignore": "\ufeffbuild/\r\n*.log\r\n!\r\n", "src/.gitignore": "!keep.log"}
    names = "a.py a.log build/b.py src/c.ts src/keep.log src/drop.log .git/config"
    put(ignores | dict.fromkeys(names.split(), "x\r\nNeedle\r\n") | {"bin": b"\0Needle"})

    assert call("list").split() == [".gitignore", "a.py", "bin", "src/"]
    assert call("list", glob="*.{py,ts}").split() == ["a.py", "src/c.ts"]
    assert call("list", path="build") == "build/b.py"
    assert call("grep", pattern="needle$", ignore_case=True, path="src").split() == [
        "src/c.ts:2:Needle",
        "src/keep.log:2:Needle",
    ]
    assert "not a valid regular expression" in call("grep", pattern="(")


def test_a_search_is_bounded_in_output_and_in_time(call, monkeypatch, put):
    put({"a": ("a" * 60 + "!\n") * 5000})

    assert call("grep", pattern="a").endswith("Narrow the search.]")
    monkeypatch.setattr("turnkeep.toolsets.workspace.file_tools.SEARCH_SECONDS", 0.5)
    assert "took too long" in call("grep", pattern="(?=a)(a+)+$")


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


def test_a_search_imports_nothing_from_the_folder(call, folder, monkeypatch, put):
    put({"pathspec.py": "open('ran', 'w')", "json.py": "open('ran', 'w')"})
    monkeypatch.chdir(folder)
    monkeypatch.setenv("PYTHONPATH", ".")

    assert call("list").split() == ["json.py", "pathspec.py"]


def test_an_edit_keeps_endings_mark_mode_and_links(call, folder, put):
    put({"a": "\ufeffone\r\ntwo\r\nodd\nend"})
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


def test_a_file_that_changed_since_it_was_read_is_left_alone(call, folder, put):
    put({"a": "one"})
    assert "has not been read" in call("write", path="a", content="x")
    call("read", path="a")
    put({"a": "one, and the user's work"})
    call("read", path="a", session="another")

    assert "changed since" in call("edit", path="a", old_text="one", new_text="1")
    assert "changed since" in call("write", path="a", content="x")
    assert (folder / "a").read_text() == "one, and the user's work"


def test_a_failed_write_leaves_the_old_file_whole(call, folder, monkeypatch, put):
    def full(_):
        raise OSError(28, "No space left on device")

    put({"a": "old"})
    call("read", path="a")
    monkeypatch.setattr(os, "fsync", full)

    assert "No space" in call("write", path="a", content="new")
    assert [(each.name, each.read_text()) for each in folder.iterdir()] == [("a", "old")]


@pytest.mark.parametrize("size", [1, 30, 3000])
def test_the_preview_is_a_patch_for_what_the_call_does(call, workspace, folder, size, put):
    before = "".join(f"line {n}\n" if n % 9 else "mark\n" for n in range(size)) + "unended mark"
    put({"a": "top\n" * 9 + before, "copy": "top\n" * 9 + before})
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
    assert [each.name for each in session.pending] == ["write", "shell"]  # Nothing to edit yet.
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
def test_agents_md_is_context(make_session, endpoint, workspace, name, put):
    put({name: "\ufeffUse tabs.\r\nBe kind.\r\n"})
    endpoint.reply("Hello.")

    make_session(system=workspace.system).send("Hello.")

    assert endpoint.bodies[0]["system"][-1]["text"].endswith("\n\nUse tabs.\nBe kind.")


def test_agents_md_cannot_link_to_a_private_file(workspace, folder, put):
    put({"../key": "private"})
    (folder / "AGENTS.md").symlink_to("../key")

    with pytest.raises(ConfigError, match="outside the workspace"):
        workspace.system  # noqa: B018


@pytest.mark.parametrize("name", ["", "missing", "~nobody-by-this-name"])
def test_a_workspace_is_a_folder(name):
    with pytest.raises(ConfigError, match="not a folder"):
        Workspace(name)


@pytest.mark.parametrize("encoding", ["cp1252", "utf_16_le", "utf_16_be", "utf_8_sig"])
def test_a_file_as_windows_saves_it_is_read_found_and_kept(call, workspace, folder, encoding, put):
    def saved(text):
        return ("\ufeff" * ("16" in encoding) + text).encode(encoding)

    put(dict.fromkeys(["a.csv", "AGENTS.md"], saved("Name;City\r\nJosé;Zürich\r\n")))

    found, shown = call("grep", pattern="Zürich$", glob="*.csv"), call("read", path="a.csv")
    call("edit", path="a.csv", old_text="Zürich\n", new_text="Genève\nZoë;Köln\n")

    assert found.startswith("a.csv:2:José;Zürich") and "\n2\tJosé;Zürich" in shown
    assert ("Windows-1252" in found) == ("Windows-1252" in shown) == (encoding == "cp1252")
    assert (folder / "a.csv").read_bytes() == saved("Name;City\r\nJosé;Genève\r\nZoë;Köln\r\n")
    assert workspace.system[-1]["text"].endswith("City\nJosé;Zürich")


def test_a_character_that_the_encoding_lacks_changes_nothing(call, folder, put):
    put({"a": b"caf\xe9 au lait"})
    call("read", path="a")

    assert "has no '→'" in call("edit", path="a", old_text="au", new_text="→")
    assert (folder / "a").read_bytes() == b"caf\xe9 au lait"


def test_what_grep_could_not_search_is_named_and_never_no_match(call, put):
    japanese = "これは日本語の文章です。".encode("shift_jis")
    put({"jp": japanese, "bin": b"\0\1", ".gitignore": "out/", "out/a": "日本"})

    answer = call("grep", pattern="日本")

    assert "unknown: jp." in answer and "binary: bin." in answer and ".gitignore: out/." in answer
    assert "no match" not in answer


def test_an_edit_that_waited_across_a_restart_applies(make_agent, endpoint, folder, tmp_path, put):
    def session():
        return make_agent(tools=Workspace(folder).tools, store=tmp_path / "s.db").session("s")

    put({"a": "one"})
    edit = tool_use("edit", {"path": "a", "old_text": "one", "new_text": "two"})
    endpoint.reply(tool_use("read", {"path": "a"})).reply(edit).reply("Done.")
    session().send("Go.")

    later = session()
    later.decide(later.pending[0].call_id, True)
    later.resume()

    assert (folder / "a").read_text() == "two"


def test_sessions_with_no_id_share_no_record_of_reads(call, put):
    put({"a": "one"})
    call("read", path="a", session=None)

    assert "has not been read" in call("write", path="a", content="x", session=None)


def test_a_wrong_path_gets_the_nearest_name(call, put):
    put({"src/parser.py": "", "src/printer.py": "", "README.md": ""})

    for path in ["parser.py", "src/parsr.py", "/src/parser.py", "SRC/Parser.py", "src/parser.py:9"]:
        assert "Did you mean src/parser.py" in call("read", path=path)
    assert "Did you mean src?" in call("list", path="srcs")


def test_a_slip_in_a_path_is_mended_unless_a_file_is_named_so(call, folder, put):
    put({"src/a.py": "one", "'b'": "quoted", "b": "plain"})

    for path in ['"src/a.py"', " src/a.py\n", "`src\\a.py`", f"file://{folder}/src/a.py"]:
        assert call("read", path=path) == "1\tone"
    assert call("read", path="'b'") == "1\tquoted"
    assert call("write", path="'new.txt'", content="") == "Created new.txt."


@pytest.mark.parametrize(
    ("text", "old", "new", "expected"),
    [
        ("a\n\nb\n", "1\ta\n2\t\n3\tb", "1\tA\n2\t\n3\tb", "A\n\nb\n"),
        ("a\nb\n", "     2\tb\n", "B\n", "a\nB\n"),
        ("a  \r\nb\r\nc", "a\nb\n", "x\n", "x\r\nc"),
        ("a\nb", "b\n", "c\n", "a\nc"),
        ("1\ta\n2\tb\n", "2\tb", "3\tb", "1\ta\n3\tb\n"),
    ],
)
def test_a_slip_in_an_old_text_is_mended(text, old, new, expected):
    assert texts.edited(text, old, new, everywhere=False) == expected


def test_an_edit_of_nothing_makes_a_missing_file_and_replaces_none(call, folder):
    assert call("edit", path="a", old_text="", new_text="one") == "Created a."
    assert "old_text is empty" in call("edit", path="a", old_text="", new_text="two")
    assert (folder / "a").read_text() == "one"


def test_a_wrong_number_in_a_table_is_not_taken_for_a_line_number():
    with pytest.raises(ToolError, match="not in the file"):
        texts.edited("1\ta\n2\tb\n", "7\tb", "8\tc", everywhere=False)


def test_an_edit_that_fails_shows_where_to_look(call, put):
    put({"a": "import os\n\ndef area(r):\n\treturn 3.14 * r * r\n\nx = area(1)\n"})
    call("read", path="a")

    def answer(old):
        return call("edit", path="a", old_text=old, new_text="")

    assert answer("def area(r):\n    return 3.14 * r * r").endswith(
        "is:\n3\tdef area(r):\n4\t\treturn 3.14 * r * r"
    )
    assert answer("return 3.1415 * r * r").endswith("is:\n4\t\treturn 3.14 * r * r")
    assert "at line 3, 6." in answer("area(")
    assert "Nothing in it is close" in answer("something else")


def test_the_rest_of_a_long_line_can_be_read(call, put):
    put({"a": "x" * 2000 + "rest" + "y" * 60_000 + "needle"})

    assert call("read", path="a").endswith("read offset=1, column=2001]")
    assert call("read", path="a", column=2001).startswith("1\trest")
    column = re.search(r"column=(\d+)", call("grep", pattern="needle"))[1]
    assert call("read", path="a", column=column) == f"1\t{'y' * 294}needle"


def test_the_rest_of_a_search_can_be_had(call, put):
    put({"a": "a match\n" * 3000})

    *first, note = call("grep", pattern="match").split("\n")
    rest = call("grep", pattern="match", offset=re.search(r"offset=(\d+)", note)[1]).split("\n")

    assert first + rest == [f"a:{n}:a match" for n in range(1, 3001)]


def test_a_pattern_that_is_no_regular_expression_is_taken_as_text(call, put):
    put({"a": "x = area(1)"})

    assert call("grep", pattern="area(").startswith("a:1:x = area(1)\n[The pattern is not")
    assert "are written a|b" in call("grep", pattern=r"area\|volume")
    assert "only 1 results" in call("grep", pattern="area", offset=5)


@pytest.mark.parametrize(
    "pattern",
    ["needle$", "caf.", "Zürich", r"\bend\Z", "[[:alpha:]]x", "(?<=n)eedle", r"^$", "absent"],
)
def test_ripgrep_changes_no_answer(call, put, folder, monkeypatch, pattern):
    if not shutil.which("rg"):
        pytest.skip("needs ripgrep")
    put(
        {
            "crlf": "needle\r\n\r\nend\r\nmore",
            "ansi": "café Zürich".encode("cp1252"),
            "bin": b"\0\1",
        }
    )
    put(
        {
            "wide": "needle Zürich".encode("utf_16"),
            ".hidden/a": "needle :]x",
            ".env": "x",
            "b.log": "",
        }
    )
    put({".gitignore": "*.log", ".ignore": "crlf", "jp": "日本語の文章です。".encode("shift_jis")})
    answer = call("grep", pattern=pattern)

    monkeypatch.setenv("PATH", "")

    assert call("grep", pattern=pattern) == answer


def test_distant_changes_are_small_hunks():
    lines = [f"line {n}\n" if n % 5 else "\n" for n in range(20_000)]
    after = [*lines[:36], "new\n", *lines[37:1335], *["added\n"] * 500, *lines[1335:]]

    change = FileChange("a", "".join(lines), "".join(after))

    assert (change.added, change.removed, change.diff.count("\n@@")) == (501, 1, 2)
