"""Running a search, and wording what it found and what it left out."""

import json
import re
import sys
import time
from collections import defaultdict
from pathlib import Path
from typing import IO, Any

from turnkeep.tools.tool import ToolError
from turnkeep.toolsets import search
from turnkeep.toolsets.files import MAX_FILE_BYTES
from turnkeep.toolsets.output import MAX_SECRET_LENGTH, Redact
from turnkeep.toolsets.shell import Process
from turnkeep.util.threads import in_thread

_MAX_NAMES = 10
_MAX_QUERY_CHARACTERS = 30_000
_LEAD_CHARACTERS = 60
_NOTES = {
    "literal": "The pattern is not a valid regular expression ({}), so it was taken as plain text.",
    "secret": "Not searched, as they may hold secrets: {}. Name one as path to ask for it.",
    "denied": "Not searched, as the user's rules deny reading them: {}.",
    "large": "Too large to search: {}. The shell's grep takes them.",
    "encoding": "Not searched, as their encoding is unknown: {}. The shell's iconv converts them.",
    "closed": "Not searched, as they could not be opened: {}.",
    "guessed": "Not Unicode, and read as Windows-1252: {}.",
    "more": "There is more, which offset={} shows. Narrow the search.",
}
# Nearly every search passes over some of these, so they are worth their tokens only if it fails.
_NOTES_IF_NOTHING = {
    "dialect": "The {} is tried on one line at a time, and alternatives are written a|b.",
    "binary": "Not searched, as they are binary: {}.",
    "ignored": "Left out by .gitignore: {}. Name one as path to look in it.",
}


async def find(seconds: float, redact: Redact, **asked: Any) -> str:
    limits: Any = {"max_bytes": MAX_FILE_BYTES, "margin": MAX_SECRET_LENGTH}
    query = search.Query(deadline=time.time() + seconds + 1, **limits, **asked)
    if len(json.dumps(query)) > _MAX_QUERY_CHARACTERS:
        raise ToolError("The pattern or the glob is too long. Search for a part of it.")
    # Starting a process takes longer than a listing, which so plain a glob cannot hold up.
    is_harmless = query.pattern is None and len(re.findall(r"\*+|\{", query.glob)) <= 4
    rows, is_whole = await (in_thread(_here, query) if is_harmless else _apart(query, seconds))
    found = await in_thread(_shown, rows, redact)
    notes = _notes(rows, _NOTES if found else _NOTES | _NOTES_IF_NOTHING)
    if not is_whole:
        advice = "The search took too long. Narrow it with path or glob, or simplify the pattern."
        raise ToolError("\n".join([found, *notes, advice]).lstrip())
    if found:
        return "\n".join([found, *notes])
    if any(row.kind not in ("literal", "dialect", "guessed") for row in rows):
        return "\n".join([*notes, "[Nothing was found in the other files.]"])
    return "\n".join([*notes, "[no match]" if "pattern" in asked else "[nothing found]"])


def _here(query: search.Query) -> tuple[list[search.Row], bool]:
    rows: list[search.Row] = []
    try:
        search.Search(query, rows.append).run()
    except TimeoutError:
        return rows, False
    return rows, True


async def _apart(query: search.Query, seconds: float) -> tuple[list[search.Row], bool]:
    printed = bytearray()

    def read(pipe: IO[bytes]) -> None:
        with pipe:
            while data := pipe.read(65536):
                printed.extend(data)

    program = [sys.executable, "-P", "-W", "ignore", search.__file__, json.dumps(query)]
    # It starts outside the folder, so that no module in there is ever imported.
    status = await Process(program, Path(search.__file__).parent, read).finish(seconds)
    if status:
        last_words = printed.decode(errors="replace").strip().rpartition("\n")[2][:300]
        raise ToolError(f"The search failed: {last_words}. Narrow it, or use the shell.")
    return [search.Row(*json.loads(line)) for line in printed.split(b"\n")[:-1]], status == 0


def _shown(rows: list[search.Row], redact: Redact) -> str:
    if error := next((row.text for row in rows if row.kind == "error"), None):
        raise ToolError(error)
    found = (row for row in rows if row.kind in ("name", "match"))
    return "\n".join(_match(row, redact) if row.line else row.text for row in found)


def _match(row: search.Row, redact: Redact) -> str:
    line, width = redact(row.before + row.after), search.LINE_CHARACTERS
    start = max(0, min(len(redact(row.before)) - _LEAD_CHARACTERS, len(line) - width))
    where = f"read offset={row.line}, column={row.column + start + 1}"
    cut = f" [part of a long line: {where}]" if len(line) > width else ""
    return f"{row.text}:{row.line}:{line[start : start + width]}{cut}"


def _notes(rows: list[search.Row], wordings: dict[str, str]) -> list[str]:
    names = defaultdict[str, list[str]](list)
    for row in rows:
        names[row.kind].append(row.text)
    notes = []
    for kind, wording in wordings.items():
        if listed := ", ".join(sorted(names[kind], key=lambda n: n.count("/"))[:_MAX_NAMES]):
            others = len(names[kind]) - _MAX_NAMES
            notes.append(wording.format(f"{listed} and {others:,} more" if others > 0 else listed))
    return [f"[{note}]" for note in notes]
