"""The lossless format: a line that describes the session, then a line for each entry."""

import io
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from turnkeep.core.errors import ConfigError
from turnkeep.core.history import Entry, Kind
from turnkeep.core.inputs import decode_named
from turnkeep.store.entries import Node
from turnkeep.store.sessions import SessionRow
from turnkeep.util.jsonio import Json, clean, dumps, loads
from turnkeep.util.limits import MAX_IMPORT_BYTES, MAX_REPLY_BYTES, MIB, known_size, read_rest
from turnkeep.util.text import lines_of

T = TypeVar("T")

Source = str | bytes | os.PathLike[str] | IO[bytes]

FORMAT, VERSION = "turnkeep", 1
MAX_ENTRIES = 2_000_000
_MAX_HEADER_BYTES = 4 * MIB
_MAX_LINE_BYTES = MAX_REPLY_BYTES + 16 * MIB
_TOO_LARGE = f"it is larger than {MAX_IMPORT_BYTES // MIB} MiB"
_WRAPPING = 8  # The levels of a line around a value that was itself within the limit on nesting.
# JSON allows these bare, but a terminal obeys them, or a reader of lines splits at them.
_UNSAFE = re.compile("[\x7f-\x9f\u2028-\u202e\u2066-\u2069]")

_Id = Annotated[str, Meta(pattern=r"\A[0-9a-f]{26}\Z")]
_Time = Annotated[float, Meta(ge=0, le=2**35)]


class Child(Struct):
    """A sub-agent's session. Its entries are among the others."""

    parent: int
    """0 for the session itself, or else the place of an earlier child, counted from 1."""
    reply: _Id
    position: Annotated[int, Meta(ge=0)]
    head: _Id | None
    aside: _Id | None = None


class Header(Struct):
    id: str
    entries: Annotated[int, Meta(ge=0, le=MAX_ENTRIES)]
    head: _Id | None
    created: _Time
    updated: _Time
    aside: _Id | None = None
    title: str | None = None
    overrides: Json = {}
    children: list[Child] = []


class _Line(Struct):
    id: _Id
    parent: _Id | None
    kind: Kind
    created: _Time
    message: Json
    meta: Json


def write(row: SessionRow, children: Sequence[SessionRow], nodes: Iterable[Node]) -> str:
    lines = [
        _text(_Line(e.id, parent, e.kind, e.created, e.message, e.meta)) for parent, e in nodes
    ]
    header = Header(
        row.id, len(lines), row.head, row.created, row.updated, row.aside, row.title, row.overrides
    )
    places = {each.key: at for at, each in enumerate([row, *children])}
    for child in children:
        parent, reply, position = child.id.split("/")
        header.children.append(Child(places[parent], reply, int(position), child.head, child.aside))
    first = _text({"format": FORMAT, "version": VERSION, **msgspec.structs.asdict(header)})
    return "\n".join([first, *lines, ""])


def _text(value: object) -> str:
    line = dumps(value).decode()
    if line.isascii() and "\x7f" not in line:
        return line
    return _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", line)


def read(source: Source) -> tuple[Header, list[Node]]:
    """Raises ValueError, at the first line that is wrong. Each entry comes after its parent."""
    lines = _lines(_text_of(source))
    header = _header(next(lines, (1, None))[1])
    nodes: dict[str, Node] = {}
    for number, value in lines:
        if len(nodes) == header.entries:
            raise ValueError(f"line {number} is past its end. A file holds one session")
        line = _typed(value, _Line, number)
        if line.id in nodes or not (line.parent is None or line.parent in nodes):
            raise ValueError(f"the entry on line {number} is repeated, or has lost its parent")
        entry = Entry(line.kind, line.message, line.meta, line.id, line.created)
        nodes[line.id] = Node(line.parent, entry)
    if len(nodes) < header.entries:
        raise ValueError(f"it is cut short, at {len(nodes)} of {header.entries} entries")
    ends = [
        header.head,
        header.aside,
        *(end for c in header.children for end in (c.head, c.aside, c.reply)),
    ]
    if any(not 0 <= child.parent <= at for at, child in enumerate(header.children)):
        raise ValueError("a sub-agent on its first line comes before its parent")
    if any(end and end not in nodes for end in ends):
        raise ValueError("its first line names an entry that it does not hold")
    return header, list(nodes.values())


def _text_of(source: Source) -> str:
    if isinstance(source, os.PathLike):
        with Path(source).open("rb") as file:
            return _text_of(file)
    if isinstance(source, str):
        if source and "{" not in source[:4096]:
            raise ValueError("a string is the export itself. For a file, give a pathlib.Path")
        if len(source) > MAX_IMPORT_BYTES:
            raise ValueError(_TOO_LARGE)
        return source.removeprefix("\ufeff")
    stream = io.BytesIO(source) if isinstance(source, bytes) else source
    if isinstance(stream, io.TextIOBase) or not hasattr(stream, "readline"):
        raise ConfigError("import_ takes an export as text or bytes, a binary file, or a Path.")
    if known_size(stream) > MAX_IMPORT_BYTES:
        raise ValueError(_TOO_LARGE)
    first = stream.readline(_MAX_HEADER_BYTES + 1)
    if len(first) > _MAX_HEADER_BYTES:  # A wrong file is refused before the rest is read.
        raise ValueError(f"line 1 is longer than {_MAX_HEADER_BYTES // MIB} MiB")
    if (data := read_rest(stream, MAX_IMPORT_BYTES - len(first))) is None:
        raise ValueError(_TOO_LARGE)
    data = first + data
    return decode_named(data, "the export").text


def _lines(text: str) -> Iterator[tuple[int, Any]]:
    room = _MAX_HEADER_BYTES
    for number, line in enumerate(lines_of(text), 1):
        if len(line) > room:
            raise ValueError(f"line {number} is longer than {room // MIB} MiB")
        try:
            if line := line.strip():
                yield number, clean(loads(line), -_WRAPPING)
                room = _MAX_LINE_BYTES
        except ValueError as error:
            raise ValueError(
                f"line {number} is not one whole JSON value ({error}). "
                "Only a whole export in the jsonl format can be imported"
            ) from None


def _header(value: Any) -> Header:
    if not isinstance(value, dict) or value.get("format") != FORMAT:
        raise ValueError(
            "it is not an export of turnkeep's. For plain messages, use session.extend"
        )
    if not isinstance(value.get("version"), int):
        raise ValueError("the version on its first line is not a whole number")
    if value["version"] != VERSION:
        raise ValueError(f"this release reads exports of version {VERSION}. Upgrade turnkeep")
    return _typed(value, Header, 1)


def _typed(value: Any, kind: type[T], number: int) -> T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise ValueError(f"line {number} is invalid: {error}") from None
