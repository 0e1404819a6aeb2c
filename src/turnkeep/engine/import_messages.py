"""Turning a history made elsewhere into entries."""

from collections.abc import Iterable, Mapping
from typing import Any

from turnkeep.core.converter import Converter
from turnkeep.core.errors import ConfigError
from turnkeep.core.history import Entry, History
from turnkeep.core.messages import CallView, Metadata, Native, unique_call_ids
from turnkeep.core.secrets import redact_content
from turnkeep.core.settings import Config
from turnkeep.tools.calls import OpenCall, calls_of
from turnkeep.tools.values import Outcome, describe
from turnkeep.util.jsonio import Json, clean


def import_messages(
    messages: Iterable[Any], history: History, converter: Converter, config: Config
) -> list[Entry]:
    """Raises ConfigError unless each message is sound and each call has its result in place."""
    if isinstance(messages, str | Mapping) or not isinstance(messages, Iterable):
        raise ConfigError("extend takes a list of messages.")
    importer = _Importer(history, converter, converter.provider.origin(config))
    for number, message in enumerate(messages):
        try:
            given = redact_content(_as_native(message, converter), config.secrets)
            for native in converter.provider.split_native(given):
                importer.add(native)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            problem = error if isinstance(error, ValueError) else describe(error)
            raise ConfigError(
                f"messages[{number}] is invalid: {problem}. Nothing was added."
            ) from None
    if last := next((entry for entry in reversed(importer.entries) if entry.kind == "reply"), None):
        # Calls at the very end were never ours to run: they wait for results, as if paused.
        last.meta["waiting"] = {each.call.call_id: "result" for _, each in importer.open}
    return importer.entries


def _as_native(message: Any, converter: Converter) -> Native:
    given = clean(_plain(message))
    if not isinstance(given, dict):
        raise ValueError("a message is a mapping with role and content")
    if "metadata" in given or given.get("role") == "tool":
        metadata = given.get("metadata") or given
        content = given.get("content") or ""
        entry = converter.entry("prompt", given.get("role", ""), content, metadata)
        return entry.message | {
            "_metadata": {"origin": {}}
        }  # No endpoint can verify what it thought.
    return given


def _plain(value: Any, depth: int = 0) -> Any:
    """SDK objects are found as messages, and as the blocks of a message."""
    if hasattr(value, "to_dict"):
        return value.to_dict(mode="json")
    if isinstance(value, Mapping) and not depth and isinstance(value.get("content"), list):
        return {**value, "content": [_plain(block, 1) for block in value["content"]]}
    return value


class _Importer:
    def __init__(self, history: History, converter: Converter, origin: Json) -> None:
        self.entries: list[Entry] = []
        self.open: list[tuple[str, OpenCall]] = []
        self._converter = converter
        self._origin = origin
        self._taken = set(history.call_ids)
        self._has_prompt = history.last_prompt >= 0

    def add(self, native: Native) -> None:
        given = native.pop("_metadata", None) or {}
        view = self._converter.view(self._converter.native_entry("prompt", native))
        if view["role"] == "tool":
            return self._add_result(view["content"], view["metadata"])
        if self.open:
            raise ValueError(f"call {self.open[0][0]!r} has no result before it")
        if view["role"] == "assistant":
            return self._add_reply(native, view["metadata"].get("tool_calls", ()), given)
        self._has_prompt |= view["role"] == "user"
        return self.entries.append(
            self._converter.native_entry("prompt" if view["role"] == "user" else "system", native)
        )

    def _add_reply(self, native: Native, calls: Iterable[CallView], given: Json) -> None:
        if not self._has_prompt:
            raise ValueError("a conversation begins with a user message")
        ids = [call["id"] for call in calls]
        meta: Json = {
            "stop_reason": "tool_use" if ids else "end_turn",
            "origin": given.get("origin")
            if isinstance(given.get("origin"), dict)
            else self._origin,
            "call_ids": unique_call_ids(ids, self._taken),
        }
        self._taken.update(meta["call_ids"])
        reply = self._converter.native_entry("reply", native | {"_metadata": meta})
        self.entries.append(reply)
        if ids:
            self.open = list(zip(ids, calls_of(reply, self._converter), strict=True))

    def _add_result(self, content: Any, metadata: Metadata) -> None:
        wanted = metadata["tool_call_id"]
        for place, (original_id, each) in enumerate(self.open):
            if wanted in (original_id, each.call.call_id):
                del self.open[place]
                outcome = Outcome(content, metadata.get("is_error", False))
                return self.entries.append(each.result_entry(outcome, self._converter))
        raise ValueError(f"the result for {wanted!r} answers no open call")
