"""A stored session in one of the three formats."""

from collections.abc import Iterator
from dataclasses import replace

from msgspec import structs

from turnkeep.archive import jsonl, pages
from turnkeep.core.converter import Converter
from turnkeep.core.errors import ConfigError, suggest
from turnkeep.core.history import Entry, History
from turnkeep.core.messages import Message
from turnkeep.core.totals import Totals
from turnkeep.engine.layers import Layers
from turnkeep.engine.views import read_once
from turnkeep.store.entries import Node
from turnkeep.store.sessions import SessionRow
from turnkeep.store.store import Store
from turnkeep.util.jsonio import Json

_PAGES = {"markdown": pages.markdown, "html": pages.html}


def export(store: Store, layers: Layers, row: SessionRow, format: str) -> str:
    if format == "jsonl":
        row, children, nodes = store.whole(row)
        nodes = (Node(parent, _shareable_entry(layers, entry)) for parent, entry in nodes)
        return jsonl.write(
            structs.replace(row, overrides=_shareable(layers, row.overrides)), children, nodes
        )
    if format not in _PAGES:
        advice = suggest(str(format), ["jsonl", *_PAGES])
        raise ConfigError(f"There is no export format {format!r}. {advice}")
    row, (_, entries, *_) = store.read(row, None)
    messages = _of_the_tree(store, row, entries, layers.converter(row.overrides))
    usage = (row.totals or Totals.of(History(entries))).session
    return _PAGES[format](row.title or row.id, messages, str(usage))


def _of_the_tree(
    store: Store, row: SessionRow, entries: list[Entry], converter: Converter
) -> Iterator[Message]:
    """Each sub-agent's conversation follows the session's own."""
    yield from read_once(entries, converter)
    shown = {entry.id for entry in entries}
    for child in store.children(row):
        if child.id.split("/")[1] in shown:
            own = store.read(child, None).branch.entries
            shown.update(entry.id for entry in own)
            for message in read_once(own, converter):
                message["metadata"]["name"] = " · ".join(
                    filter(None, ["sub-agent", message["metadata"].get("name")])
                )
                yield message


def _shareable_entry(layers: Layers, entry: Entry) -> Entry:
    if entry.kind != "prompt" or "config" not in entry.meta:
        return entry
    return replace(entry, meta=entry.meta | {"config": _shareable(layers, entry.meta["config"])})


def _shareable(layers: Layers, overrides: Json) -> Json:
    """Headers and raw options may hold a credential, and no import would take them anyway."""
    settings = layers.registry.schema.settings
    return {
        key: value
        for key, value in overrides.items()
        if not (key in settings and settings[key].trusted and isinstance(value, dict | list))
    }
