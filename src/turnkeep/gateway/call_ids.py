"""Tool call ids that Anthropic's clients accept, and that the upstream gets back unchanged.

An id is the one thing that every client returns as it came. So what an upstream wants back with a
call travels inside it, and the gateway keeps no state.
"""

import re
import secrets
from base64 import urlsafe_b64decode, urlsafe_b64encode
from contextlib import suppress
from itertools import groupby
from typing import Any

import msgspec
from msgspec import Struct

from turnkeep.util.jsonio import Json, clean, dumps

_LEGAL = re.compile(r"[A-Za-z0-9_-]+")
# Some models read meaning from their own ids, such as `functions.read:0`.
_WRAPPED = "toolu_b64_"
_PACKED = "toolu_b64json_"
_DETAIL_TEXTS = {"reasoning.text": "text", "reasoning.summary": "summary"}


class Carried(Struct, omit_defaults=True):
    id: str = ""
    extra_content: Any = None
    """Gemini's signature of a call."""
    reasoning_details: list[Json] | None = None
    """OpenRouter's record of the reasoning. It goes with the first call of a reply."""

    def pack(self) -> str:
        return _PACKED + _encode(dumps(clean(msgspec.to_builtins(self))))


def for_client(carried: Carried, taken: set[str]) -> str:
    """An id that is legal and not among those taken, to which it is added."""
    chosen = _spell(carried)
    if not carried.id or chosen in taken or carried.id in taken:
        carried.id = f"toolu_{secrets.token_hex(12)}"
        chosen = _spell(carried)
    taken.add(chosen)
    return chosen


def for_upstream(client_id: str) -> Carried:
    with suppress(ValueError, RecursionError, msgspec.MsgspecError):
        if client_id.startswith(_WRAPPED):
            return Carried(_decode(client_id.removeprefix(_WRAPPED)).decode() or client_id)
        if client_id.startswith(_PACKED):
            data = _decode(client_id.removeprefix(_PACKED))
            return msgspec.convert(clean(msgspec.json.decode(data)), Carried)
    return Carried(client_id)


def carrier(carried: Carried) -> Json:
    """A block for what came only after the call's id had been shown."""
    return {"type": "redacted_thinking", "data": carried.pack()}


def is_carrier(block: Json) -> bool:
    data = block.get("data")
    return (
        block["type"] == "redacted_thinking" and isinstance(data, str) and data.startswith(_PACKED)
    )


def join_details(fragments: list[Json], thinking: str) -> list[Json]:
    """Streamed `reasoning_details` as whole ones. Text that the thinking block has is left out."""
    details: list[Json] = []
    for (kind, _), run in groupby(fragments, lambda each: (each.get("type"), each.get("index"))):
        pieces = list(run)
        if not (name := _DETAIL_TEXTS.get(str(kind))):
            details += pieces
            continue
        text = "".join(map(detail_text, pieces))
        whole = {
            key: value for each in pieces for key, value in each.items() if value or key == "index"
        }
        details.append(whole | {name: True if text and text == thinking else text})
    return details


def restore_details(details: list[Json], thinking: str) -> list[Json]:
    restored = []
    for detail in details:
        name = _DETAIL_TEXTS.get(str(detail.get("type")), "")
        if detail.get(name) is not True:
            restored.append(detail)
        elif thinking:  # If the client dropped it, the signature would no longer match.
            restored.append(detail | {name: thinking})
    return restored


def detail_text(detail: Json) -> str:
    return str(detail.get("text") or detail.get("summary") or "")


def _spell(carried: Carried) -> str:
    if carried.extra_content or carried.reasoning_details:
        return carried.pack()
    if _LEGAL.fullmatch(carried.id) and not carried.id.startswith((_WRAPPED, _PACKED)):
        return carried.id
    return _WRAPPED + _encode(carried.id.encode(errors="replace"))


def _encode(data: bytes) -> str:
    return urlsafe_b64encode(data).decode().rstrip("=")


def _decode(text: str) -> bytes:
    return urlsafe_b64decode(f"{text}==")
