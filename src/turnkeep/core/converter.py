"""Between entries and core messages. To the host, each provider's own messages are opaque."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any, cast

from turnkeep.core.attachments import Attachment
from turnkeep.core.errors import ConfigError
from turnkeep.core.events import ReasoningEvent, TextEvent
from turnkeep.core.history import DEFAULT_PROVIDER, Entry, History, Kind
from turnkeep.core.messages import Draft, Message, Native, as_text
from turnkeep.core.plugins import Extension, Provider
from turnkeep.core.records import META
from turnkeep.core.registry import Registry
from turnkeep.core.usage import Usage
from turnkeep.util.jsonio import Json, copy

_USAGES = ("usage", "turn_usage", "session_usage")
_SHOWN_OF_A_REPLY = ("stop_reason", "origin", "continues", "discarded")


class Converter:
    """Writes in one provider's format, and reads each entry in that of its own.

    It uses every installed extension, since history may hold the work of one that is now off.
    """

    def __init__(self, registry: Registry, provider: Provider) -> None:
        self.provider = provider
        self.stamp: Json = {} if provider.name == DEFAULT_PROVIDER else {"provider": provider.name}
        self.sizes: dict[str, int] = {}
        """Estimated tokens, by entry."""
        self._registry = registry
        self._views: dict[str, Message] = {}

    def fresh(self) -> "Converter":
        return Converter(self._registry, self.provider)

    def entry(self, kind: Kind, role: str, content: Any, metadata: Json | None = None) -> Entry:
        message: Draft = {"role": role, "content": content, "metadata": metadata or {}}
        native = self.provider.to_native(message)
        for extension in self._registry.extensions_of[self.provider.name]:
            extension.to_native(message, native)
        return self.native_entry(kind, native)

    def native_entry(self, kind: Kind, native: Native) -> Entry:
        message = {key: value for key, value in native.items() if key != "_metadata"}
        return Entry(kind, message, (native.get("_metadata") or {}) | self.stamp)

    def of(self, entry: Entry) -> Message:
        """An entry's view, made once. A converter serves one turn or one reading, and no more."""
        if entry.id not in self._views:
            self._views[entry.id] = self.view(entry)
        return self._views[entry.id]

    def glance(self, entry: Entry) -> Message:
        """Its view, which is kept only if it was before."""
        return self._views.get(entry.id) or self.view(entry)

    def view(self, entry: Entry) -> Message:
        """A copy, so that no reader can alter history."""
        provider, extensions = self.plugins_of(entry)
        native = copy(entry.native)
        message: Draft = {"role": "assistant", "content": "", "metadata": {}}
        if entry.message:
            message = provider.from_native(native)
            for extension in extensions:
                extension.from_native(native, message)
        meta, metadata = native["_metadata"], message["metadata"]
        if entry.kind == "reply":
            metadata |= {key: meta[key] for key in _SHOWN_OF_A_REPLY if key in meta}
            for call, call_id in zip(
                metadata.get("tool_calls", ()), meta.get("call_ids", ()), strict=False
            ):
                call["id"] = call_id
        elif entry.kind == "result":
            metadata |= {"tool_call_id": meta["call_id"], "name": meta.get("name")}
            metadata |= {key: meta[key] for key in ("denied", "input") if key in meta}
            metadata.setdefault("is_error", False)
        if "usage" in meta:
            usages = {key: Usage.from_dict(meta.get(key)) for key in _USAGES}
            metadata |= {key: usage.to_dict() for key, usage in usages.items()}
            metadata["usage_line"] = str(usages["usage"])
            metadata["context_window"] = meta.get("context_window")
        return cast(Message, message)

    def pieces(self, entry: Entry) -> Sequence[TextEvent | ReasoningEvent]:
        """What a reader of its stream was shown of a reply, a block at a time."""
        pieces = self.plugins_of(entry)[0].replay(entry.native) if entry.message else []
        if pieces is None:
            view = self.view(entry)
            pieces = [
                ReasoningEvent(view["metadata"].get("reasoning", "")),
                TextEvent(view["content"], 1),
            ]
        return [piece for piece in pieces if piece.text]

    def text(self, entry: Entry) -> str:
        """What was said in it, with no copy made."""
        return as_text(self.plugins_of(entry)[0].from_native(entry.native)["content"], named=False)

    def read_asset(self, entry: Entry, asset_id: str) -> bytes | None:
        provider, extensions = self.plugins_of(entry)
        found = (each.read_asset(entry.native, asset_id) for each in (provider, *extensions))
        return next((data for data in found if data is not None), None)

    def plugins_of(self, entry: Entry) -> tuple[Provider, Iterable[Extension]]:
        name = entry.provider
        if name == DEFAULT_PROVIDER and name not in self._registry.providers:
            name = self.provider.name
        return self._registry.provider(name), self._registry.extensions_of[name]

    def translated(self, history: History, cache: Json) -> History:
        """The history as this provider can read it, with the same ids in the same places."""
        name, removed = self.provider.name, history.removed_assets
        to_rewrite = {} if self.provider.applies_removals else removed
        if history.providers <= {name} and not to_rewrite:
            return history
        if cache.get("translated for") != removed:
            cache |= {"translated for": {k: {*v} for k, v in removed.items()}, "history": History()}
        known: History = cache["history"]
        known.extend(
            self._translate(entry, removed.get(entry.id, ()))
            if entry.is_sent
            and (self.plugins_of(entry)[0] is not self.provider or entry.id in to_rewrite)
            else entry
            for entry in history.entries[len(known.entries) :]
        )
        return known

    def _translate(self, entry: Entry, removed: Collection[str]) -> Entry:
        """By way of the core view, which has no signature."""
        view = self.view(entry)
        metadata, attachments, notes = dict(view["metadata"]), [], []
        for asset in view["metadata"].get("attachments", ()):
            data = self.read_asset(entry, asset["id"])
            if asset["id"] in removed or not (data or asset.get("url")):
                notes.append(f"[{asset['type']} removed]")
            else:
                attachments.append(Attachment(asset["name"], data, None if data else asset["url"]))
        text = "\n\n".join(filter(None, [*notes, as_text(view["content"], named=False)]))
        try:
            made = self.entry(
                entry.kind, view["role"], text, metadata | {"attachments": attachments}
            )
        except ConfigError as error:
            made = self.entry(entry.kind, view["role"], f"[{error}]\n\n{text}")
        hosts = META[entry.kind].__annotations__.keys() - {"provider", "response"}
        meta = made.meta | {key: value for key, value in entry.meta.items() if key in hosts}
        if entry.kind == "reply":
            meta["origin"] = {"model": entry.meta["origin"].get("model")}
        return replace(entry, message=made.message, meta=meta)
