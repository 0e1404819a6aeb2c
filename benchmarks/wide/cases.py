"""Every case, written once for all interfaces and stores."""

import json
from collections.abc import Callable
from typing import NamedTuple

from wide.jobs import (
    Children,
    Delete,
    DeleteOne,
    Export,
    Followed,
    Fork,
    Import,
    InWorkspace,
    Job,
    Listing,
    Map,
    Queue,
    Read,
    Rounds,
    Turn,
)
from wide.texts import LAST_WORD, WORDS, cjk, mark
from wide.web import ROUTES

from turnkeep.testing import thinking

_SIGNATURE = "c2lnbmF0dXJl" * 20
_RECORD = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "count": {"type": "integer"}},
    "required": ["name", "count"],
}


class Case(NamedTuple):
    usual: int
    title: str
    """With a place for the usual size."""
    job: Callable[[int], Job]
    not_through: tuple = ()
    """Interfaces that have the job's action, and yet no part in this case."""


def _thinking(characters):
    return Turn(blocks=[thinking("lorem " * (characters // 6), _SIGNATURE)])


def _cjk(characters):
    text = cjk(characters)
    return Turn(blocks=[text], prompt=text, answer=f"{text} {LAST_WORD}")


def _blocks(count):
    blocks = [f"Part {n}." if n % 2 else thinking(f"Step {n}.", _SIGNATURE) for n in range(count)]
    return Turn(blocks=blocks)


def _images(count):
    return Turn(images=count, settings={"context_window": 1_000_000})


def _output(count):
    records = [{"name": f"{LAST_WORD} {n}", "count": n} for n in range(count)]
    schema = {"type": "object", "properties": {"records": {"type": "array", "items": _RECORD}}}
    return Turn(answer=json.dumps({"records": records}), schema=schema)


def _followed(count):
    return Followed(blocks=["lorem " * 1000], followers=count)


def _compaction(count):
    settings = {"auto_compact": True, "context_window": 32_000}
    return Turn(count, settings, compacts=count > 300)


CASES = {
    "thinking": Case(120_000, "{} characters of thinking", _thinking),
    "cjk": Case(20_000, "{} CJK and emoji characters, each way", _cjk),
    "blocks": Case(1000, "{} small blocks", _blocks),
    "tools": Case(100, "{} tools, each called once", lambda n: Turn(tools=n)),
    "mcp": Case(50, "{} MCP tools, likewise", lambda n: Turn(tools=n, mcp=True), ("gateway",)),
    "approvals": Case(
        80,
        "{} calls to approve",
        lambda n: Turn(tools=n, approval=True),
        ("gateway", "vercel", "ag-ui"),
    ),
    "images": Case(50, "{} images", _images, ("ag-ui",)),
    "output": Case(
        500, "{} records of structured output", _output, ("app", "worker", "editor", *ROUTES)
    ),
    "rounds": Case(30, "{} tool rounds", lambda n: Rounds(rounds=n, settings={"max_rounds": 999})),
    "children": Case(30, "{} sub-agents", lambda n: Children(tools=n), ("gateway",)),
    "followers": Case(20, "{} followers of a turn", _followed),
    "queue": Case(50, "{} queued turns, each in a session of its own", lambda n: Queue(n, n)),
    "backlog": Case(30, "{} queued turns in one session", lambda n: Queue(n, 1)),
    "snapshots": Case(
        500,
        "A command and its snapshots, among {} files",
        lambda n: InWorkspace(files=n),
        ("gateway",),
    ),
    "map": Case(50, "`map` over {} prompts", Map),
    "compaction": Case(1000, "Compact {} messages", _compaction, ("gateway",)),
    "resume": Case(1000, "Resume {} messages, for a turn", Turn),
    "read": Case(1000, "Show {} messages", Read),
    "fork": Case(1000, "Fork {} messages", Fork),
    "export": Case(1000, "Export {} messages", Export),
    "html": Case(1000, "Export {} messages as HTML", lambda n: Export(n, format="html")),
    "import": Case(1000, "Import {} messages", Import),
    "delete": Case(1000, "Delete {} messages", Delete),
    "list": Case(1000, "List the latest of {} sessions", Listing),
    "index": Case(
        1000, "First search, which indexes {} sessions", lambda n: Listing(n, mark(7), False)
    ),
    "rare": Case(1000, "Search {} sessions for a rare word", lambda n: Listing(n, mark(7))),
    "common": Case(
        1000, "Search {} sessions for two common words", lambda n: Listing(n, " ".join(WORDS[:2]))
    ),
    "delete-one": Case(1000, "Delete one of {} sessions", lambda n: DeleteOne(n, mark(7))),
}
