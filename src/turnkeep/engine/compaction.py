"""Putting a summary in place of old turns. It is an amendment, so history stays whole."""

import logging

from turnkeep.core.errors import ProviderError
from turnkeep.core.events import NoticeEvent
from turnkeep.engine.model import Exchange
from turnkeep.engine.summaries import Summarizer, both_ends
from turnkeep.engine.tokens import BYTES_PER_TOKEN, context_tokens, tokens_of
from turnkeep.engine.views import Converter
from turnkeep.tools.calls import open_calls
from turnkeep.util.jsonio import Json
from turnkeep.util.text import one_line

log = logging.getLogger("turnkeep")

_KEPT_SHARE = 0.25
_MIN_WINDOW = 1024


class Compactor:
    def __init__(self, exchange: Exchange, converter: Converter) -> None:
        self._exchange = exchange
        self._converter = converter
        self._history = exchange.journal.history
        self._has_failed = self._was_too_long = False

    async def near_the_limit(self) -> list[Json]:
        """The amendments that the next request needs: a summary, or more often none."""
        exchange, window = self._exchange, self._known_window()
        if not window:
            return []
        tokens = context_tokens(self._history, self._converter)
        exchange.features["context_tokens"] = tokens
        if (
            tokens <= window * exchange.config["compact_at"]
            or "compacts_itself" in exchange.active.tags
        ):
            return []
        summary = await self._automatic(None, _KEPT_SHARE)
        return [summary] if summary else []

    async def after_too_long(self, trial: list[Json]) -> Json | None:
        """If a summary was not enough, the next one leaves nothing but the prompt."""
        self._was_too_long = True
        earlier = next((each for each in reversed(trial) if each["type"] == "summary"), None)
        return await self._automatic(earlier, 0 if earlier else _KEPT_SHARE)

    async def summary(
        self, on_trial: Json | None = None, kept_share: float = _KEPT_SHARE
    ) -> Json | None:
        """None if there is nothing that a summary could stand for."""
        history, earlier = self._history, on_trial or self._history.summary
        tokens = context_tokens(history, self._converter, earlier)
        window = self._known_window() or max(tokens, _MIN_WINDOW)
        start = history.position(earlier["through"]) + 1 if earlier else 0
        end = self._cut(start, int(min(window, tokens) * kept_share))
        if end is None:
            return None
        self._exchange.notify(
            NoticeEvent("compaction", "Summarizing the earlier turns to make room.")
        )
        made = None if on_trial else await self._by_the_endpoint(end)
        if made is None:
            summarizer = Summarizer(self._exchange, self._converter, window)
            may_fit = not (on_trial or self._was_too_long or open_calls(history, self._converter))
            text = (may_fit and await summarizer.from_the_cache(end, tokens)) or (
                await summarizer.from_a_transcript(
                    history.entries[start:end], earlier["text"] if earlier else ""
                )
            )
            if names := one_line(", ".join(dict.fromkeys(summarizer.unread)), 1000):
                words = f"The summary was written without seeing these attachments: {names}."
                text += f"\n\n[{words} Ask for any that you need.]"
                self._exchange.notify(NoticeEvent("compaction", words))
            made = {"text": text}
        if end > history.last_prompt and history.needs_reply:
            prompt = self._converter.from_native(history.entries[history.last_prompt].native)
            made["task"] = both_ends(prompt["content"], int(window * BYTES_PER_TOKEN / 16))
        return {
            "type": "summary",
            "notice": "Earlier turns were summarized to make room. They stay stored.",
            "through": history.entries[end - 1].id,
            "made_at": history.head,
            "origin": self._exchange.active.provider.origin(self._exchange.config),
            **made,
        }

    async def _automatic(self, on_trial: Json | None, kept_share: float) -> Json | None:
        history, window = self._history, self._known_window()
        if self._has_failed or not self._exchange.config["auto_compact"]:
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
            self._exchange.notify(
                NoticeEvent("compaction", f"The summary failed. {error}", error.to_dict())
            )
            return None

    def _known_window(self) -> int | None:
        model, reply = self._exchange.active.model, self._history.reply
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
                is_paused = bool(entry.meta.get("continues") or entry.meta.get("open_server_calls"))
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
        if "summarizes" not in self._exchange.active.tags or not ends_a_turn or is_amended:
            return None
        asking = self._exchange.aside(history.entries[:end], features={"summarize": True})
        try:
            *_, reply = await asking.request()
        except ProviderError as error:
            log.info("The endpoint made no summary, so the model is asked for one. %s", error)
            return None
        text = self._converter.from_native(reply.native)["metadata"].get("summary")
        is_whole = reply.meta["stop_reason"] not in ("max_tokens", "context_window", "refusal")
        return {"text": text, "message": reply.message} if text and is_whole else None
