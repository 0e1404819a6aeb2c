import os
import subprocess
import time

import pytest

from turnkeep import Tool
from turnkeep.testing import tool_use
from turnkeep.toolsets import Conflict, Workspace
from turnkeep.toolsets.snapshots import ALL


@pytest.fixture
def worker(coder):
    return coder(allow=["shell", "edit", "write"])


@pytest.fixture
def undo(folder, worker):
    """Each time as after a restart."""
    return lambda **options: Workspace(folder).snapshots.undo(worker.session, **options)


@pytest.fixture
def tree(folder):
    def content(path):
        if path.is_symlink():
            return path.readlink()
        return path.is_dir() or (path.read_bytes(), path.stat().st_mode & 0o100)

    return lambda: {str(path.relative_to(folder)): content(path) for path in folder.rglob("*")}


def blobs(home):
    stores = [path.parent for path in home.glob("snapshots/*/HEAD")]
    dump = "cat-file", "--batch", "--batch-all-objects"
    return b"".join(subprocess.check_output(["git", "--git-dir", each, *dump]) for each in stores)


def test_whatever_a_command_did_is_undone_and_redone_to_the_byte(worker, undo, put, tree, folder):
    odd = os.fsdecode(b"-odd \xff\n*")
    put({".gitattributes": "* text eol=lf ident", "crlf": "$Id: x $\r\n", "bin": b"\0\1", odd: "x"})
    put({"gone/deep/a": "a", "to-folder": "", "to-file/a": "", "run": "", "to-link/a": "a"})
    (folder / "link").symlink_to("crlf")
    before = tree()
    worker.sh(
        "echo x | tee -a crlf bin ./-odd*; rm -r gone to-*; mkdir -p to-folder new/deep;"
        "chmod +x run;"
        "touch to-folder/a to-file new/deep/a; ln -sf bin link; ln -s new/deep to-link"
    )
    after = tree()

    assert undo().failed == {}
    assert tree() == before
    worker.workspace.snapshots.redo(worker.session)
    assert tree() == after
    undo()
    assert tree() == before


def test_the_users_repository_is_left_alone_and_its_uncommitted_work_comes_back(
    worker, undo, git, put, tree, folder
):
    put({"a": "committed", ".gitignore": "*.lock", "kept.lock": "forced", "inner/b": "nested"})
    git("init", "-q"), git("add", "-f", "a", "kept.lock"), git("commit", "-qm", "First")
    git("init", "-q", where=folder / "inner")
    put({"a": "uncommitted"})
    before = tree()

    worker.sh("echo lost | tee a inner/b kept.lock")

    assert undo().paths == ["a", "inner/b", "kept.lock"]
    assert tree() == before


def test_ignored_and_secret_files_are_covered_only_if_a_tool_wrote_them(
    worker, undo, put, folder, home
):
    put({".gitignore": "out/", "out/a": "old", "out/b": "old", ".env": "private"})
    worker.turn(
        tool_use("read", {"path": "out/a"}),
        tool_use("write", {"path": "out/a", "content": "new"}),
        tool_use("shell", {"command": "printf new | tee out/b .env"}),
    )

    assert undo().paths == ["out/a"]
    assert [(folder / name).read_text() for name in ("out/a", "out/b")] == ["old", "new"]
    assert b"private" not in blobs(home) and b"out/" in blobs(home)


def test_a_file_that_is_no_longer_ignored_is_not_taken_for_new(worker, undo, put, tree):
    put({".gitignore": "data/\n*.db", "data/a": "precious", "b.db": "precious"})
    before = tree()

    worker.sh("rm .gitignore")
    undo()

    assert tree() == before


def test_a_file_that_the_user_changed_since_is_not_overwritten_unasked(worker, undo, put, folder):
    def texts():
        return [(folder / name).read_text() for name in "abc"]

    put(dict.fromkeys("abc", "old"))
    worker.sh("printf new | tee a b")
    put({"a": "mine", "c": "mine"})

    with pytest.raises(Conflict) as raised:
        undo()
    assert raised.value.paths == ["a"] and texts() == ["mine", "new", "mine"]
    assert undo(overwrite=True).paths == ["a", "b"] and texts() == ["old", "old", "mine"]
    worker.workspace.snapshots.redo(worker.session)
    assert texts() == ["mine", "new", "mine"]
    assert undo(overwrite=False).kept == ["a"] and texts() == ["mine", "old", "mine"]


def test_what_the_user_saves_during_a_turn_is_not_the_turns(coder, put, folder):
    worker = coder()
    worker.answer = lambda call: put({"mine": call.call_id}) or True
    worker.turn(*(tool_use("shell", {"command": f"touch {name}"}) for name in "ab"))

    assert worker.workspace.snapshots.undo(worker.session).paths == ["a", "b"]
    assert (folder / "mine").exists()


def test_undo_goes_back_turn_by_turn_or_to_a_named_one(worker, undo, put, folder):
    put({"a": "0\n"})
    for number in "1234":
        worker.sh(f"echo {number} > a")
    worker.sh("true")
    prompts = [m["metadata"]["entry"] for m in worker.session.messages if m["role"] == "user"]

    (change,) = worker.workspace.snapshots.changes(worker.session, ALL)
    assert (change.diff[-5:], change.added, change.removed) == ("-0\n+4", 1, 1)
    undo()
    assert (folder / "a").read_text() == "3\n"
    undo(since=prompts[1])
    assert (folder / "a").read_text() == "1\n"
    undo()
    assert "no changes" in str(undo()) and (folder / "a").read_text() == "0\n"


def test_going_back_past_the_users_own_change_asks(worker, undo, put):
    worker.sh("echo 1 > a")
    put({"a": "mine"})
    worker.sh("echo 2 >> a")

    with pytest.raises(Conflict):
        undo(since=ALL)


def test_the_model_is_told_once(worker, undo, endpoint):
    worker.call("write", path="a", content="x")
    undo()

    worker.call("list"), worker.call("list")

    assert str(endpoint.bodies[-1]["messages"]).count("undid your changes") == 1


def test_an_undo_first_stops_the_jobs(worker, folder, eventually):
    worker.sh("while true; do echo x >> log; sleep 0.01; done", background=True)

    worker.workspace.snapshots.undo(worker.session, overwrite=True)

    assert not worker.workspace.jobs.list("test")[0].is_running
    assert not (folder / "log").exists()


@pytest.mark.parametrize("session", ["test", None])
def test_another_tools_changes_are_covered_stored_session_or_not(coder, put, folder, home, session):
    worker = coder(tools=[Tool(lambda: put({"a": "x"}), name="make")], session=session)
    worker.call("make")

    assert worker.workspace.snapshots.undo(worker.session).paths == ["a"]
    assert (home / "snapshots").exists() == bool(session)


def test_snapshots_go_with_their_session(coder, put, home):
    workers = {name: coder(allow=["shell"], session=name) for name in ("first", "second")}
    for name, worker in workers.items():
        put({name: f"text of {name}"})
        worker.sh(f"rm {name}")

    worker.agent.sessions.delete("first")
    assert b"text of first" not in blobs(home) and b"text of second" in blobs(home)
    worker.agent.sessions.delete("second")
    assert not [path for path in (home / "snapshots").iterdir() if path.is_dir()]


def test_old_snapshots_are_pruned(coder, worker, put, home, tmp_path, eventually):
    put({"a": "old text"})
    worker.sh("rm a")
    (store,) = (path.parent for path in home.glob("snapshots/*/HEAD"))
    long_ago = time.time() - 31 * 86_400
    for path in store.rglob("*"):
        os.utime(path, (long_ago, long_ago))

    (other := tmp_path / "other").mkdir()
    coder(other, session="later").call("list")

    eventually(lambda: not store.exists())


def test_with_no_git_the_work_goes_on_and_the_user_is_told(worker, folder, monkeypatch, caplog):
    monkeypatch.setenv("PATH", "")

    assert worker.call("write", path="a", content="x") == "Created a."
    assert "cannot be undone. Undo needs git" in caplog.text
