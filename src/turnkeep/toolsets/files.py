"""The text files of a folder: reached only inside it, and replaced in one step."""

import codecs
import os
import re
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from functools import partial
from itertools import islice
from pathlib import Path

from turnkeep.core.paths import expanded
from turnkeep.core.secret_files import is_store
from turnkeep.tools.tool import ToolError
from turnkeep.toolsets.search import check_opened
from turnkeep.util.limits import MIB, read_rest

MAX_FILE_BYTES = 16 * MIB
_MAX_NAMES_COMPARED = 20_000
_NOT_COMPARED = {".git", ".hg", ".svn", ".venv", "node_modules", "__pycache__"}
_WRAPPED = re.compile(r"""(["'`])(.+)\1|file://(/.*)""")


@contextmanager
def explained(root: Path, name: str) -> Iterator[None]:
    """Errors in the model's own name for the file."""
    try:
        yield
    except FileNotFoundError:
        advice = _nearest(root, name) or "Use list to see what exists."
        raise ToolError(f"There is no {name}. {advice}") from None
    except (NotADirectoryError, FileExistsError):
        raise ToolError(f"A part of {name} is a file, not a folder. Use another path.") from None
    except (OSError, ValueError) as error:
        raise ToolError(f"Cannot use {name}: {getattr(error, 'strerror', error)}.") from None


def meant(root: Path, name: str) -> Path:
    """Without quotes, spaces, backslashes and the like, unless a file is really named so."""
    if os.path.lexists(root / name):
        return root / name
    name = name.strip()
    if wrapped := _WRAPPED.fullmatch(name):
        name = wrapped[2] or wrapped[3]
    return root / expanded(name.replace("\\", "/"))


def _nearest(root: Path, name: str) -> str:
    wanted = meant(root, name).as_posix().removeprefix(f"{root.as_posix()}/").casefold()
    by_name: dict[str, list[str]] = {}
    for each in islice(_all_names(root), _MAX_NAMES_COMPARED):
        by_name.setdefault(each.rpartition("/")[2].casefold(), []).append(each)
    last = wanted.rpartition("/")[2][:255]
    close = [last] if last in by_name else get_close_matches(last, by_name)
    paths = [path for each in close for path in by_name[each]]
    best = get_close_matches(wanted[-255:], paths, cutoff=0)
    return f"Did you mean {' or '.join(best)}?" if best else ""


def _all_names(root: Path) -> Iterator[str]:
    for folder, folders, names in os.walk(root):
        folders[:] = sorted(set(folders) - _NOT_COMPARED)
        within = Path(folder).relative_to(root)
        yield from ((within / name).as_posix() for name in (*folders, *names))


def inside(root: Path, name: str) -> Path:
    """The path with every link followed, which need not exist."""
    path = Path(os.path.realpath(meant(root, name)))
    # At a loop of links, realpath gives up and leaves the rest of the path unresolved.
    if not path.is_relative_to(root) or Path(os.path.realpath(path)) != path or path.is_symlink():
        advice = f"Only files in {root} can be used. {_nearest(root, name)}"
        raise ToolError(f"{name} leads outside the workspace. {advice}".rstrip())
    return path


def read_bytes(path: Path) -> bytes:
    """Of a real path, which has no link in it."""
    mode = path.stat().st_mode
    if stat.S_ISDIR(mode):
        raise ValueError("it is a folder. Use list to see its files")
    if not stat.S_ISREG(mode):  # Opening a pipe would block for good.
        raise ValueError("it is not an ordinary file")
    if is_store(path):
        raise ValueError("it is turnkeep's store. `turnkeep sessions` shows what is in it")
    with path.open("rb") as file:
        check_opened(file.fileno(), path)
        data = read_rest(file, MAX_FILE_BYTES)
    if data is None:
        raise ValueError(
            f"it is over {MAX_FILE_BYTES // MIB} MiB. The shell's head, sed and grep take it"
        )
    return data


def encoded(text: str, encoding: str, old: bytes) -> bytes:
    """In the encoding and the byte order of the file that it replaces."""
    try:
        if old.startswith(codecs.BOM_UTF16_BE):
            return codecs.BOM_UTF16_BE + text.encode("utf_16_be")
        return text.encode(encoding)
    except UnicodeEncodeError as error:
        raise ValueError(
            f"its encoding, {encoding}, has no {text[error.start]!r}. Use another character, or "
            f"first convert the file in the shell: iconv -f {encoding} -t utf-8"
        ) from None


def check_writable(path: Path) -> os.stat_result | None:
    old = path.stat() if path.exists() else None
    if old and not (old.st_mode & 0o222 and os.access(path, os.W_OK)):
        raise ValueError("it is write-protected. Ask the user whether it may be changed")
    return old


def write_bytes(path: Path, data: bytes, mode: int = 0o666) -> None:
    """A reader, or a crash, finds all of the old file or all of the new."""
    old = check_writable(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with _held(path.parent) as folder:
        draft = folder / f".turnkeep-{os.urandom(6).hex()}"
        try:
            with open(draft, "xb", opener=partial(os.open, mode=0o600 if old else mode)) as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
                if old and sys.platform != "win32":
                    _copy_rights(old, file.fileno())
            draft.replace(folder / path.name)
        finally:
            draft.unlink(missing_ok=True)


@contextmanager
def _held(folder: Path) -> Iterator[Path]:
    """A name for the folder that no link can redirect, where there is a sandbox to try that."""
    if not Path("/proc/self/fd").is_dir():
        yield folder
        return
    descriptor = os.open(folder, os.O_DIRECTORY)
    try:
        check_opened(descriptor, folder)
        yield Path(f"/proc/self/fd/{descriptor}")
    finally:
        os.close(descriptor)


def _copy_rights(old: os.stat_result, draft: int) -> None:
    new = os.fstat(draft)
    if (new.st_uid, new.st_gid) != (old.st_uid, old.st_gid):
        os.fchown(draft, old.st_uid, old.st_gid)
    os.fchmod(draft, stat.S_IMODE(old.st_mode))
