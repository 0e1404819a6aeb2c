"""File names as users type and read them. The command line uses it too, so it needs no Textual."""

from pathlib import Path
from typing import TYPE_CHECKING

from turnkeep.core.paths import expanded

if TYPE_CHECKING:
    from turnkeep.agent.sessions import Format

_FORMAT_BY_SUFFIX: dict[str, "Format"] = {
    ".jsonl": "jsonl",
    ".md": "markdown",
    ".markdown": "markdown",
    ".html": "html",
    ".htm": "html",
}


def export_format(path: Path) -> "Format | None":
    return _FORMAT_BY_SUFFIX.get(path.suffix.lower())


def path_or_url(typed: str, folder: Path = Path()) -> Path | str:
    """An attachment. A relative path starts from the folder."""
    return typed if typed.lower().startswith(("http://", "https://")) else folder / expanded(typed)


def short_path(folder: Path | str | None) -> str:
    if folder and Path(folder).is_relative_to(Path.home()):
        return str("~" / Path(folder).relative_to(Path.home()))
    return str(folder or "")
