"""The text files of a folder: reached only inside it, and replaced in one step."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from turnkeep.agent.tools import ToolError
from turnkeep.core.limits import MIB, read_within

MAX_FILE_BYTES = 16 * MIB


@contextmanager
def explained(name: str) -> Iterator[None]:
    """Errors in the model's own name for the file."""
    try:
        yield
    except FileNotFoundError:
        raise ToolError(f"There is no {name}. Use list to see what exists.") from None
    except (OSError, ValueError) as error:
        raise ToolError(f"Cannot use {name}: {getattr(error, 'strerror', error)}.") from None


def inside(root: Path, name: str) -> Path:
    """The path with every link followed, which need not exist."""
    path = Path(os.path.realpath(root / name))
    # At a loop of links, realpath gives up and leaves the rest of the path unresolved.
    if not path.is_relative_to(root) or Path(os.path.realpath(path)) != path or path.is_symlink():
        raise ToolError(f"{name} leads outside the workspace. Only files in {root} can be used.")
    return path


def read_bytes(path: Path) -> bytes:
    mode = path.stat().st_mode
    if stat.S_ISDIR(mode):
        raise ValueError("it is a folder")
    if not stat.S_ISREG(mode):  # Opening a pipe would block for good.
        raise ValueError("it is not an ordinary file")
    data = read_within(path, MAX_FILE_BYTES)
    if data is None:
        raise ValueError(f"it is over {MAX_FILE_BYTES // MIB} MiB")
    return data


def read_text(path: Path) -> str:
    """As it was saved, with its line endings and any byte-order mark."""
    data = read_bytes(path)
    try:
        if b"\0" not in data:
            return data.decode()
    except UnicodeDecodeError:
        pass
    raise ValueError("it is not UTF-8 text")


def write_text(path: Path, text: str) -> None:
    """A reader, or a crash, finds all of the old file or all of the new."""
    old = path.stat() if path.exists() else None
    if old and not (old.st_mode & 0o222 and os.access(path, os.W_OK)):
        raise ValueError("it is write-protected")
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".turnkeep-{os.urandom(6).hex()}")
    try:
        draft.touch(0o600 if old else 0o666, exist_ok=False)
        with draft.open("wb") as file:
            file.write(text.encode())
            file.flush()
            os.fsync(file.fileno())
        if old:
            _copy_rights(old, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _copy_rights(old: os.stat_result, draft: Path) -> None:
    new = draft.stat()
    if (new.st_uid, new.st_gid) != (old.st_uid, old.st_gid):
        os.chown(draft, old.st_uid, old.st_gid)
    draft.chmod(stat.S_IMODE(old.st_mode))
