"""Putting a summary in place of old turns. It is an amendment, so history stays whole."""

import json
import logging
from collections.abc import Iterator, Sequence
from typing import cast

from turnkeep.core.errors import ProviderError
from turnkeep.core.events import NoticeEvent
from turnkeep.core.history import Entry
from turnkeep.core.messages import Message, as_text
from turnkeep.core.records import Features, ReplyMeta, Summary, is_cut_short
from turnkeep.core.request import is_forced
from turnkeep.core.usage import Usage
from turnkeep.engine.model import ModelCaller
from turnkeep.engine.spec import AgentSpec
from turnkeep.engine.tasks import TurnTask
from turnkeep.engine.tokens import BYTES_PER_TOKEN, context_tokens, tokens_of
from turnkeep.engine.tracing import tracing_hooks
from turnkeep.engine.views import read_once
from turnkeep.store.journal import Journal
from turnkeep.tools.calls import open_calls
from turnkeep.tools.tool import ToolContext
from turnkeep.util.jsonio import Json
from turnkeep.util.text import one_line

log = logging.getLogger("turnkeep")

_KEPT_SHARE = 0.25
_MIN_WINDOW = 1024
_INSTRUCTIONS = (
    "Summarize the conversation above so that the assistant can go on without it. Keep the user's "
    "goals and constraints, decisions, names, numbers, what tools did, and what is still to do. "
    "Write only the summary."
)
_MIN_PIECE = 200
_MAX_PIECE = 600_000
_MAX_SUMMARY_TOKENS = 16_000
_MAX_TRIES = 3


async def compact(
    spec: AgentSpec, journal: Journal, task: TurnTask, instructions: str | None
) -> str | None:
    """Between turns, when a person asks for it."""
    await journal.aperform(journal.claim_steps(task.request_id, task.cancel))
    try:
        layers, row = spec.layers, journal.row
        config, converter = layers.config(row.overrides), layers.converter(row.overrides)
        converter.provider.check_ready(config)
        active = await layers.activate(config)
        hooks = tracing_hooks(spec.hooks, active)
        context = ToolContext(None, row.id or None, "", owner=row.owner, request_id=task.request_id)
        model = ModelCaller(
            layers, active, journal, converter, task.request_id, hooks.request, lambda: context
        )
        if (summary := await Compactor(model, instructions).summary()) is None:
            return None
        meta = {**summary, "session_usage": journal.totals.session.known()}
        await journal.commit([Entry("amendment", meta=meta)])
        return str(summary["text"])
    finally:
        await journal.aperform(journal.release_steps())


class Compactor:
    def __init__(self, model: ModelCaller, instructions: str | None = None) -> None:
        self._wishes = instructions
        self._model = model
        self._converter = model.converter
        self._history = model.journal.history
        self._has_failed, self._is_prefix_reusable = False, True

    async def near_the_limit(self, features: Features, *, has_schema: bool) -> list[Json]:
        """The amendments that the next request needs: a summary, or more often none."""
        model, window = self._model, self._known_window()
        self._is_prefix_reusable = not has_schema  # A schema is part of the cached prefix.
        if not window:
            return []
        tokens = context_tokens(self._history, self._converter)
        features["context_tokens"] = tokens
        if (
            tokens <= window * model.active.config["compact_at"]
            or "compacts_itself" in model.active.tags
        ):
            return []
        summary = await self._automatic(None, _KEPT_SHARE)
        return [summary] if summary else []

    async def after_too_long(self, trial: list[Json]) -> Json | None:
        """If a summary was not enough, the next one leaves nothing but the prompt."""
        self._is_prefix_reusable = False
        earlier = next((each for each in reversed(trial) if each["type"] == "summary"), None)
        return await self._automatic(earlier, 0 if earlier else _KEPT_SHARE)

    async def summary(
        self, on_trial: Json | None = None, kept_share: float = _KEPT_SHARE
    ) -> Json | None:
        """None if there is nothing that a summary could stand for."""
        history, earlier = self._history, cast(Summary | None, on_trial) or self._history.summary
        tokens = context_tokens(history, self._converter, earlier)
        window = self._known_window() or max(tokens, _MIN_WINDOW)
        start = history.position(earlier["through"]) + 1 if earlier else 0
        end = self._cut(start, int(min(window, tokens) * kept_share))
        if end is None:
            return None
        self._model.notify(NoticeEvent("compaction", "Summarizing the earlier turns to make room."))
        kept = self._kept(int(window * BYTES_PER_TOKEN * _KEPT_SHARE))
        made = None if on_trial or self._wishes or kept else await self._by_the_endpoint(end)
        if made is None:
            summarizer = _Summarizer(self._model, window, self._wishes)
            may_fit = self._is_prefix_reusable and not (
                on_trial or open_calls(history, self._converter)
            )
            text = (may_fit and await summarizer.from_the_cache(end, tokens)) or (
                await summarizer.from_a_transcript(
                    history.entries[start:end], earlier["text"] if earlier else ""
                )
            )
            if names := one_line(", ".join(dict.fromkeys(summarizer.unread)), 1000):
                words = f"The summary was written without seeing these attachments: {names}."
                text += f"\n\n[{words} Ask for any that you need.]"
                self._model.notify(NoticeEvent("compaction", words))
            made = {"text": "\n\n".join([text, *kept])}
        if end > history.last_prompt and history.needs_reply:
            prompt = self._converter.view(history.entries[history.last_prompt])
            made["task"] = _both_ends(prompt["content"], int(window * BYTES_PER_TOKEN / 16))
        outline, skipped = history.outline(end)
        return {
            "type": "summary",
            "outline": outline,
            "skipped": skipped,
            "notice": "Earlier turns were summarized to make room. They stay stored.",
            "through": history.entries[end - 1].id,
            "made_at": history.head,
            "origin": self._model.active.provider.origin(self._model.active.config),
            **made,
        }

    def _kept(self, room: int) -> list[str]:
        """What tools have asked to outlast a summary word for word, the latest first to fit."""
        kept: list[str] = []
        for key, text in reversed(self._history.tool_state.items()):
            if key.startswith("keep:") and isinstance(text, str) and 0 < len(text) <= room:
                kept.insert(0, text)
                room -= len(text)
        return kept

    async def _automatic(self, on_trial: Json | None, kept_share: float) -> Json | None:
        history, window = self._history, self._known_window()
        if self._has_failed or not self._model.active.config["auto_compact"]:
            return None
        is_unanswered = history.last_prompt > history.last_reply
        if (
            window
            and is_unanswered
            and tokens_of(history.entries[history.last_prompt], self._converter) > window * 1.5
        ):
            return None  # No summary could make room for this prompt.
        try:
            return await self.summary(on_trial, kept_share)
        except ProviderError as error:
            self._has_failed = True
            self._model.notify(
                NoticeEvent("compaction", f"The summary failed. {error}", error.to_dict())
            )
            return None

    def _known_window(self) -> int | None:
        model, reply = self._model.active.model, self._history.reply
        is_same = reply and reply.meta["origin"].get("model") == model["id"]
        return model.get("max_input_tokens") or (
            reply.meta.get("context_window") if reply and is_same else None
        )

    def _cut(self, start: int, room: int) -> int | None:
        """Where the kept part begins: as early as `room` allows, and never inside a round."""
        history, entries = self._history, self._history.entries
        cuts, size, is_paused = [], 0, False
        for at in range(start, len(entries)):
            entry = entries[at]
            if size and (
                entry.kind == "prompt"
                or (entry.kind == "reply" and not is_paused and self._is_round(at))
            ):
                cuts.append((at, size))
            if entry.kind == "reply":
                is_paused = not self._converter.plugins_of(entry)[0].can_end_with(entry.native)
            size += tokens_of(entry, self._converter)
        if (
            size
            and history.last_reply > history.last_prompt
            and not open_calls(history, self._converter)
        ):
            cuts.append((len(entries), size))
        fitting = (at for at, before in cuts if size - before <= room)
        return next(fitting, cuts[-1][0] if cuts else None)

    def _is_round(self, at: int) -> bool:
        """Whether the reply there follows tool results in the latest turn, which may be long."""
        history = self._history
        return at > history.last_prompt and any(
            e.kind == "result" for e in history.entries[max(0, at - 4) : at]
        )

    async def _by_the_endpoint(self, end: int) -> Json | None:
        history = self._history
        ends_a_turn = end <= history.last_prompt or (
            end == len(history.entries) and not history.needs_reply
        )
        # An amendment after the cut would be missing from this request, and may concern it.
        is_amended = any(entry.kind == "amendment" for entry in history.entries[end:])
        if "summarizes" not in self._model.active.tags or not ends_a_turn or is_amended:
            return None
        try:
            reply = await self._model.ask(history.entries[:end], {"summarize": True})
        except ProviderError as error:
            log.info("The endpoint made no summary, so the model is asked for one. %s", error)
            return None
        text = self._converter.view(reply)["metadata"].get("summary")
        is_whole = not is_cut_short(reply.meta)
        return {"text": text, "message": reply.message} if text and is_whole else None


class _Summarizer:
    def __init__(self, model: ModelCaller, window: int, wishes: str | None) -> None:
        self._instructions = f"{_INSTRUCTIONS} The user adds: {wishes}" if wishes else _INSTRUCTIONS
        self.unread: list[str] = []
        """The names of media that a transcript cannot hold."""
        self._model = model
        self._converter = model.converter
        self._window = window
        self._piece = max(_MIN_PIECE, min(_MAX_PIECE, int(window * BYTES_PER_TOKEN * 0.4)))
        self._ceiling = min(window // 2, model.active.model.get("max_tokens") or window)
        self._max_tokens = min(_MAX_SUMMARY_TOKENS, window // 6, self._ceiling)

    async def from_the_cache(self, end: int, tokens: int) -> str | None:
        """Ask at the end of the conversation itself, if the endpoint has that cached."""
        model, history = self._model, self._model.journal.history
        reply, config = history.reply, model.active.config
        if not reply or reply.meta["origin"].get("model") != model.active.model["id"]:
            return None
        usage = Usage.from_dict(reply.meta.get("usage"))
        if (
            not (usage.cache_read_tokens or usage.cache_write_tokens)
            or tokens + self._max_tokens // 2 > self._window
            or reply.meta.get("continues")
        ):
            return None
        # A prompt that has no answer yet would be answered.
        stop = history.last_prompt if history.last_prompt > history.last_reply else None
        entries = [
            *history.entries[: stop and max(stop, end)],
            self._converter.entry("prompt", "user", self._instructions),
        ]
        choice = None if is_forced(config["tool_choice"]) else config["tool_choice"]
        try:
            written = await model.ask(entries, tool_choice=choice)
        except ProviderError as error:
            if error.category not in ("too_long", "invalid_request"):
                raise
            return None
        return self._finished(written)

    async def from_a_transcript(self, entries: Sequence[Entry], earlier: str) -> str:
        """As plain text: no block can be refused, and it can be cut anywhere."""
        amendments = self._model.journal.history.amendments
        refused = {e for each in amendments if each["type"] == "leave_out" for e in each["entries"]}
        self._removed = self._model.journal.history.removed_assets
        self._entries = {entry.id: entry for entry in entries if entry.id not in refused}
        messages = read_once(list(self._entries.values()), self._converter)
        transcript = "\n\n".join(map(self._line, messages))
        summary, done = earlier, 0
        if len(earlier) > 2 * self._piece:  # It was written for a larger window.
            summary, transcript = "", f"{earlier}\n\n{transcript}"
        while done < len(transcript):
            piece = transcript[done : done + self._piece]
            try:
                summary = await self._ask(summary, piece)
                done += len(piece)
            except ProviderError as error:
                if error.category != "too_long" or self._piece <= _MIN_PIECE:
                    raise
                self._piece = max(_MIN_PIECE, min(self._piece, max(len(piece), len(summary))) // 2)
                if len(summary) > self._piece:
                    summary, transcript, done = "", f"{summary}\n\n{transcript[done:]}", 0
        return summary

    async def _ask(self, summary: str, piece: str) -> str:
        so_far = f"Summary of the conversation before this:\n{summary}\n\n" if summary else ""
        text = f"<conversation>\n{so_far}{piece}\n</conversation>\n\n{self._instructions}"
        for _ in range(_MAX_TRIES):
            prompt = self._converter.entry("prompt", "user", text)
            reply = await self._model.ask([prompt], max_tokens=self._max_tokens)
            if written := self._finished(reply):
                return written
            if (reason := reply.meta["stop_reason"]) == "context_window":
                raise ProviderError("The summary outgrew the window.", category="too_long")
            if reason == "max_tokens":
                text += f" Use fewer than {self._max_tokens // 2} words."
                self._max_tokens = min(self._ceiling, self._max_tokens * 2)
            elif reason != "tool_use":
                break
        raise ProviderError(f"The model wrote no whole summary ({reason}). Nothing was changed.")

    def _finished(self, reply: Entry[ReplyMeta]) -> str | None:
        if reply.meta["stop_reason"] != "end_turn":
            return None
        return str(self._converter.view(reply)["content"]).strip() or None

    def _line(self, message: Message) -> str:
        metadata = message["metadata"]
        if metadata.get("partial") or metadata.get("discarded"):
            return ""
        parts = [
            as_text(message["content"]),
            *self._attachments(message),
            *(
                f"[called {call['name']} with {json.dumps(call['input'], ensure_ascii=False)}]"
                for call in metadata.get("tool_calls", ())
            ),
        ]
        speaker = f"result of {metadata['name']}" if message["role"] == "tool" else message["role"]
        return f"{speaker}: {' '.join(filter(None, parts))}"

    def _attachments(self, message: Message) -> Iterator[str]:
        entry = self._entries[message["metadata"]["entry"]]
        for asset in message["metadata"].get("attachments", ()):
            if asset["id"] in self._removed.get(entry.id, ()):
                continue
            name, is_text = asset["name"] or asset["type"], asset["media_type"] == "text/plain"
            if is_text and (data := self._converter.read_asset(entry, asset["id"])):
                yield f"[attached: {name}]\n{data.decode()}\n[end of {name}]"
            else:
                self.unread.append(name)
                yield f"[attached: {name}]"


def _both_ends(text: str, room: int) -> str:
    return text if len(text) <= room else f"{text[: room // 2]} […] {text[-room // 2 :]}"
