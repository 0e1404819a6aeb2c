"""The kinds of job: what each needs beforehand, what it asks for, and the check of its result.

An interface has a function for each action that it reaches. It gets an Order, and returns what
its user would be shown.
"""

import json
import random
import re
import sys
import time
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from PIL import Image
from wide.texts import LAST_WORD, mark, message, text
from workloads import MODEL

from turnkeep.core.history import new_id
from turnkeep.server import stored_id
from turnkeep.store.database import insert_rows
from turnkeep.store.store import open_store
from turnkeep.testing import tool_use

OWNER = "someone"
SETTINGS = {"model": MODEL, "profile": "anthropic", "auto_compact": False}
_MCP_SERVER = Path(__file__).parents[2] / "tests" / "toolsets" / "plain_server.py"
_TOOL = '''
def tool_{number}(text: str, count: int = 1) -> str:
    """Tool number {number}.

    Args:
        text: What to work on.
    """
    return text

tool_{number} = Tool(tool_{number}, approval={approval})
'''


@dataclass(frozen=True)
class Order:
    action: str
    store: str
    folder: Path
    """The run's working folder, which holds the files named here."""
    signs: list
    """What the user must be shown."""
    settings: dict = field(default_factory=SETTINGS.copy)
    session: str | None = None
    last_stored: str | None = None
    """A word of the session's last message, if it has any."""
    text: str = ""
    """A prompt or a query."""
    file: str | None = None
    """To read from, or to write."""
    tools: str | None = None
    mcp: str | None = None
    schema: str | None = None
    attachments: tuple = ()
    workspace: str | None = None
    count: int = 0
    """Of followers, or of sessions."""


def require(holds, what):
    if not holds:
        raise AssertionError(f"Wrong result: {what}")


@dataclass
class Job:
    uses_up_its_store = False

    def prepare(self, agent, store, folder):
        self.agent, self.store, self.folder, self.runs = agent, store, folder, 0

    def order(self, owner):
        """For one more run."""
        self.runs += 1
        self.owner = owner
        return self._order(Order(self.action, self.store, self.folder, []))

    def check(self, order, shown):
        require(all(sign in shown for sign in order.signs), f"{shown[-1000:]!r} was shown")

    def _write(self, name, content):
        (self.folder / name).write_text(content, "utf-8")
        return name


@dataclass
class OnSession(Job):
    """Each run has its own fork of a stored session."""

    messages: int = 0
    settings: dict = field(default_factory=dict)

    def prepare(self, *place):
        super().prepare(*place)
        self.origins = {None: self._origin(None)}

    def _origin(self, owner):
        session = self.agent.session(_id(owner, "origin"), owner=owner)
        # The app opens it from within, where the flags do not count.
        session.configure(**SETTINGS | self.settings | {"profile": None})
        session.extend(map(message, range(self.messages)))
        return session

    def _order(self, order):
        if self.owner not in self.origins:
            self.origins[self.owner] = self._origin(self.owner)
        self.session = self.origins[self.owner].fork(id=_id(self.owner, f"run{self.runs}"))
        last = mark(self.messages - 1) if self.messages else None
        settings = SETTINGS | self.settings
        return replace(order, session=self.session.id, last_stored=last, settings=settings)


@dataclass
class Turn(OnSession):
    """It has a tool round, so whatever the model sends is also sent back."""

    action = "turn"
    blocks: list = field(default_factory=list)
    prompt: str = "Go."
    answer: str = LAST_WORD
    tools: int = 1
    mcp: bool = False
    approval: bool = False
    images: int = 0
    schema: dict | None = None
    compacts: bool = False

    @cached_property
    def first_reply(self):
        names = (f"{'mcp__s__' * self.mcp}tool_{number}" for number in range(self.tools))
        return [*self.blocks, *(tool_use(name, {"text": "ran"}) for name in names)]

    def prepare(self, *place):
        super().prepare(*place)
        self.seen = []
        """The model's note on each request that ends a turn."""
        self._files = {"attachments": tuple(map(self._write_image, range(self.images)))}
        if self.mcp:
            listed = json.dumps([{"name": f"tool_{number}"} for number in range(self.tools)])
            entry = {
                "command": sys.executable,
                "args": [str(_MCP_SERVER)],
                "env": {"TOOLS": listed},
            }
            self._files["mcp"] = self._write("mcp.json", json.dumps({"mcpServers": {"s": entry}}))
        else:
            tools = (_TOOL.format(number=n, approval=self.approval) for n in range(self.tools))
            source = "from turnkeep import Tool\n" + "".join(tools)
            self._files["tools"] = self._write("tools.py", source)
        if self.schema:
            self._files["schema"] = self._write("schema.json", json.dumps(self.schema))

    def _order(self, order):
        return replace(super()._order(order), signs=[LAST_WORD], text=self.prompt, **self._files)

    def check(self, order, shown):
        super().check(order, shown)
        require(self.session.last_messages(1)[0]["content"] == self.answer, "the stored answer")
        require(len(self.seen) == 1, f"{len(self.seen)} turns ended")
        seen = self.seen.pop()
        require((seen.results, seen.images) == (self.tools, self.images), "results or images")
        require(seen.prompt == self.prompt, "the prompt")
        said = "".join(b for b in self.blocks if isinstance(b, str))
        thought = "".join(b["thinking"] for b in self.blocks if not isinstance(b, str))
        require((seen.said, seen.thought) == (said, thought), "the reply that was sent back")
        require((seen.earlier < self.messages) == self.compacts, f"{seen.earlier} messages sent")

    def _write_image(self, number):
        noise = Image.frombytes("RGB", (32, 24), random.Random(number).randbytes(32 * 24 * 3))
        noise.resize((400, 300)).save(self.folder / f"{number}.jpg")
        return f"{number}.jpg"


@dataclass
class Rounds(Turn):
    rounds: int = 0

    def check(self, order, shown):
        Job.check(self, order, shown)
        results = [each for each in self.session.messages if each["role"] == "tool"]
        require([r["content"] for r in results] == [f"ran {n}" for n in range(self.rounds)], "runs")


class Children(Turn):
    @cached_property
    def first_reply(self):
        return [tool_use("child", {"task": text(number)}) for number in range(self.tools)]

    def prepare(self, *place):
        super().prepare(*place)
        child = f"Agent(**{SETTINGS}).as_tool('child', 'Does a task.')"
        self._write("tools.py", f"from turnkeep import Agent\nchild = {child}")


@dataclass
class Followed(Turn):
    action = "followed"
    followers: int = 0

    def _order(self, order):
        return replace(super()._order(order), count=self.followers)


@dataclass
class InWorkspace(Turn):
    """A command changes a file, so a snapshot is taken before it and after."""

    files: int = 0

    @cached_property
    def first_reply(self):
        return [tool_use("shell", {"command": "echo ran | tee 0/0.txt"})]

    def _order(self, order):
        root = self.folder / f"workspace{self.runs}"
        for number in range(self.files):
            (root / str(number // 20)).mkdir(parents=True, exist_ok=True)
            (root / f"{number // 20}/{number}.txt").write_text(text(number))
        return replace(super()._order(order), workspace=str(root), tools=None)


@dataclass
class Map(Job):
    """A named job, so each result is stored. The model answers a text with its first word."""

    action = "map_"
    prompts: int

    def _order(self, order):
        lines = (json.dumps(text(number)) + "\n" for number in range(self.prompts))
        file, signs = self._write("in.jsonl", "".join(lines)), list(map(mark, range(self.prompts)))
        return replace(order, session=f"job{self.runs}", file=file, signs=signs)


@dataclass
class Queue(Map):
    """The prompts are submitted, to so many sessions, before a worker starts."""

    action = "queue"
    sessions: int

    def _order(self, order):
        return replace(super()._order(order), count=self.sessions)


class Read(OnSession):
    action = "read"

    def _order(self, order):
        return replace(super()._order(order), signs=[mark(self.messages - 1)])


class Fork(OnSession):
    action = "fork"

    def check(self, order, shown):
        made = self.agent.sessions.list(limit=1)[0]["id"]
        require(made != order.session, "there is no fork")
        last = self.agent.session(made).last_messages(1)[0]
        require(last["metadata"]["native_indices"] == [self.messages - 1], "the fork's length")


@dataclass
class Export(OnSession):
    action = "export"
    format: str = "jsonl"

    def _order(self, order):
        return replace(super()._order(order), file=f"{self.runs}.{self.format}")

    def check(self, order, shown):
        found = re.findall(r"n\d+x[a-z ]+", (self.folder / order.file).read_text("utf-8"))
        require(found == list(map(text, range(self.messages))), "the messages in the file")


class Delete(OnSession):
    action = "delete"
    uses_up_its_store = True

    def _order(self, order):
        return replace(order, session="origin")

    def check(self, order, shown):
        require(not self.agent.sessions.list(), "the session is still there")


@dataclass
class Import(Job):
    action = "import_"
    uses_up_its_store = True
    messages: int

    @cached_property
    def _exported(self):
        elsewhere = self.agent.derive(store=self.folder / "elsewhere.db")
        elsewhere.session("origin").extend(map(message, range(self.messages)))
        return elsewhere.sessions.export("origin")

    def _order(self, order):
        return replace(order, file=self._write("in.jsonl", self._exported), signs=["origin"])

    def check(self, order, shown):
        super().check(order, shown)
        stored = self.agent.sessions.export("origin")
        require(stored.split("\n")[1:] == self._exported.split("\n")[1:], "the entries")


@dataclass
class Listing(Job):
    """Of many sessions, each with two messages and a title."""

    action = "list_"
    sessions: int
    query: str = ""
    is_indexed: bool = True

    @property
    def uses_up_its_store(self):
        return not self.is_indexed

    def prepare(self, *place):
        super().prepare(*place)
        database = open_store(self.store).database
        database.write(self._fill)
        database.close()
        if self.query and self.is_indexed:
            self.agent.sessions.list(query=self.query)

    def _fill(self, sql):
        """In bulk: a commit for each session would take minutes."""
        sessions, entries, now = [], [], time.time()
        for number in range(self.sessions):
            key, prompt, reply, at = new_id(), new_id(), new_id(), now - self.sessions + number
            sessions.append((key, f"s{number}", key, reply, "{}", _title(number), at, at))
            asked, answered = (json.dumps(message(2 * number + n)) for n in (0, 1))
            entries.append((prompt, None, key, key, None, "prompt", at, "{}", asked))
            entries.append((reply, prompt, key, key, None, "reply", at, "{}", answered))
        columns = "key, id, tree, head, overrides, title, created, updated"
        insert_rows(sql, f"turnkeep_sessions ({columns})", sessions)
        insert_rows(sql, "turnkeep_entries", entries)

    def _order(self, order):
        return replace(order, text=self.query, signs=self._first_found)

    @cached_property
    def _first_found(self):
        found = [
            _title(number)
            for number in reversed(range(self.sessions))
            if all(word in text(2 * number) + text(2 * number + 1) for word in self.query.split())
        ]
        require(found, "the query would find nothing")
        return found[:10]


class DeleteOne(Listing):
    action = "delete"

    def _order(self, order):
        return replace(order, session=f"s{self.runs}")

    def check(self, order, shown):
        require(not self.agent.sessions.list(query=mark(2 * self.runs)), "it is still found")


def _id(owner, name):
    return stored_id(owner, name) if owner else name


def _title(number):
    return f"Title{number}."
