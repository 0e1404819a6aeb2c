"""A model for the bank-file tests. It has no memory but the thinking that a request brings back."""

import json
import re
import secrets
from dataclasses import dataclass
from typing import Literal

from turnkeep.testing.endpoint import Request
from turnkeep.testing.rules import blocks_of, is_on
from turnkeep.testing.script import Script, thinking, tool_use
from turnkeep.util.jsonio import Json

_NOTE = "My secret number is {}."
_NOTED = re.compile(_NOTE.format(r"(\d{6})"))


@dataclass(frozen=True)
class BankModel:
    """A responder. It thinks of six digits, and calls `read_bank_line(line)` with the last two.

    Once it has read `draws` lines, it answers with each number and each line.
    """

    keeps: Literal["all", "turn", "none"] = "all"
    """Which thinking reaches the model: `turn` is what came after the user's last words."""
    draws: int = 1
    """A second number is picked between two calls, and so needs interleaved thinking."""

    def __call__(self, request: Request) -> Script:
        seen = self.seen(request)
        usage = {"input_tokens": len(json.dumps(seen)) // 4, "output_tokens": 30}
        return Script(self._reply(request, seen), usage=usage)

    def seen(self, request: Request) -> list[Json]:
        """The blocks of the conversation that reach the model."""
        placed = [(m["role"], b) for m in request.body["messages"] for b in blocks_of(m["content"])]
        words = (at for at, (role, b) in enumerate(placed) if (role, b["type"]) == ("user", "text"))
        kept_from = {"all": 0, "turn": max(words, default=0), "none": len(placed)}[self.keeps]
        return [b for at, (_, b) in enumerate(placed) if b["type"] != "thinking" or at >= kept_from]

    def _reply(self, request: Request, seen: list[Json]) -> list[Json | str]:
        results = [block for block in seen if block["type"] == "tool_result"]
        if len(results) < self.draws:
            if not _may_think(request, between_tools=bool(results)):
                return ["I cannot pick a number without thinking."]
            number = 100_000 + secrets.randbelow(900_000)
            call = tool_use("read_bank_line", {"line": number % 100})
            return [thinking(_NOTE.format(number)), call]
        numbers = _NOTED.findall(" ".join(b["thinking"] for b in seen if b["type"] == "thinking"))
        lines = [block["text"] for result in results for block in blocks_of(result["content"])]
        recalled = " and ".join(numbers) if len(numbers) == self.draws else "forgotten"
        return [f"Number: {recalled}. Line: {' and '.join(lines)}"]


def _may_think(request: Request, *, between_tools: bool) -> bool:
    kind = request.body.get("thinking", {}).get("type", "adaptive")
    has_beta = is_on(request.betas, "interleaved-thinking")
    return kind == "adaptive" or (kind == "enabled" and (has_beta or not between_tools))
