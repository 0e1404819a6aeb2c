"""A conversation as a chain of immutable entries.

| Kind        | `message`       | `meta`                                                        |
|-------------|-----------------|---------------------------------------------------------------|
| `setup`     |                 | `system` fragments and `tools`, in force from here on         |
| `prompt`    | a user message  | its `idempotency_key`, `assets` and own `config`, if any      |
| `nudge`     | a user message that turnkeep wrote, inside a turn |                         |
| `system`    | a system message, from a history made elsewhere |                               |
| `reply`     | as it arrived   | `stop_reason`, `origin`, `call_ids`, `waiting`, usage         |
| `result`    | one tool result | `call_id`, `name`, and `position` among the reply's calls     |
| `decision`  |                 | `call_id`, `allow`, `reason`                                  |
| `started`   |                 | the `call_id` of an approved call that may have run           |
| `amendment` |                 | a lasting change to what is sent; its `type` is a plugin's    |
| `failure`   | partial output  | `stop_reason` (`cancelled` or `error`) and `error`; never sent |
"""

import os
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from turnkeep.core.errors import ConfigError
from turnkeep.core.messages import Native
from turnkeep.core.usage import Usage
from turnkeep.util.jsonio import Json

Kind = Literal[
    "setup",
    "prompt",
    "nudge",
    "system",
    "reply",
    "result",
    "decision",
    "started",
    "amendment",
    "failure",
]


Status = Literal["idle", "queued", "running", "waiting", "interrupted", "stopped", "failed"]


def new_id() -> str:
    """Unique, and sorted by time, which keeps a store's index compact."""
    return f"{time.time_ns() // 1000:014x}{os.urandom(6).hex()}"


@dataclass(frozen=True, slots=True)
class Entry:
    kind: Kind
    message: Native = field(default_factory=dict)
    meta: Json = field(default_factory=dict)
    id: str = field(default_factory=new_id)
    created: float = field(default_factory=time.time)

    @property
    def native(self) -> Native:
        """The message with its `_metadata`. It shares the entry's data: do not change it."""
        return {**self.message, "_metadata": self.meta}


class History:
    """One branch, oldest entry first, with the facts about it that each round needs."""

    def __init__(self, entries: Iterable[Entry] = ()) -> None:
        self.entries: list[Entry] = []
        self.setup: Json | None = None
        self.amendments: list[Json] = []
        self.call_ids: set[str] = set()
        self.turn_by_key: dict[str, int] = {}
        self.summary: Json | None = None
        self.tool_state: Json = {}
        self.last_prompt = -1
        self.last_reply = -1
        self._positions: dict[str, int] = {}
        self.extend(entries)

    @property
    def head(self) -> str | None:
        return self.entries[-1].id if self.entries else None

    @property
    def reply(self) -> Entry | None:
        """The latest reply."""
        return self.entries[self.last_reply] if self.last_reply >= 0 else None

    @property
    def unanswered(self) -> list[Entry]:
        """The entries since the latest reply."""
        return self.entries[self.last_reply + 1 :]

    @property
    def needs_reply(self) -> bool:
        """Whether the model has yet to answer something."""
        if self.reply is None or any(each.kind in ("prompt", "nudge") for each in self.unanswered):
            return True
        meta = self.reply.meta
        return bool((meta.get("call_ids") and not meta.get("final")) or meta.get("continues"))

    @property
    def status(self) -> Status:
        """As far as the entries show it, when nobody is writing."""
        if self.last_prompt < 0 or not self.needs_reply:
            return "idle"
        since = self.unanswered
        if since and since[-1].kind == "failure":
            return "failed" if since[-1].meta["stop_reason"] == "error" else "stopped"
        held = self.reply.meta.get("waiting", ()) if self.reply else ()
        begun = {each.meta["call_id"] for each in since if each.kind in ("result", "started")}
        is_paused = self.last_reply > self.last_prompt and not begun.issuperset(held)
        return "waiting" if is_paused else "interrupted"

    def position(self, entry_id: str) -> int:
        """-1 for an entry that is not on this branch."""
        for at in range(len(self._positions), len(self.entries)):
            self._positions[self.entries[at].id] = at
        return self._positions.get(entry_id, -1)

    def usage(self, total: Literal["turn_usage", "session_usage"]) -> Usage:
        """A running total, from the latest reply that has one."""
        first = self.last_prompt if total == "turn_usage" else -1
        for position in range(len(self.entries) - 1, first, -1):
            if total in (meta := self.entries[position].meta):
                return Usage.from_dict(meta[total])
        return Usage()

    def end_of_turns(self, count: int | None) -> int:
        """How many entries the first `count` turns hold. A negative count is from the end."""
        starts = [at for at, entry in enumerate(self.entries) if entry.kind == "prompt"]
        if count is None or count == len(starts):
            return len(self.entries)
        if not isinstance(count, int) or not -len(starts) <= count < len(starts):
            raise ConfigError(f"There is no turn {count!r}: this session has {len(starts)}.")
        return starts[count]

    def extend(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            position = len(self.entries)
            self.entries.append(entry)
            match entry.kind:
                case "setup":
                    self.setup = entry.meta
                case "amendment":
                    self.amendments.append(entry.meta)
                    if entry.meta["type"] == "summary":
                        self.summary = entry.meta
                case "reply":
                    self.last_reply = position
                    self.call_ids.update(entry.meta.get("call_ids", ()))
                case "result":
                    self.tool_state.update(entry.meta.get("state", ()))
                case "prompt":
                    self.last_prompt = position
                    if "idempotency_key" in entry.meta:
                        self.turn_by_key[entry.meta["idempotency_key"]] = position
