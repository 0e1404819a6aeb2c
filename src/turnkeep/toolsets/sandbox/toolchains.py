"""The folders outside the workspace that programs need in order to run."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

SYSTEM = [Path("/", name) for name in ("usr", "etc", "opt", "bin", "sbin", "lib", "lib32", "lib64")]
SYSTEM += map(Path, ("/nix/store", "/gnu/store", "/sys/devices/system/cpu"))

_ENVIRONMENTS = ("VIRTUAL_ENV", "CONDA_PREFIX", "JAVA_HOME", "GOROOT")
# By name, since beside a `bin` may also lie a token, as in ~/.cargo, or anything at all.
_BESIDE_BIN = [
    "bin",
    "lib",
    "lib64",
    "libexec",
    "include",
    "share",
    "ssl",
    "conf",
    "conda-meta",
    "pyvenv.cfg",
    "versions",
    "version",
    "installs",
    "plugins",
    "registry",
    "pkg",
    "Cellar",
    "opt",
]
_MAX_LINKS = 8


def toolchains(workspace: Path) -> set[Path]:
    """What PATH and the active environment lead to."""
    active = [f"{os.environ[name]}/bin" for name in _ENVIRONMENTS if os.environ.get(name)]
    active += [f"{workspace}/{name}/bin" for name in (".venv", "venv")]
    home, found = Path.home(), set[Path]()
    for folder in {Path(os.path.normpath(each)) for each in (*os.get_exec_path(), *active)}:
        if folder.is_absolute() and not is_within(folder, SYSTEM):
            is_own = is_within(folder, [workspace]) or is_within(_real(folder), [workspace])
            found.update(() if is_own else _installation(folder, home))
            found.update(_linked_from(folder, home, workspace, is_trusted=not is_own))
    if home / ".cargo/bin" in found:
        rustup = Path(os.environ.get("RUSTUP_HOME") or home / ".rustup")
        found |= {rustup / "toolchains", rustup / "settings.toml"}
    return {
        path
        for each in filter(os.path.exists, found)
        if not any(is_within(_real(whole), [_real(each)]) for whole in (home, workspace))
        for path in (each, _real(each))
        if not is_within(path, [workspace, *SYSTEM])
    }


def is_within(path: Path, folders: list[Path]) -> bool:
    text = f"{path}/"
    return any(text.startswith(f"{str(folder).rstrip('/')}/") for folder in folders)


def _installation(folder: Path, home: Path) -> Iterator[Path]:
    yield folder
    prefix = folder.parent
    if prefix == home / ".local":  # Its `share` has every program's data.
        yield prefix / "lib"
    elif folder.name in ("bin", "shims") and not is_within(home, [prefix]):
        yield from (prefix / name for name in _BESIDE_BIN)
        if (prefix / "go.env").exists():  # Go builds its standard library from source.
            yield prefix
        if (prefix / "pyvenv.cfg").exists():  # Packages that are installed as editable.
            for file in prefix.glob("lib/python*/site-packages/*.pth"):
                with suppress(OSError):
                    lines = os.fsdecode(file.read_bytes()).splitlines()
                    yield from (Path(line) for line in lines if line.startswith("/"))


def _linked_from(folder: Path, home: Path, workspace: Path, *, is_trusted: bool) -> Iterator[Path]:
    """As pipx and uv install programs. A link in the workspace can only lead to a toolchain."""
    with suppress(OSError), os.scandir(folder) as entries:
        for path in [Path(entry) for entry in entries if entry.is_symlink()]:
            is_program = os.access(path, os.X_OK) and path.is_file()
            if not is_program or not (is_trusted or _real(path).parent.name == "bin"):
                continue
            for _ in range(_MAX_LINKS):
                if not path.is_symlink():
                    break
                path = Path(os.path.normpath(path.parent / path.readlink()))
                if path.parent.name == _real(path.parent).name == "bin":
                    is_new = path.parent != folder and not is_within(
                        _real(path.parent), [workspace]
                    )
                    yield from _installation(path.parent, home) if is_new else ()
                elif is_trusted:
                    yield path


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))
