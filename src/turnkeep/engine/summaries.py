"""Asking the model for a summary of old turns, in as many pieces as its window needs."""

import json
from collections.abc import Iterator, Sequence

from turnkeep.core.errors import ProviderError
from turnkeep.core.history import Entry
from turnkeep.core.messages import Message, as_text
from turnkeep.core.plugins import is_forced
from turnkeep.core.usage import Usage
from turnkeep.engine.model import Exchange
from turnkeep.engine.tokens import BYTES_PER_TOKEN
from turnkeep.engine.views import Converter, read_once

_INSTRUCTIONS = (
    "Summarize the conversation above so that the assistant can go on without it. Keep the user's "
    "goals and constraints, decisions, names, numbers, what tools did, and what is still to do. "
    "Write only the summary."
)
_MIN_PIECE = 200
_MAX_PIECE = 600_000
_MAX_SUMMARY_TOKENS = 16_000
_MAX_TRIES = 3


class Summarizer:
    def __init__(self, exchange: Exchange, converter: Converter, window: int) -> None:
        self.unread: list[str] = []
        """The names of media that a transcript cannot hold."""
        self._exchange = exchange
        self._converter = converter
        self._window = window
        self._piece = max(_MIN_PIECE, min(_MAX_PIECE, int(window * BYTES_PER_TOKEN * 0.4)))
        self._ceiling = min(window // 2, exchange.active.model.get("max_tokens") or window)
        self._max_tokens = min(_MAX_SUMMARY_TOKENS, window // 6, self._ceiling)

    async def from_the_cache(self, end: int, tokens: int) -> str | None:
        """Ask at the end of the conversation itself, if the endpoint has that cached."""
        exchange, history = self._exchange, self._exchange.journal.history
        reply, config = history.reply, exchange.config
        if not reply or reply.meta["origin"].get("model") != exchange.active.model["id"]:
            return None
        usage = Usage.from_dict(reply.meta.get("usage"))
        if (
            not (usage.cache_read_tokens or usage.cache_write_tokens)
            or tokens + self._max_tokens // 2 > self._window
            or "output_schema" in exchange.features
            or reply.meta.get("continues")
        ):
            return None
        # A prompt that has no answer yet would be answered.
        stop = history.last_prompt if history.last_prompt > history.last_reply else None
        entries = [*history.entries[: stop and max(stop, end)], self._prompt(_INSTRUCTIONS)]
        choice = None if is_forced(config["tool_choice"]) else config["tool_choice"]
        try:
            *_, written = await exchange.aside(entries, tool_choice=choice).request()
        except ProviderError as error:
            if error.category not in ("too_long", "invalid_request"):
                raise
            return None
        return self._finished(written)

    async def from_a_transcript(self, entries: Sequence[Entry], earlier: str) -> str:
        """As plain text: no block can be refused, and it can be cut anywhere."""
        amendments = self._exchange.journal.history.amendments
        refused = {e for each in amendments if each["type"] == "leave_out" for e in each["entries"]}
        self._removed = {
            (entry_id, asset)
            for each in amendments
            if each["type"] == "withhold_media"
            for entry_id in each["entries"]
            for asset in each["assets"]
        }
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
        text = f"<conversation>\n{so_far}{piece}\n</conversation>\n\n{_INSTRUCTIONS}"
        for _ in range(_MAX_TRIES):
            asking = self._exchange.aside([self._prompt(text)], max_tokens=self._max_tokens)
            *_, reply = await asking.request()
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

    def _prompt(self, text: str) -> Entry:
        return Entry(
            "prompt", self._converter.to_native({"role": "user", "content": text, "metadata": {}})
        )

    def _finished(self, reply: Entry) -> str | None:
        if reply.meta["stop_reason"] != "end_turn":
            return None
        return str(self._converter.from_native(reply.native)["content"]).strip() or None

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
            if (entry.id, asset["id"]) in self._removed:
                continue
            name, is_text = asset["name"] or asset["type"], asset["media_type"] == "text/plain"
            if is_text and (data := self._converter.read_asset(entry, asset["id"])):
                yield f"[attached: {name}]\n{data.decode()}\n[end of {name}]"
            else:
                self.unread.append(name)
                yield f"[attached: {name}]"


def both_ends(text: str, room: int) -> str:
    return text if len(text) <= room else f"{text[: room // 2]} […] {text[-room // 2 :]}"
