"""From a file that nobody vouches for to a stored session, in one transaction."""

import logging
import time
from dataclasses import replace
from typing import Any

from turnkeep.archive import jsonl, validate
from turnkeep.archive.sanitize import Sanitizer
from turnkeep.core.errors import ConfigError
from turnkeep.core.history import Entry, History, new_id
from turnkeep.engine.edits import checked_id
from turnkeep.engine.layers import Layers
from turnkeep.store.entries import Node
from turnkeep.store.sessions import SessionRow, checked_owner
from turnkeep.store.store import Store
from turnkeep.util.jsonio import Json
from turnkeep.util.text import one_line

log = logging.getLogger("turnkeep")


def import_session(
    store: Store, layers: Layers, source: jsonl.Source, session_id: str | None, owner: str | None
) -> SessionRow:
    sanitizer = Sanitizer(layers.registry)
    try:
        header, nodes = jsonl.read(source)
        row = _row(header, sanitizer.settings(header.overrides), session_id, owner)
        converter = layers.converter(row.overrides)
        for _, entry in nodes:
            # A converter keeps each view that it makes, so none serves more than one entry.
            validate.check_entry(entry, converter.fresh())
            if entry.id == row.aside and entry.kind != "prompt":
                raise ValueError("what it has set aside is not a prompt")
        branch = _branch(nodes, row.head)
        validate.check_order(branch)
        nodes = sanitizer.entries(nodes, branch)
        row = replace(row, status="failed" if row.aside else History(branch).status)
        validate.rehearse(layers, row, _branch(nodes, row.head))
    except OSError as error:
        name = error.filename or "the export"
        raise ConfigError(f"Cannot read {name}: {error.strerror or error}.") from None
    except (ValueError, MemoryError, ConfigError) as error:
        problem = one_line(str(error) or "it does not fit in memory", 400).rstrip(".")
        raise ConfigError(f"Cannot import the session: {problem}. Nothing was added.") from None
    if store.has_any([entry.id for _, entry in nodes]):
        row, nodes = _renumbered(row, nodes)
    if not store.create(row, nodes):
        raise ConfigError(f"Session {row.id!r} exists already. Import it under another id.")
    if dropped := sorted(sanitizer.dropped):
        log.warning("These settings are not imported: %s.", one_line(", ".join(dropped), 200))
    return row


def _row(
    header: jsonl.Header, overrides: Json, session_id: str | None, owner: str | None
) -> SessionRow:
    """No owner and no folder come from the file, or it could pass for someone's latest session."""
    now = time.time()
    return SessionRow(
        id=checked_id(header.id if session_id is None else session_id),
        head=header.head,
        aside=header.aside,
        overrides=overrides,
        owner=checked_owner(owner),
        title=one_line(header.title or "", 200) or None,
        created=min(header.created, now),
        updated=min(header.updated, now),
    )


def _branch(nodes: list[Node], head: str | None) -> list[Entry]:
    found = []
    for parent, entry in reversed(nodes):
        if entry.id == head:
            found.append(entry)
            head = parent
    return found[::-1]


def _renumbered(row: SessionRow, nodes: list[Node]) -> tuple[SessionRow, list[Node]]:
    """For a store that has these entries already. Amendments name entries, so they change too."""
    ids: dict[Any, str] = {entry.id: new_id() for _, entry in nodes}

    def mapped(value: Any) -> Any:
        if isinstance(value, dict):
            return {mapped(key): mapped(each) for key, each in value.items()}
        return list(map(mapped, value)) if isinstance(value, list) else ids.get(value, value)

    def meta_of(entry: Entry) -> Json:
        return dict(mapped(entry.meta)) if entry.kind == "amendment" else entry.meta

    return (
        replace(row, head=ids.get(row.head), aside=ids.get(row.aside)),
        [Node(ids.get(parent), replace(e, id=ids[e.id], meta=meta_of(e))) for parent, e in nodes],
    )
