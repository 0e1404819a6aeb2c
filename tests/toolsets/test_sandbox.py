"""Each limit of the sandbox, against files and servers that the test itself made."""

import os
import shlex
import shutil
import socket
import subprocess
import sys

import psutil
import pytest
from support import turnkeep_command

from turnkeep.testing import tool_use
from turnkeep.toolsets import Permissions, Workspace

pytestmark = pytest.mark.usefixtures("sandbox")
PYTHON = os.path.realpath(sys.executable)


@pytest.fixture(autouse=True)
def python_on_path(monkeypatch):
    monkeypatch.setenv("PATH", f"{os.path.dirname(PYTHON)}:{os.environ['PATH']}")  # noqa: PTH120


@pytest.fixture
def auto(coder):
    return coder(mode="auto")


def python(code):
    return shlex.join([PYTHON, "-S", "-c", f"from socket import *; {code}"])


def test_a_command_changes_the_workspace_unasked_and_leaves_no_litter(auto, folder):
    assert auto.sh("mkdir src; echo x > src/a; pwd") == str(folder)

    assert auto.asked == []
    assert [str(each.relative_to(folder)) for each in folder.rglob("*")] == ["src", "src/a"]


def test_nothing_outside_is_written_and_the_model_learns_how_to_ask(auto, folder, user_home):
    (folder / "out").symlink_to(user_home)
    for target in (folder.parent / "new", user_home / "new", "out/new"):
        answer = auto.sh(f"echo x > {target}")

        assert answer.startswith("error") and 'access="full"' in answer
    assert not (folder.parent / "new").exists() and not (user_home / "new").exists()
    assert "sandbox" not in auto.sh("echo 1 test failed; exit 1")


def test_the_temporary_folder_is_private_and_lasts(auto, tmp_path):
    name = f"/tmp/{tmp_path.name}-{os.getpid()}"

    auto.sh(f"echo kept > {name}")

    assert auto.sh(f"cat {name}", access="read") == "kept"
    assert not os.path.exists(name)  # noqa: PTH110


@pytest.mark.parametrize(("mode", "access"), [("ask", "read"), ("read-only", "write")])
def test_looking_runs_unasked_and_changes_nothing(coder, git, put, folder, mode, access):
    put({"a": "one"})
    git("init", "-q"), git("add", "."), git("commit", "-qm", "First")
    looker = coder(mode=mode, allow=["shell"])

    answer = looker.sh("git log --format=%s; git status -s; echo two > a; touch b", access=access)

    assert "First\n" in answer and "Read-only file system" in answer
    assert looker.asked == [] and git("status", "-s") == ""


def test_a_server_of_the_host_cannot_be_reached(auto):
    with socket.create_server(("127.0.0.1", 0)) as server:
        command = python(f"create_connection({server.getsockname()}); print('in')")

        assert "Connection refused" in auto.sh(command)
        auto.sh("sleep 600", background=True)  # From now on, commands share a loopback.
        assert "Connection refused" in auto.sh(command)
        auto.answer = True
        assert auto.sh(command, access="full") == "in"
    assert len(auto.asked) == 1


@pytest.mark.parametrize(
    ("kind", "code"),
    [
        (socket.SOCK_STREAM, "socket(AF_UNIX).connect('s')"),
        (socket.SOCK_DGRAM, "socketpair(AF_UNIX, SOCK_DGRAM)[0].sendto(b'x', 's')"),
    ],
)
def test_a_unix_socket_of_the_host_cannot_be_reached(auto, folder, monkeypatch, kind, code):
    monkeypatch.chdir(folder)
    with socket.socket(socket.AF_UNIX, kind) as server:
        server.bind("s")
        if kind == socket.SOCK_STREAM:
            server.listen()

        assert "not permitted" in auto.sh(python(code))
        auto.answer = True
        assert auto.sh(python(code), access="full") == "[no output]"
    assert auto.sh(python("socketpair()")) == "[no output]"  # As asyncio needs.


def test_a_command_reaches_the_server_that_a_job_runs(auto):
    serve = "s = create_server(('127.0.0.1', 8123)); open('up', 'w'); s.accept()[0].send(b'hi')"
    auto.sh(python(serve), background=True)

    ask = python("print(create_connection(('127.0.0.1', 8123)).recv(2).decode())")
    assert auto.sh(f"until [ -e up ]; do sleep 0.05; done; {ask}") == "hi"


def test_the_hosts_processes_are_out_of_sight(auto):
    assert "No such file" in auto.sh(f"ls /proc/{os.getpid()}/cwd")


def test_of_the_home_folder_only_toolchains_and_named_folders_show(
    coder, put, user_home, monkeypatch
):
    private = [
        "notes",
        ".ssh/id_rsa",
        ".cargo/credentials.toml",
        ".local/share/app/db",
        "data/.env",
    ]
    tool = user_home / ".local/share/tools/fmt/bin/fmt"
    put(dict.fromkeys(private, "private") | {"data/a": "named", "cache/b": ""}, user_home)
    put({tool: f"#!/bin/sh\ncat {tool.parents[1]}/lib/words", tool.parents[1] / "lib/words": "ran"})
    put({".cargo/bin/cargo": "", ".local/bin/other": ""}, user_home)
    tool.chmod(0o755)
    (user_home / ".local/bin/my-fmt").symlink_to(tool)
    monkeypatch.setenv(
        "PATH", f"{user_home}/.local/bin:{user_home}/.cargo/bin:{user_home}:/usr/bin:/bin"
    )
    auto = coder(
        permissions=Permissions("auto", sandbox_read=["~/data"], sandbox_write=["~/cache"])
    )

    assert "private" not in auto.sh("grep -rh '' ~")
    assert auto.sh("my-fmt; cat ~/data/a; echo new > ~/cache/b") == "rannamed"
    assert "Read-only" in auto.sh("touch ~/data/b")
    assert (user_home / "cache/b").read_text() == "new\n"


def test_a_link_on_the_workspaces_path_opens_nothing_up(coder, put, folder, user_home, monkeypatch):
    put({"docs/script": "private"}, user_home)
    (user_home / "docs/script").chmod(0o755)
    (folder / "bin").mkdir()
    (folder / "bin/x").symlink_to(user_home / "docs/script")
    (folder / "tools").symlink_to(user_home / "docs")
    monkeypatch.setenv("PATH", f"{folder}/bin:{folder}/tools:{os.environ['PATH']}")

    assert "private" not in coder(mode="auto").sh("cat bin/x tools/script ~/docs/script")


def test_secret_and_denied_files_are_hidden_by_any_name(coder, put, folder, monkeypatch):
    monkeypatch.setenv("TURNKEEP_HOME", str(folder / "own"))
    names = [".env", "app/deep/id_rsa", "secrets/db", "hr/pay.csv", "plan.TXT", "own/history"]
    put(dict.fromkeys(names, "private") | {".env.example": "public"})
    (folder / "copy").hardlink_to(folder / ".env")
    (folder / "link").symlink_to(".env")
    auto = coder(mode="auto", deny=["read(hr/**)", "read(*.txt)"])

    auto.sh("mv secrets a; mv hr b; mv app node_modules; mv .env c; ln .env d; rm -f .env")
    put({"later/.env.local": "private"})
    answer = auto.sh("grep -Rh '' .")

    assert "public" in answer and "private" not in answer
    assert all((folder / name).read_text() == "private" for name in names)


def test_git_works_but_shows_neither_a_token_nor_a_hidden_file(auto, git, put):
    put({".npmrc": "private\n", "a": "one\n"})
    git("init", "-q"), git("add", "."), git("commit", "-qm", "First")
    git("remote", "add", "origin", "https://me:private@127.0.0.1/r.git")
    git("config", "http.extraheader", "Authorization: private")

    answer = auto.sh("echo two > a; git diff; git status -s; git remote -v; cat .git/config")

    assert "+two" in answer and "https://127.0.0.1/r.git" in answer
    assert "private" not in answer and ".npmrc" not in answer


def test_git_works_in_a_linked_worktree(coder, git, put, folder):
    put({"a": "one"})
    git("init", "-q"), git("add", "."), git("commit", "-qm", "First")
    git("worktree", "add", "-q", "../linked")
    put({"forged/.git": f"gitdir: {folder}/.git/worktrees/linked"}, folder.parent)

    assert coder(folder.parent / "linked").sh("git log --format=%s", access="read") == "First"
    assert "First" not in coder(folder.parent / "forged").sh("git log", access="read")


def test_secret_variables_are_withheld(auto, monkeypatch):
    monkeypatch.setenv("GITHUB_TOKEN", "ghp_0123456789abcdef")
    monkeypatch.setenv("HEADER", "Bearer ghp_0123456789abcdef")
    monkeypatch.setenv("DB", "postgres://me:pw@127.0.0.1/db")
    monkeypatch.setenv("PLAIN", "four")

    assert auto.sh("echo ${#GITHUB_TOKEN} ${#HEADER} ${#DB} ${#PLAIN}") == "0 0 0 4"


@pytest.mark.parametrize("exists", [True, False])
def test_what_decides_what_runs_later_cannot_be_changed(coder, put, folder, exists):
    names = [".git/hooks/pre-commit", ".mcp.json", ".claude/settings.json", ".vscode/tasks.json"]
    names += ["sub/.git/hooks/x", "sub/.envrc", "docs/a.md"] * exists
    put(dict.fromkeys(names if exists else [], "old"))
    auto = coder(mode="auto", deny=["edit(docs/**)"])

    attempt = "rm -rf $f; mv ${f%%/*} moved; mkdir -p $(dirname $f); echo new > $f"
    auto.sh(f"for f in {' '.join(names)}; do {attempt}; done")

    found = {str(p.relative_to(folder)): p.read_text() for p in folder.rglob("*") if p.is_file()}
    assert found == dict.fromkeys(names if exists else [], "old")


def test_a_name_stays_reserved_while_any_command_runs(auto, folder):
    auto.sh("until [ -e go ]; do sleep 0.05; done; mkdir -p .git/hooks", background=True)
    auto.sh("touch go")

    assert "Read-only" in auto.call("job", id=1, wait=60)
    assert [each.name for each in folder.iterdir()] == ["go"]


@pytest.mark.parametrize("bwrap", [None, "echo 'bwrap: no namespaces' >&2; exit 1"])
def test_with_no_sandbox_each_command_asks_and_none_runs_bare(
    coder, put, folder, tmp_path, monkeypatch, bwrap
):
    put({"bin/bwrap": "#!/bin/sh\n: > planted"})
    (folder / "bin/bwrap").chmod(0o755)
    (programs := tmp_path / "programs").mkdir()
    (programs / "git").symlink_to(shutil.which("git"))
    if bwrap:
        put({"bwrap": f"#!/bin/sh\n{bwrap}"}, programs)
        (programs / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}/bin:{programs}")
    monkeypatch.chdir(folder)

    for mode, allow in [("auto", ["shell"]), ("read-only", ["shell"]), ("ask", [])]:
        bare = coder(mode=mode, allow=allow)
        bare.sh(": > ran", access="read")

        assert ("namespaces" if bwrap else "install bubblewrap") in bare.asked[0].reason
    assert [each.name for each in folder.iterdir()] == ["bin"]


def test_a_protected_link_is_put_back(auto, put, folder):
    put({"shared/settings.json": "old"})
    (folder / ".claude").symlink_to("shared")

    auto.sh("echo new > shared/settings.json; rm .claude; mkdir .claude")

    assert (folder / ".claude/settings.json").read_text() == "old"


def test_a_command_and_its_traces_go_with_a_killed_turnkeep(
    endpoint, folder, eventually, assert_ended
):
    endpoint.reply(tool_use("shell", {"command": "setsid sleep 600 & touch up; wait"}))
    where = "--base-url", endpoint.url, "--model", endpoint.model, "--set", "api_key=sk-not-a-key"
    command = turnkeep_command("ask", *where, "--workspace", folder, "--mode", "auto", "Go.")
    with subprocess.Popen(command, stdin=subprocess.DEVNULL) as process:
        eventually((folder / "up").exists)
        family = psutil.Process(process.pid).children(recursive=True)
        process.kill()

    assert_ended(*(each.pid for each in family))
    Workspace(folder)
    assert [each.name for each in folder.iterdir()] == ["up"]


def test_an_environment_brings_its_interpreter_and_editable_packages(
    coder, put, folder, user_home, monkeypatch
):
    pth = "lib/python3/site-packages/a.pth"
    put({"env/pyvenv.cfg": "", "env/bin/x": "", f"env/{pth}": f"{user_home}/lib\n"}, user_home)
    put({"lib/a": "editable", "pythons/3/bin/python": "echo ran", "docs/a": "private"}, user_home)
    put({".venv/pyvenv.cfg": "", ".venv/bin/x": "", f".venv/{pth}": f"{user_home}/docs\n"})
    (user_home / "pythons/3/bin/python").chmod(0o755)
    (folder / ".venv/bin/python").symlink_to(user_home / "pythons/3/bin/python")
    monkeypatch.setenv("VIRTUAL_ENV", str(user_home / "env"))

    assert coder(mode="auto").sh(".venv/bin/python; cat ~/*/a") == "ran\neditable"
