"""A conversation as a chain of immutable entries. `records.py` has what each kind holds."""

import os
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, cast

from typing_extensions import TypeVar

from turnkeep.core.errors import ConfigError
from turnkeep.core.messages import Native
from turnkeep.core.records import (
    Amendment,
    PromptMeta,
    ReplyMeta,
    SetupMeta,
    Summary,
    ToolSpec,
    awaits_results,
)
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
    "held",
    "amendment",
    "failure",
]
M = TypeVar("M", default=Any)
DEFAULT_PROVIDER = "anthropic"
SENT_KINDS = frozenset({"prompt", "nudge", "system", "reply", "result"})
Status = Literal["idle", "queued", "running", "waiting", "interrupted", "stopped", "failed"]


def new_id() -> str:
    """Unique, and sorted by time, which keeps a store's index compact."""
    return f"{time.time_ns() // 1000:014x}{os.urandom(6).hex()}"


@dataclass(frozen=True, slots=True)
class Entry(Generic[M]):
    kind: Kind
    message: Native = field(default_factory=dict)
    meta: M = field(default_factory=cast(Any, dict))
    id: str = field(default_factory=new_id)
    created: float = field(default_factory=time.time)

    @property
    def native(self) -> Native:
        """The message with its `_metadata`. It shares the entry's data: do not change it."""
        return {**self.message, "_metadata": self.meta}

    @property
    def is_sent(self) -> bool:
        return self.kind in SENT_KINDS

    @property
    def provider(self) -> str:
        return str(cast(Json, self.meta).get("provider", DEFAULT_PROVIDER))


class History:
    """One branch, oldest entry first, with the facts about it that each round needs."""

    def __init__(self, entries: Iterable[Entry] = (), skipped: int | None = None) -> None:
        self.skipped = skipped
        """If only the outline of what a summary stands for was read: the messages left out."""
        self.entries: list[Entry] = []
        self.setup: SetupMeta | None = None
        self.amendments: list[Amendment] = []
        self.removed_assets: dict[str, set[str]] = {}
        """By entry, what was removed for every endpoint."""
        self.providers: set[str] = set()
        self.call_ids: set[str] = set()
        self.turn_by_key: dict[str, int] = {}
        self.turn_by_request: dict[str, int] = {}
        self.rounds = 0
        """The replies of the latest turn."""
        self.sent = skipped or 0
        """How many of the entries are messages."""
        self.summary: Summary | None = None
        self.tool_state: Json = {}
        self.last_prompt = -1
        self.last_reply = -1
        self._positions: dict[str | None, int] = {}
        self.extend(entries)

    @property
    def head(self) -> str | None:
        return self.entries[-1].id if self.entries else None

    @property
    def tools(self) -> list[ToolSpec]:
        return self.setup["tools"] if self.setup else []

    @property
    def prompt(self) -> Entry[PromptMeta] | None:
        """The latest prompt."""
        return self.entries[self.last_prompt] if self.last_prompt >= 0 else None

    @property
    def reply(self) -> Entry[ReplyMeta] | None:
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
        return awaits_results(self.reply.meta) or bool(self.reply.meta.get("continues"))

    @property
    def status(self) -> Status:
        """As far as the entries show it, when nobody is writing."""
        if self.last_prompt < 0 or not self.needs_reply:
            return "idle"
        since = self.unanswered
        if since and since[-1].kind == "failure":
            return "failed" if since[-1].meta["stop_reason"] == "error" else "stopped"
        held = {*self.reply.meta.get("waiting", ())} if self.reply and self.rounds else set()
        for each in since:
            if each.kind == "held":
                held.add(each.meta["call_id"])
            elif each.kind in ("result", "started"):
                held.discard(each.meta["call_id"])
        return "waiting" if held else "interrupted"

    def position(self, entry_id: str | None) -> int:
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

    def outline(self, end: int) -> tuple[list[str], int]:
        """For a summary of the first `end` entries: its `outline`, and what that skips."""
        places: dict[str, list[int]] = defaultdict(list)
        state: dict[str, int] = {}
        for at, entry in enumerate(self.entries[:end]):
            places[entry.kind].append(at)
            state |= dict.fromkeys(
                entry.meta.get("state", ()) if entry.kind == "result" else (), at
            )
        prompts, replies = places["prompt"] or [0], places["reply"]
        kept = {*range(prompts[0] + 1), *replies[:1], *places["setup"][-2:], *places["amendment"]}
        kept |= {*state.values(), prompts[-1], *range(max([prompts[-1], *replies[-1:]]), end)}
        dropped = (entry.is_sent for at, entry in enumerate(self.entries[:end]) if at not in kept)
        return [self.entries[at].id for at in sorted(kept)], sum(dropped) + (self.skipped or 0)

    def end_of_turn(self, start: int) -> int | None:
        """Where the next turn begins, if there is one."""
        later = range(start + 1, self.last_prompt + 1)
        return next((at for at in later if self.entries[at].kind == "prompt"), None)

    def untold_notes(self) -> list[str]:
        """What tools have told the model beside their results, and no message carries yet."""
        notes: list[str] = []
        for entry in self.unanswered:
            if entry.kind == "result":
                notes += entry.meta.get("notes", ())
            elif entry.kind == "nudge" and entry.meta.get("carries_notes"):
                notes = []
        return notes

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
            if entry.message:
                self.providers.add(entry.provider)
            match entry.kind:
                case "setup":
                    self.setup = entry.meta
                case "amendment":
                    self._amend(entry.meta)
                case "reply":
                    self.last_reply, self.rounds = position, self.rounds + 1
                    self.call_ids.update(entry.meta.get("call_ids", ()))
                case "result":
                    self.tool_state.update(entry.meta.get("state", ()))
                case "prompt":
                    self.last_prompt, self.rounds = position, 0
                    if "idempotency_key" in entry.meta:
                        self.turn_by_key[entry.meta["idempotency_key"]] = position
            self.sent += entry.kind in SENT_KINDS
            if "request_id" in entry.meta:
                self.turn_by_request[entry.meta["request_id"]] = self.last_prompt

    def _amend(self, amendment: Amendment) -> None:
        self.amendments.append(amendment)
        if amendment["type"] == "summary":
            self.summary = cast(Summary, amendment)
        elif amendment["type"] == "withhold_media" and "signer" not in amendment:
            for entry_id in amendment.get("entries", ()):
                self.removed_assets.setdefault(entry_id, set()).update(amendment.get("assets", ()))
