"""JSON lines, plain lines and CSV, each as records that know their line."""

import csv
import json
import logging
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice, zip_longest
from typing import Any, NamedTuple

from turnkeep.core.errors import suggest
from turnkeep.util.jsonio import Json, clean
from turnkeep.util.limits import MAX_JSON_DEPTH
from turnkeep.util.text import lines_of, one_line

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\uffff"
_HEADER_SEARCH_LINES = 100
_DECLARED_SEPARATOR = re.compile(r'"?sep=([^" \r\n])"?[,;\t ]*(?=[\r\n])', re.IGNORECASE)
_OBJECT_LINE = re.compile(r"""^[ \t\[]*+\{\s*+["']""", re.MULTILINE)
_JSON_ADVICE = (
    'Each line is "a prompt in quotes", or {"key": "a", "prompt": "..."}. '
    "To send lines as they are, add --input-format lines."
)

log = logging.getLogger("turnkeep")


class BadInput(ValueError):
    def __init__(self, problem: str, place: str | None = None) -> None:
        super().__init__(problem)
        self.place = place


class Record(NamedTuple):
    place: str
    fields: Json


class _Header(NamedTuple):
    separator: str
    line: int
    names: list[str]


def folded(name: str) -> str:
    """`First Name` and `first_name` are the same column."""
    return re.sub(r"[\s_-]+", "", name.casefold())


def read_records(text: str, form: str | None, wanted: Collection[str]) -> Iterator[Record]:
    """With no `form`, the text decides. A table's header is the row that has the `wanted` names."""
    first = next(filter(None, map(str.strip, lines_of(text))), "")
    if form in (None, "jsonl") and first.startswith("["):
        with suppress(ValueError):
            items = enumerate(_parsed(text), 1)
            return (_json_record(item, f"item {number}") for number, item in items)
    if form == "csv" or (form is None and not first.startswith("{")):
        header = _find_header(text, wanted, is_table=form == "csv")
        if header:
            return _table(text, header, wanted)
    if form == "jsonl" or (form is None and (_is_json_string(first) or _OBJECT_LINE.search(text))):
        return (_json_line(line, place) for place, line in _filled_lines(text))
    return (Record(place, {"prompt": line}) for place, line in _filled_lines(text))


def _filled_lines(text: str) -> Iterator[tuple[str, str]]:
    for number, line in enumerate(lines_of(text), 1):
        if line := line.strip():
            yield f"line {number}", line


def _parsed(text: str) -> Any:
    """It takes NaN, which Python writes for a table's empty cell, and which becomes null."""
    try:
        return json.loads(text)
    except RecursionError:
        raise ValueError(f"it nests deeper than {MAX_JSON_DEPTH} levels") from None


def _is_json_string(line: str) -> bool:
    with suppress(ValueError):
        return line.startswith('"') and isinstance(_parsed(line), str)
    return False


def _json_line(line: str, place: str) -> Record:
    try:
        value = _parsed(line)
    except ValueError as error:
        cause = getattr(error, "msg", error)
        raise BadInput(f"it is not one JSON value ({cause}). {_JSON_ADVICE}", place) from None
    return _json_record(value, place)


def _json_record(value: Any, place: str) -> Record:
    if not isinstance(value, str | dict):
        raise BadInput(f"it is neither a string nor an object. {_JSON_ADVICE}", place)
    try:
        return Record(place, clean({"prompt": value} if isinstance(value, str) else value))
    except ValueError as error:
        raise BadInput(f"{error}.", place) from None


def _find_header(text: str, wanted: Collection[str], *, is_table: bool) -> _Header | None:
    """The widest row near the top that has the names. That settles the separator too."""
    csv.field_size_limit(2**31 - 1)
    declared = _DECLARED_SEPARATOR.match(text)
    top = [line[:100_000] for line in islice(lines_of(text), _HEADER_SEARCH_LINES)]
    rows = []
    for separator in declared[1] if declared else _SEPARATORS:
        reader, line = csv.reader(top, delimiter=separator, skipinitialspace=True), 1
        for cells in reader:
            if any(names := [cell.strip() for cell in cells]) and not (declared and line == 1):
                rows.append(_Header(separator, line, names))
            line = reader.line_num + 1
    is_table, needed = is_table or bool(declared), set(map(folded, wanted))
    fitting = [
        row
        for row in rows
        if needed <= set(map(folded, row.names))
        # In a plain list of words, one of them may be "prompt".
        and (is_table or len(row.names) > 1 or row.line == rows[0].line)
    ]
    if fitting:
        return max(fitting, key=_width)
    if not is_table or not rows:
        return None
    likely = max(rows, key=lambda row: (len(needed & set(map(folded, row.names))), *_width(row)))
    missing = next(name for name in wanted if folded(name) not in map(folded, likely.names))
    nearest = one_line(suggest(missing, filter(None, likely.names)), 300)
    raise BadInput(
        f"it has no column {missing!r}. {nearest} Name columns as in --template 'Sum up: {{text}}'."
        " To send lines as they are, add --input-format lines."
    )


def _width(row: _Header) -> tuple[int, int, int]:
    return sum(map(bool, row.names)), -row.line, len(row.names)


def _table(text: str, header: _Header, wanted: Collection[str]) -> Iterator[Record]:
    lines = lines_of(text)
    above = "".join(islice(lines, header.line - 1))
    if title := _DECLARED_SEPARATOR.sub("", above, 1).strip(f'{header.separator}" \t\r\n'):
        log.warning("Left out above the header on line %d: %s", header.line, one_line(title, 80))
    names = _distinct(header, wanted)
    # A table of one column has no separator, so a comma in it is text.
    separator = header.separator if len(names) > 1 else _NO_SEPARATOR
    last_wanted = max(at for at, name in enumerate(names) if folded(name) in map(folded, wanted))
    for place, cells in _rows(lines, separator, header.line):
        if not any(cells) or cells == header.names:  # Files that were joined repeat it.
            continue
        if any(cells[len(names) :]) or len(cells) <= last_wanted:
            raise BadInput(
                f"it has {len(cells)} cell(s), and the header has {len(names)}. Remove it if it is "
                f"no data, or put quotes around each cell that holds {header.separator!r}.",
                place,
            )
        cells_by_name = zip_longest(names, header.names, cells[: len(names)], fillvalue="")
        yield Record(place, {name: cell for name, given, cell in cells_by_name if given or cell})


def _rows(lines: Iterator[str], separator: str, first: int) -> Iterator[tuple[str, list[str]]]:
    # Unless it is strict, a stray quote swallows the rows that follow.
    reader, line = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True), first
    try:
        for row in reader:
            yield f"line {line}", [cell.replace("\r\n", "\n").strip() for cell in row]
            line = first + reader.line_num
    except csv.Error:
        advice = 'Put the whole cell in quotes, and write each quote within it twice: "".'
        problem = f"a cell begins with a quote and does not end with one. {advice}"
        raise BadInput(problem, f"line {line}") from None


def _distinct(header: _Header, wanted: Collection[str]) -> list[str]:
    """A column with no name, or with one that is taken, is named by its place."""
    names: dict[str, str] = {}
    for number, name in enumerate(header.names, 1):
        if folded(name) in names and folded(name) in map(folded, wanted):
            raise BadInput(f"two columns are named {name!r}. Rename one.", f"line {header.line}")
        if not name or folded(name) in names:
            name = f"{name} (column {number})" if name else f"column {number}"
        names[name if folded(name) in names else folded(name)] = name
    return list(names.values())
