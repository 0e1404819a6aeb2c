"""Where turnkeep keeps its files. `TURNKEEP_HOME` moves them all."""

import hashlib
import os
from pathlib import Path

import platformdirs

_PLATFORM = platformdirs.PlatformDirs("turnkeep", appauthor=False)


def expanded(path: str | os.PathLike[str]) -> Path:
    """With `~` expanded. Unlike `Path.expanduser`, it lets a file be named `~notes.txt`."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def _home() -> Path | None:
    home = os.environ.get("TURNKEEP_HOME")
    return expanded(home) if home else None


def config_file() -> Path:
    return (_home() or _PLATFORM.user_config_path) / "config.toml"


def data_folder() -> Path:
    return _home() or _PLATFORM.user_data_path


def cache_folder() -> Path:
    home = _home()
    return home / "cache" if home else _PLATFORM.user_cache_path


def project_folder(folder: Path) -> Path:
    """What the user has said of a folder is kept in their own, so a clone can grant nothing."""
    real = Path(os.path.realpath(folder))
    digest = hashlib.sha256(os.fsencode(real)).hexdigest()[:16]
    return data_folder() / "projects" / f"{real.name[:40]}-{digest}"


def write_private(path: Path, data: bytes, *, durable: bool = False) -> None:
    """All or nothing, and readable by its owner alone."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    draft.touch(mode=0o600, exist_ok=False)
    try:
        with draft.open("wb") as file:
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
