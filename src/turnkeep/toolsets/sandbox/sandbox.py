"""The sandbox's command line: what is mounted where, and what is cut off."""

import os
import re
import stat
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import cache, cached_property
from pathlib import Path
from typing import IO

from turnkeep.core.secret_files import own_paths
from turnkeep.toolsets.environment import trusted_program, without_secrets
from turnkeep.toolsets.permissions import Permissions
from turnkeep.toolsets.sandbox import repository, seccomp
from turnkeep.toolsets.sandbox.guarded import GuardedFiles, clear_reserved, reserved
from turnkeep.toolsets.sandbox.toolchains import SYSTEM, is_within, toolchains
from turnkeep.toolsets.shell import Process
from turnkeep.util.threads import in_thread

_TMP = Path("/tmp")
_HIDDEN = b"# turnkeep's sandbox hides this file.\n"
_NAMESPACES = [f"--unshare-{each}" for each in ("user", "pid", "ipc", "uts", "cgroup-try")]
_ENV = {"TMPDIR": "/tmp", "XDG_CACHE_HOME": "/tmp/.cache", "npm_config_cache": "/tmp/.cache/npm"}
_PROBE_SECONDS = 10
_BLOCKED = re.compile(r"Read-only file system|Network is unreachable|sandbox hides", re.IGNORECASE)
_MAYBE_BLOCKED = re.compile(
    r"not permitted|denied|read-?only|no such file|not found|not a git repo|busy|is a directory"
    r"|resol(ve|ution)|not known|connect|network|fetch|download|EAI_|ENO|EROFS|bwrap:",
    re.IGNORECASE,
)

Mounts = dict[Path, tuple[str, ...]]
"""By where it goes, bubblewrap's option and its source."""


def may_have_hindered(output: str, status: int | None) -> bool:
    """A program that fails in silence, as `curl -s` does, may have been hindered too."""
    is_suspect = _MAYBE_BLOCKED.search(output) or (not output.strip() and status != 1)
    return bool(_BLOCKED.search(output) or (status and is_suspect))


class Sandbox:
    def __init__(self, workspace: Path, permissions: Permissions) -> None:
        self._workspace, self._permissions = workspace, permissions
        self._guarded = GuardedFiles(workspace, permissions)
        self._lock = threading.Lock()
        if sys.platform == "linux":
            clear_reserved(workspace)

    @cached_property
    def problem(self) -> str | None:
        """Why there is no sandbox on this machine, and how to get one."""
        if sys.platform != "linux" or not seccomp.program():
            return "The sandbox needs Linux on x86-64 or ARM64."
        if not self._bwrap:
            return (
                "The sandbox needs bubblewrap: sudo apt install bubblewrap, or your system's way."
            )
        mounts = self._base([]) | _system()
        if not (said := _failure(self._program(mounts, "/", [], "exit 0"))):
            return None
        return (
            f"The sandbox cannot start ({said}). It needs user namespaces: on Ubuntu, turn on "
            "AppArmor's profile bwrap-userns-restrict; in a container, allow them."
        )

    async def start(
        self, command: str, read: Callable[[IO[bytes]], None], *, writes: bool, networked: bool
    ) -> Process:
        """Commands that are `networked` share one loopback, so that one can reach another's job."""
        with ExitStack() as stack:
            if writes:
                stack.enter_context(reserved(self._workspace))
            program, env = await in_thread(self._prepare, command, writes, networked)
            release = stack.pop_all().close
        try:
            return Process(program, "/", read, env, release)
        except BaseException:
            release()
            raise

    def _prepare(
        self, command: str, writes: bool, networked: bool
    ) -> tuple[list[str], dict[str, str]]:
        env = without_secrets() | _ENV
        # These would load the workspace's libraries into bubblewrap itself.
        loader = [("--setenv", name, env.pop(name)) for name in [*env] if name.startswith("LD_")]
        with self._lock:
            mounts, entering = self._mounts(writes), self._shared_network if networked else []
        options = [word for each in loader for word in each]
        return self._program(mounts, str(self._workspace), entering, command, *options), env

    def _program(
        self, mounts: Mounts, folder: str, entering: list[str], command: str, *options: str
    ) -> list[str]:
        assert self._bwrap
        ordered = sorted(mounts, key=lambda path: path.parts)
        blanks = [path for path in ordered if mounts[path] == ("--tmpfs",)]
        return [
            *("/bin/sh", "-c", 'exec "$@" 4<"$0"', str(self._scratch / "seccomp"), *entering),
            *(self._bwrap, *_NAMESPACES, *([] if entering else ["--unshare-net"])),
            *("--cap-drop", "ALL", "--seccomp", "4", *options),
            *(word for path in ordered for word in (*mounts[path], str(path))),
            *(word for path in (*blanks, "/") for word in ("--remount-ro", str(path))),
            *("--chdir", folder, "--", trusted_program("bash", self._workspace) or "/bin/sh"),
            *("-c", command),
        ]

    def _mounts(self, writes: bool) -> Mounts:
        workspace, permissions = self._workspace, self._permissions
        readable, named = (
            [path.resolve() for path in each if path.exists()]
            for each in (permissions.sandbox_read, permissions.sandbox_write)
        )
        trees, repositories = [workspace, *readable, *named], repository.git_folders(workspace)
        writable = [workspace, *named] if writes else []
        outside = [*self._toolchains, *(p for p in repositories[-1:] if p != workspace / ".git")]
        shown = [*trees, *outside]
        mounts = self._base(shown) | _system()
        mounts |= {path: ("--ro-bind-try", str(path)) for path in outside}
        mounts |= {p: ("--bind" if is_within(p, writable) else "--ro-bind", str(p)) for p in trees}

        hidden, frozen = self._guarded.under(trees, self._toolchains)
        hidden |= {path for path in map(Path, own_paths()) if path.exists()}
        hidden |= {self._scratch, *_closed_in_etc()}
        hidden = {path for path in hidden if is_within(path, [*shown, *SYSTEM])} - {*trees}
        for path in (each for each in (*frozen, *hidden) if is_within(each, writable)):
            # A mount point cannot be renamed, so nothing guarded moves to where it would not be.
            pinned = (parent for parent in path.parents if is_within(parent, writable))
            mounts |= {parent: ("--bind", str(parent)) for parent in pinned if parent not in mounts}
        frozen_folders = [path for path in frozen if is_within(path, writable)]
        mounts = {p: how for p, how in mounts.items() if not is_within(p, frozen_folders)}
        mounts |= {path: ("--ro-bind", str(path)) for path in frozen_folders}

        nested = [p for p in frozen if p.name == ".git" and is_within(p, trees)]
        copies = repository.plain_configs({*repositories, *nested}, self._scratch)
        for folder in repositories[:1]:
            copies |= repository.blind_index(workspace, folder / "index", hidden, self._scratch)
        blanks = [path for path in hidden if path.is_dir()]
        copies = dict.fromkeys(hidden - {*blanks}, self._scratch / "hidden") | copies
        mounts |= {path: ("--ro-bind", str(copy)) for path, copy in copies.items()}
        mounts = {p: how for p, how in mounts.items() if p in trees or not is_within(p, blanks)}
        return mounts | {p: ("--tmpfs",) for p in blanks if not is_within(p.parent, blanks)}

    def _base(self, shown: list[Path]) -> Mounts:
        """An empty home, and a /tmp of the workspace's own that lasts from command to command."""
        home = Path.home()
        # Mount points in that /tmp would be a command's to replace with links.
        in_tmp = [Path(*path.parts[:3]) for path in (home, *shown) if _TMP in path.parents]
        has_own = len(home.parts) > 1 and home not in (*SYSTEM, _TMP) and home.is_dir()
        blanks = [*in_tmp, *([home] if has_own and not is_within(home, shown) else [])]
        mounts: Mounts = {Path("/dev"): ("--dev",), Path("/proc"): ("--proc",)}
        mounts[_TMP] = "--bind", str(self._scratch / "tmp")
        return mounts | dict.fromkeys(blanks, ("--tmpfs",))

    @cached_property
    def _bwrap(self) -> str | None:
        return trusted_program("bwrap", self._workspace)

    @cached_property
    def _toolchains(self) -> list[Path]:
        found = toolchains(self._workspace)
        return [path for path in found if not found.intersection(path.parents)]

    @cached_property
    def _scratch(self) -> Path:
        self._kept = tempfile.TemporaryDirectory(prefix="turnkeep-", ignore_cleanup_errors=True)
        folder = Path(self._kept.name).resolve()
        (folder / "tmp").mkdir()
        (folder / "hidden").write_bytes(_HIDDEN)
        (folder / "seccomp").write_bytes(seccomp.program() or b"")
        return folder

    @cached_property
    def _shared_network(self) -> list[str]:
        """How to enter a network that has only a loopback. Empty if each command needs its own."""
        if not (self._bwrap and (nsenter := trusted_program("nsenter", self._workspace))):
            return []
        holder = [self._bwrap, "--unshare-user", "--unshare-net", "--dev-bind", "/", "/"]
        holder += ["/bin/sh", "-c", "echo $$; read _"]
        entering, pipe = [nsenter, "--preserve-credentials"], subprocess.PIPE
        with subprocess.Popen(holder, stdin=pipe, stdout=pipe, stderr=pipe, env={}) as process:
            assert process.stdout
            try:
                pid = int(process.stdout.readline())
                for kind in ("user", "net"):  # An open namespace outlives its last process.
                    descriptor = os.open(f"/proc/{pid}/ns/{kind}", os.O_RDONLY)
                    weakref.finalize(self, os.close, descriptor)
                    entering.append(f"--{kind}=/proc/{os.getpid()}/fd/{descriptor}")
            except (OSError, ValueError):
                return []
        trial = self._program(self._base([]) | _system(), "/", entering, "exit 0")
        return [] if _failure(trial) else entering


def _failure(program: list[str]) -> str | None:
    try:
        done = subprocess.run(program, capture_output=True, input=b"", timeout=_PROBE_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        return type(error).__name__
    said = done.stderr.decode(errors="replace").strip()[:200]
    return (said or f"exit status {done.returncode}") if done.returncode else None


@cache
def _system() -> Mounts:
    return {
        path: ("--symlink", str(path.readlink())) if path.is_symlink() else ("--ro-bind", str(path))
        for path in SYSTEM
        if path.exists()
    }


@cache
def _closed_in_etc() -> set[Path]:
    """What we may read there and others may not, such as /etc/shadow for root."""

    def closed(folder: str) -> Iterator[Path]:
        with suppress(OSError):
            for entry in [*os.scandir(folder)]:
                if entry.is_symlink() or not os.access(entry, os.R_OK):
                    continue
                if not entry.stat().st_mode & stat.S_IROTH:
                    yield Path(entry)
                elif entry.is_dir():
                    yield from closed(entry.path)

    return {*closed("/etc")}
