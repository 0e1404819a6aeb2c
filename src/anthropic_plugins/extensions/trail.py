"""What earlier replies oblige a request to carry, whatever the settings are now."""

from typing import Self

from anthropic_plugins.content.blocks import SERVER_CALL_TYPES, THINKING_TYPES, live_blocks
from anthropic_plugins.endpoints.profiles import signer_of
from turnkeep.core.history import Entry
from turnkeep.core.messages import Native
from turnkeep.core.plugins import RequestState
from turnkeep.util.jsonio import Json


class Trail:
    """A fold over the replies that go back to the endpoint whole. A round costs what it adds."""

    def __init__(self, signer: str) -> None:
        self.declared: Json | None = None
        """The server tools under which the latest reply was made."""
        self.open_calls: set[str] = set()
        """Server calls of this turn that have no result yet."""
        self.container: str | None = None
        self.holders: list[str] = []
        """The replies that hold, or cite, the work of a server tool."""
        self.signed: list[tuple[Json | None, list[str]]] = []
        """The replies that hold thinking, in runs that were made under the same server tools."""
        self._signer = signer
        self._consumed = 0

    @classmethod
    def of(cls, state: RequestState) -> Self:
        signer, entries = signer_of(state["config"]), state["history"].entries
        trail: Self | None = state["cache"].get("server_trail")
        if trail is None or trail._signer != signer:
            trail = state["cache"]["server_trail"] = cls(signer)
        for entry in entries[trail._consumed :]:
            if entry.kind in ("prompt", "nudge"):
                trail.open_calls.clear()
            elif entry.kind == "reply" and not entry.meta.get("discarded"):
                if entry.meta["origin"].get("signer") == signer:
                    trail._add_reply(entry)
                else:
                    trail.open_calls.clear()
        trail._consumed = len(entries)
        return trail

    def _add_reply(self, entry: Entry) -> None:
        self.declared = entry.meta.get("server_tools")
        self.container = container_of(entry.meta) or self.container
        content = entry.message["content"]
        kinds = {block["type"] for block in content}
        cites = any(block.get("citations") for block in content)
        if self.declared:
            self.open_calls = still_open(self.open_calls, content)
        if any(map(_is_server_block, kinds)) or (cites and self.holders):
            self.holders.append(entry.id)
        if not kinds.isdisjoint(THINKING_TYPES):
            if not self.signed or self.signed[-1][0] != self.declared:
                self.signed.append((self.declared, []))
            self.signed[-1][1].append(entry.id)


def still_open(before: set[str], content: list[Native]) -> set[str]:
    """The server calls that have no result once this content is added."""
    made = {str(b.get("id")) for _, b in live_blocks(content) if b["type"] in SERVER_CALL_TYPES}
    return (before | made) - {str(block.get("tool_use_id")) for block in content}


def container_of(meta: Json) -> str | None:
    match meta:
        case {"response": {"container": {"id": str(found)}}}:
            return found
    return None


def _is_server_block(kind: str) -> bool:
    return kind in (*SERVER_CALL_TYPES, "mcp_tool_listing") or kind.endswith("_tool_result")
