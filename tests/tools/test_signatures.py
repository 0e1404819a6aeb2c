"""Any ordinary function is a tool, and a slip in its arguments is mended."""

from __future__ import annotations

import functools
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

import pytest

from turnkeep import ConfigError, Tool, ToolCall, ToolContext, ToolError

if TYPE_CHECKING:
    from sqlite3 import Connection, Row


def run(function, arguments):
    return Tool(function).bind(ToolCall("c", "it", arguments), ToolContext("db", None, "c"))()


def offered(function):
    return list(Tool(function).input_schema["properties"])


def query(text: str, context: ToolContext[Connection], db: Connection | None = None) -> list[Row]:
    return [text, context.value, db]


def test_only_what_goes_into_the_schema_has_to_resolve():
    def bound(db: Connection, text: str, clock=time.time):
        return db, text, clock

    assert offered(query) == offered(functools.partial(bound, "db")) == ["text"]
    assert run(query, {"text": "x"}) == ["x", "db", None]
    with pytest.raises(ConfigError, match="parameter db"):
        Tool(bound)
    Tool(bound, input_schema={"type": "object"})


def test_types_of_the_enclosing_function_resolve():
    @dataclass
    class Point:
        x: int

    def añadir(point: Point) -> int:
        return point.x

    assert (Tool(añadir).name, run(añadir, {"point": {"x": 2}})) == ("anadir", 2)


def search(file_path: str, tags: list[str], limit: int = 5, where: dict[str, int] | None = None):
    return file_path, tags, limit, where


@pytest.mark.parametrize(
    "slip",
    [
        {"file_path": 7, "tags": "a", "limit": None, "where": {"n": 1}},
        {"filePath": "7", "tags": '["a"]', "where": '{"n": 1}'},
        {"input": {"file_path": "7", "tags": ["a"], "where": {"n": 1}}},
    ],
    ids=str,
)
def test_slip_that_loses_nothing_is_mended(slip):
    assert run(search, slip) == ("7", ["a"], 5, {"n": 1})


@pytest.mark.parametrize(
    "wrong",
    [
        {"file_path": 1.10, "tags": []},
        {"file_path": "a", "tags": "b, c"},
        {"file_path": "a", "filePath": "b", "tags": []},
        {"file_path": "a", "tags": [], "colour": "red"},
    ],
    ids=str,
)
def test_what_is_unclear_is_refused_with_what_would_work(wrong):
    with pytest.raises(ToolError, match="It takes: file_path, tags, limit, where"):
        run(search, wrong)
