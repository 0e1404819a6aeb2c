"""Asking the model for a summary of old turns, in as many pieces as its window needs."""

import json
from collections.abc import Sequence

from turnkeep.agent.context import BYTES_PER_TOKEN
from turnkeep.agent.exchange import Exchange
from turnkeep.agent.views import Converter, read_once
from turnkeep.core.errors import ProviderError
from turnkeep.core.history import Entry
from turnkeep.core.messages import Message
from turnkeep.core.usage import Usage

_INSTRUCTIONS = (
    "Summarize the conversation above so that the assistant can go on without it. Keep the user's "
    "goals and constraints, decisions, names, numbers, what tools did, and what is still to do. "
    "Write only the summary."
)
_LEAST_PIECE = 200
_MOST_PIECE = 600_000
_MOST_SUMMARY_TOKENS = 16_000
# One message may take this many pieces. The middle of a longer one is not read.
_PIECES_A_MESSAGE = 4


class Summarizer:
    """It sends a transcript as plain text: no block can be refused, and it can be cut anywhere."""

    def __init__(self, exchange: Exchange, converter: Converter, window: int) -> None:
        self.usage = Usage()
        self._exchange = exchange
        self._converter = converter
        self._piece = max(_LEAST_PIECE, min(_MOST_PIECE, int(window * BYTES_PER_TOKEN * 0.4)))
        self._max_tokens = min(
            _MOST_SUMMARY_TOKENS, window // 6, exchange.active.model.get("max_tokens") or window
        )

    async def summarize(self, entries: Sequence[Entry], earlier: str) -> str:
        amendments = self._exchange.journal.history.amendments
        refused = {e for each in amendments if each["type"] == "leave_out" for e in each["entries"]}
        readable = [entry for entry in entries if entry.id not in refused]
        lines = map(_line, read_once(readable, self._converter))
        transcript = "\n\n".join(both_ends(line, self._piece * _PIECES_A_MESSAGE) for line in lines)
        summary, done = earlier, 0
        while done < len(transcript):
            piece = transcript[done : done + self._piece]
            try:
                summary = await self._ask(both_ends(summary, self._piece), piece)
                done += len(piece)
            except ProviderError as error:
                if error.category != "too_long" or self._piece <= _LEAST_PIECE:
                    raise
                self._piece = max(
                    _LEAST_PIECE, min(self._piece, max(len(piece), len(summary))) // 2
                )
        return summary

    async def _ask(self, summary: str, piece: str) -> str:
        so_far = f"Summary of the conversation before this:\n{summary}\n\n" if summary else ""
        text = f"<conversation>\n{so_far}{piece}\n</conversation>\n\n{_INSTRUCTIONS}"
        prompt = Entry(
            "prompt", self._converter.to_native({"role": "user", "content": text, "metadata": {}})
        )
        *_, reply = await self._exchange.aside([prompt], max_tokens=self._max_tokens).request()
        self.usage += Usage.from_dict(reply.meta.get("usage"))
        written: str = self._converter.from_native(reply.native)["content"].strip()
        if not written or reply.meta.get("discarded"):
            reason = reply.meta["stop_reason"]
            raise ProviderError(f"The model wrote no summary ({reason}). Nothing was changed.")
        return written


def both_ends(text: str, room: int) -> str:
    return text if len(text) <= room else f"{text[: room // 2]} […] {text[-room // 2 :]}"


def _line(message: Message) -> str:
    metadata, content = message["metadata"], message["content"]
    if metadata.get("partial") or metadata.get("discarded"):
        return ""
    parts = [
        content if isinstance(content, str) else "\n".join(b.get("text", "") for b in content),
        *(
            f"[attached: {each['name'] or each['type']}]"
            for each in metadata.get("attachments", ())
        ),
        *(
            f"[called {call['name']} with {json.dumps(call['input'], ensure_ascii=False)}]"
            for call in metadata.get("tool_calls", ())
        ),
    ]
    speaker = f"result of {metadata['name']}" if message["role"] == "tool" else message["role"]
    return f"{speaker}: {' '.join(filter(None, parts))}"
