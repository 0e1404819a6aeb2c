"""Tool call ids that Anthropic's clients accept, and that the upstream gets back unchanged."""

import re
import secrets
from base64 import urlsafe_b64decode, urlsafe_b64encode
from contextlib import suppress

_LEGAL = re.compile(r"[A-Za-z0-9_-]+")
# Some models read meaning from their own ids, such as `functions.read:0`. With no state to
# remember one in, it travels inside the legal id.
_WRAPPED = "toolu_b64_"


def for_client(upstream_id: str, taken: set[str]) -> str:
    """An id that is legal and not among those taken, to which it is added."""
    chosen = upstream_id
    if chosen and (not _LEGAL.fullmatch(chosen) or chosen.startswith(_WRAPPED)):
        chosen = _WRAPPED + urlsafe_b64encode(chosen.encode(errors="replace")).decode().rstrip("=")
    if not chosen or chosen in taken:
        chosen = f"toolu_{secrets.token_hex(12)}"
    taken.add(chosen)
    return chosen


def for_upstream(client_id: str) -> str:
    if client_id.startswith(_WRAPPED):
        with suppress(ValueError):
            return urlsafe_b64decode(f"{client_id.removeprefix(_WRAPPED)}==").decode() or client_id
    return client_id
