"""The outgoing copy: one pure function of history, target and amendments.

It is a fold, so a request costs only what was added since the last. All up to the latest reply
is sealed; the tail after it is laid out anew each time, since more may still join it.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress, count
from operator import is_not
from typing import Any

from msgspec import Raw

from anthropic_plugins.content.blocks import SERVER_CALL_TYPES, THINKING_TYPES, live_blocks, text_of
from anthropic_plugins.request import repairs, setup_changes
from anthropic_plugins.request.repairs import Target
from anthropic_plugins.request.schemas import betas_for, wire_tools
from anthropic_plugins.request.setup_changes import INLINE_TOOLS_BETA, TOOL_CHANGES_BETA
from turnkeep.core.history import Entry, History
from turnkeep.core.messages import Native
from turnkeep.core.parts import as_blocks, asset_id, is_media, text_block
from turnkeep.core.records import LEFT_OUT, NOT_RUN, summary_prompt
from turnkeep.util.jsonio import Json, dumps

_NO_SETUP: Json = {"system": [], "tools": []}
_NO_RESULT: Native = {"type": "tool_result", "content": NOT_RUN, "is_error": True}

Placed = tuple[Native, list[str]]
"""A message on the wire, with the ids of the entries that it is made of."""


def with_parts(amendments: Iterable[Json]) -> Iterator[Json]:
    """An amendment may carry others, which have its signer and its date."""
    for each in amendments:
        yield each
        shared = {key: each[key] for key in ("signer", "made_at") if key in each}
        yield from with_parts(part | shared for part in each.get("parts", ()))


class _Amended:
    """What the stored amendments mean for each entry."""

    def __init__(
        self, history: History, target: Target, amendments: list[Json], appends: bool
    ) -> None:
        by_type: dict[str, list[Json]] = defaultdict(list)
        for each in amendments:
            by_type[each["type"]].append(each)

        def entries_of(kind: str) -> set[str]:
            return {entry_id for each in by_type[kind] for entry_id in each["entries"]}

        self.without_thinking = entries_of("withhold_thinking")
        self.plain = entries_of("plain_reply")
        self.left_out = entries_of("leave_out")
        self.no_strict = bool(by_type["no_strict"])
        self.empty_thinking = target.profile.requires_thinking or bool(by_type["empty_thinking"])
        self.withheld_media: dict[str, set[str]] = defaultdict(set)
        for each in by_type["withhold_media"]:
            for entry_id in each["entries"]:
                self.withheld_media[entry_id].update(each["assets"])
        self.summary = by_type["summary"][-1] if by_type["summary"] else None
        self.summarized = history.position(self.summary["through"]) + 1 if self.summary else 0
        """How many entries the summary stands for."""
        replaced = [history.position(str(a.get("made_at"))) + 1 for a in by_type["replace_setup"]]
        before_new_prefix = history.entries[: max(replaced, default=0)]
        self.declared_setups = {entry.id for entry in before_new_prefix if entry.kind == "setup"}

        # Known from the table, or learned from a refusal.
        checks_prefix = "checks_prefix" in target.tags or bool(self.without_thinking)
        if not checks_prefix and not target.profile.requires_signatures:
            return
        self._void(history, 0, len(before_new_prefix))
        if self.summary:
            self._void(history, 0, history.position(self.summary["made_at"]) + 1)
        for each in (*by_type["withhold_media"], *by_type["plain_reply"], *by_type["leave_out"]):
            first = min(map(history.position, each["entries"]), default=0)
            self._void(history, first, history.position(each["made_at"]) + 1)
        for each in by_type["no_strict"]:
            self._void(history, 0, history.position(each["made_at"]) + 1)
        setups = [at for at, entry in enumerate(history.entries) if entry.kind == "setup"]
        if checks_prefix and not appends and len(setups) > 1:
            self._void(history, 0, setups[-1])

    def _void(self, history: History, start: int, end: int) -> None:
        """These entries' thinking was signed over a prefix that is no longer sent."""
        self.without_thinking.update(entry.id for entry in history.entries[start:end])


def outgoing_copy(
    history: History, target: Target, amendments: list[Json], cache: Json
) -> "Outgoing":
    signers = None, target.signer
    applicable = [each for each in with_parts(amendments) if each.get("signer") in signers]

    def fold(appends: bool) -> Outgoing:
        slot, key = f"outgoing {appends}", (target, applicable, None if appends else history.setup)
        if slot not in cache or cache[slot][0] != key:
            cache[slot] = key, Outgoing(history, target, applicable, appends)
        outgoing: Outgoing = cache[slot][1]
        outgoing.catch_up(history.entries)
        return outgoing

    may_append = "system_messages" in target.tags and not any(
        each["type"] == "no_system_messages" and each["model"] == target.model
        for each in applicable
    )
    outgoing = fold(may_append)
    return fold(False) if outgoing.has_unsayable_change else outgoing


class Outgoing:
    def __init__(
        self, history: History, target: Target, amendments: list[Json], appends: bool
    ) -> None:
        self.appends = appends
        """Whether a change of setup goes out as a message. If not, it replaces the declared one."""
        self.declared: Json = _NO_SETUP
        """The setup that goes in the request's `system` and `tools`."""
        self.superseded: Json = _NO_SETUP
        """The setup before the declared one."""
        self.has_replaced_setup = False
        self.has_unsayable_change = False
        """Whether the tools changed in a way that this endpoint takes in no message."""
        self.block_types: set[str] = set()
        """Those that are sent in replies."""
        self.leading_system: list[str] = []
        self.betas: set[str] = set()
        self.compactions: list[Native] = []
        self._target = target
        self._amended = _Amended(history, target, amendments, appends)
        self.enforces_tools = "structured_outputs" in target.tags and not self._amended.no_strict
        # The clouds take no definition in a message, only the name of a tool that was deferred.
        self._adds_by_name = target.profile.platform is not None
        self._tools: dict[str, Json] = {}
        self._has_added_tools = False
        self._consumed = 0
        self._sealed: list[Native] = []
        self._encoded: list[Raw] = []
        self._sources: list[list[str]] = []
        self._told: Json | None = None  # The setup that the model knew at its latest reply.
        self._wanted: Json = _NO_SETUP
        self._told_bytes = 0
        self._open_server_calls: dict[str, int] = {}
        self._clear_tail()
        if summary := self._amended.summary:
            self._start_from(summary, history.entries[: self._amended.summarized])

    def messages(self) -> list[Native]:
        return [*self._sealed, *(message for message, _ in self._tail())]

    def tools(self) -> list[Json]:
        """The request's `tools`: the declared ones, then any that a message adds by name."""
        wired = wire_tools(self._tools.values(), self.enforces_tools)
        count = len(self.declared["tools"])
        return [*wired[:count], *(tool | {"defer_loading": True} for tool in wired[count:])]

    def with_encoded(self, messages: list[Native]) -> list[Any]:
        """The messages, with ready bytes for each sealed one that no extension has replaced."""
        self._encoded += [Raw(dumps(message)) for message in self._sealed[len(self._encoded) :]]
        ready: list[Any] = self._encoded[: len(messages)]
        ready += messages[len(ready) :]
        for at in self.unsealed(messages):
            ready[at] = messages[at]
        return ready

    def unsealed(self, messages: list[Native]) -> Iterator[int]:
        """The places of those that are new or replaced. No Python runs for the others."""
        yield from compress(count(), map(is_not, messages, self._sealed))
        yield from range(len(self._sealed), len(messages))

    def sources(self) -> list[list[str]]:
        """For each message, the ids of the entries that it is made of."""
        return [*self._sources, *(ids for _, ids in self._tail())]

    def text_change_bytes(self) -> tuple[int, int]:
        """The size of the system prompt's changes: those sent before, and the one that is new."""
        changes = setup_changes.text_changes(self._told or self._wanted, self._wanted)
        return self._told_bytes, sum(len(block["text"]) for block in changes)

    def catch_up(self, entries: Sequence[Entry]) -> None:
        for entry in entries[self._consumed :]:
            match entry.kind:
                case "setup":
                    self._add_setup(entry)
                case "prompt" | "nudge":
                    self._add_prompt(entry)
                case "system":
                    self._add_system(entry)
                case "result":
                    self._add_result(entry)
                case "reply":
                    self._add_reply(entry)
        self._consumed = len(entries)

    def _start_from(self, summary: Json, summarized: Sequence[Entry]) -> None:
        """The prefix is new anyway, so the setup in force at the cut is simply declared."""
        first_prompt = next((at for at, each in enumerate(summarized) if each.kind == "prompt"), 0)
        self.catch_up(
            [*summarized[:first_prompt], *(each for each in summarized if each.kind == "setup")]
        )
        self._consumed = len(summarized)
        if (
            "message" in summary
            and summary["origin"].get("signer") == self._target.signer
            and "summarizes" in self._target.tags
            and summary["through"] not in self._amended.plain
        ):
            meta = {"origin": summary["origin"]}
            self._add_reply(Entry("reply", summary["message"], meta, summary["through"]))
            return
        self._user_blocks.append(text_block(summary_prompt(summary)))

    def _clear_tail(self) -> None:
        self._calls: dict[str, Native] = {}
        self._results: dict[str, Native] = {}
        self._result_ids: list[str] = []
        self._user_blocks: list[Native] = []
        self._prompt_ids: list[str] = []
        self._system_blocks: list[Native] = []

    def _add_setup(self, entry: Entry) -> None:
        self.has_replaced_setup = not self.appends and self._told is not None
        if self._told is None or not self.appends or entry.id in self._amended.declared_setups:
            self.superseded, self.declared = self._wanted, entry.meta
            self._told = self._told and entry.meta
            self._tools = {tool["name"]: tool for tool in entry.meta["tools"]}
            self.has_unsayable_change = False
        elif self._adds_by_name:
            for tool in entry.meta["tools"]:
                # A name has one definition, and not every tool may be deferred.
                if self._tools.setdefault(tool["name"], tool) != tool or not self.declared["tools"]:
                    self.has_unsayable_change = True
        self._wanted = entry.meta

    def _add_prompt(self, entry: Entry) -> None:
        content = LEFT_OUT if entry.id in self._amended.left_out else entry.message["content"]
        self._user_blocks += repairs.user_blocks(self._as_amended(content, entry), self._target)
        self._prompt_ids.append(entry.id)
        self._drop_open_server_calls()

    def _add_system(self, entry: Entry) -> None:
        text = text_of(entry.message["content"], "\n\n")
        if not text.strip():
            return
        if not self._sealed and not self._user_blocks:
            self.leading_system.append(text)
        elif self.appends:
            self._system_blocks.append(text_block(text))
        else:
            self._user_blocks.append(text_block(f"<system>\n{text}\n</system>"))

    def _add_result(self, entry: Entry) -> None:
        call_id, [result] = entry.meta["call_id"], entry.message["content"]
        if call_id in self._calls and call_id not in self._results:
            if entry.id in self._amended.left_out:
                result = result | {"content": LEFT_OUT}
            elif entry.id in self._amended.withheld_media or entry.id in self._amended.plain:
                result = result | {"content": self._as_amended(result.get("content"), entry)}
            self._results[call_id] = repairs.result_block(
                result, self._calls[call_id], self._target
            )
            self._result_ids.append(entry.id)

    def _as_amended(self, content: Any, entry: Entry) -> Any:
        if entry.id in self._amended.plain:
            content = [b if is_media(b) else repairs.as_text(b) for b in as_blocks(content)]
        if not (withheld := self._amended.withheld_media.get(entry.id)):
            return content
        return [
            text_block(f"[{each['type']} removed]")
            if is_media(each) and asset_id(each) in withheld
            else each
            for each in as_blocks(content)
        ]

    def _add_reply(self, entry: Entry) -> None:
        tail = self._tail()
        if tail and any(block["type"] == "tool_addition" for block in tail[-1][0]["content"]):
            self._has_added_tools = True
        blocks, calls = self._reply_blocks(entry)
        if self._wanted is not _NO_SETUP and self._told is None:
            self._told = self._wanted
        if tail and tail[-1][0]["role"] == "system":
            self._told_bytes = sum(self.text_change_bytes())
            self._told = self._wanted if self._told else None
            blocks = blocks or [text_block("(no reply)")]  # A user may not follow a system message.
        if not blocks:
            return
        unsaid = [] if tail else self._system_blocks
        for message, ids in (*tail, ({"role": "assistant", "content": blocks}, [entry.id])):
            self._sealed.append(message)
            self._sources.append(ids)
        self._clear_tail()
        self._calls, self._system_blocks = calls, unsaid
        for block in blocks:
            self.block_types.add(block["type"])
            if block["type"] in SERVER_CALL_TYPES:
                self._open_server_calls[str(block.get("id"))] = len(self._sealed) - 1
            elif block["type"] == "compaction":
                self.compactions.append(block)
            elif "tool_use_id" in block:
                self._open_server_calls.pop(str(block["tool_use_id"]), None)

    def _reply_blocks(self, entry: Entry) -> tuple[list[Native], dict[str, Native]]:
        """The reply's blocks as they are sent, and its calls by the ids that results know."""
        if entry.meta.get("discarded"):
            return [], {}
        target, content = self._target, as_blocks(entry.message["content"])
        is_own = (
            entry.meta["origin"].get("signer") == target.signer
            and entry.id not in self._amended.plain
        )
        is_stale = "checks_prefix" in target.tags and self._was_told_otherwise(entry)
        withheld = THINKING_TYPES if is_stale or entry.id in self._amended.without_thinking else ()
        call_ids = iter(entry.meta.get("call_ids", ()))
        blocks, calls = [], {}
        for _, stored in live_blocks(content):
            if stored["type"] in withheld or not (
                block := repairs.reply_block(stored, is_own, target)
            ):
                continue
            if block["type"] == "tool_use":
                call_id = next(call_ids)
                if (sent_id := repairs.wire_id(call_id, is_own, target)) != block.get("id"):
                    block = block | {"id": sent_id}
                calls[call_id] = block
            blocks.append(block)
        if self._amended.empty_thinking and blocks and all(b["type"] != "thinking" for b in blocks):
            blocks.insert(0, {"type": "thinking", "thinking": "", "signature": ""})
        return blocks if target.profile.takes_text_after_calls else repairs.calls_last(
            blocks
        ), calls

    def _was_told_otherwise(self, reply: Entry) -> bool:
        """Whether its thinking was signed over the changes of setup in another form than here."""
        added_by_name = "platform" in reply.meta["origin"]
        return ("replaced_setup" in reply.meta) != self.has_replaced_setup or (
            self._has_added_tools and added_by_name != self._adds_by_name
        )

    def _drop_open_server_calls(self) -> None:
        """A user's words may not follow a server call that never got its result."""
        opened, self._open_server_calls = self._open_server_calls, {}
        for at in range(min(opened.values(), default=len(self._sealed)), len(self._sealed)):
            message = self._sealed[at]
            del self._encoded[at:]
            kept = [
                {k: v for k, v in block.items() if k != "caller" or _caller_id(v) not in opened}
                for block in message["content"]
                if block["type"] not in SERVER_CALL_TYPES or block.get("id") not in opened
            ]
            # Whether its thinking is sent differs by model, and the rest of the prefix must not.
            is_lost = len(kept) < len(message["content"])
            if is_lost and all(block["type"] in THINKING_TYPES for block in kept):
                kept.append(text_block("(interrupted)"))
            self._sealed[at] = message | {"content": kept}

    def _tail(self) -> list[Placed]:
        target = self._target
        results = [
            self._results.get(call_id) or repairs.result_block(_NO_RESULT, call, target)
            for call_id, call in self._calls.items()
        ]
        words = repairs.separated(self._user_blocks, target)
        parts = [(results, self._result_ids), (words, self._prompt_ids)]
        if not target.profile.results_apart:
            parts = [(results + words, self._result_ids + self._prompt_ids)]
        tail: list[Placed] = [
            ({"role": "user", "content": blocks}, ids) for blocks, ids in parts if blocks
        ]
        if tail and (changes := self._system_blocks + self._setup_changes()):
            tail.append(({"role": "system", "content": changes}, []))
        return tail

    def _setup_changes(self) -> list[Native]:
        if not self.appends or self._told is None or self._told is self._wanted:
            return []
        changes = setup_changes.text_changes(self._told, self._wanted)
        if "tool_calls" in self._target.tags and (
            tools := setup_changes.tool_changes(
                self._told, self._wanted, self.enforces_tools, self._adds_by_name
            )
        ):
            self.betas.add(TOOL_CHANGES_BETA if self._adds_by_name else INLINE_TOOLS_BETA)
            self.betas |= betas_for(self._wanted["tools"])
            changes += tools
        return changes


def _caller_id(caller: Any) -> str | None:
    return str(caller.get("tool_id")) if isinstance(caller, dict) else None
