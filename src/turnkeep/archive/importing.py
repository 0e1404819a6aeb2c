"""From a file that nobody vouches for to a stored session, in one transaction."""

import logging
import time
from dataclasses import replace
from typing import Any

from msgspec import structs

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
        rows, by_id = _with_children(row, header.children), {node.entry.id: node for node in nodes}
        asides = {each.aside for each in rows}
        for _, entry in nodes:
            # A converter keeps each view that it makes, so none serves more than one entry.
            validate.check_entry(entry, converter.fresh())
            if entry.id in asides and entry.kind != "prompt":
                raise ValueError("what it has set aside is not a prompt")
        branches = [_branch(by_id, each.head) for each in rows]
        for branch in branches:
            validate.check_order(branch)
        nodes = sanitizer.entries(nodes, branches)
        by_id = {node.entry.id: node for node in nodes}
        for at, each in enumerate(rows):
            validate.rehearse(layers, each, branch := _branch(by_id, each.head))
            rows[at] = structs.replace(
                each, status="failed" if each.aside else History(branch).status
            )
    except OSError as error:
        name = error.filename or "the export"
        raise ConfigError(f"Cannot read {name}: {error.strerror or error}.") from None
    except (ValueError, MemoryError, ConfigError) as error:
        problem = one_line(str(error) or "it does not fit in memory", 400).rstrip(".")
        raise ConfigError(f"Cannot import the session: {problem}. Nothing was added.") from None
    if store.has_any([entry.id for _, entry in nodes]):
        rows, nodes = _renumbered(rows, nodes)
    row, *children = rows
    if not store.create(row, nodes, children):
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


def _with_children(row: SessionRow, children: list[jsonl.Child]) -> list[SessionRow]:
    rows = [row]
    for each in children:
        id = f"{rows[each.parent].key}/{each.reply}/{each.position}"
        rows.append(
            SessionRow(
                id=id,
                tree=row.tree,
                root=row.key,
                owner=row.owner,
                head=each.head,
                aside=each.aside,
            )
        )
    return rows


def _branch(by_id: dict[str, Node], head: str | None) -> list[Entry]:
    found = []
    while head:
        head, entry = by_id[head]
        found.append(entry)
    return found[::-1]


def _renumbered(rows: list[SessionRow], nodes: list[Node]) -> tuple[list[SessionRow], list[Node]]:
    """For a store that has these entries already. Amendments name entries, so they change too."""
    ids: dict[Any, str] = {entry.id: new_id() for _, entry in nodes}

    def mapped(value: Any) -> Any:
        if isinstance(value, dict):
            return {mapped(key): mapped(each) for key, each in value.items()}
        return list(map(mapped, value)) if isinstance(value, list) else ids.get(value, value)

    def id_of(row: SessionRow) -> str:
        return "/".join(mapped(row.id.split("/"))) if row.root else row.id

    def meta_of(entry: Entry) -> Json:
        return dict(mapped(entry.meta)) if entry.kind == "amendment" else entry.meta

    return (
        [
            structs.replace(row, id=id_of(row), head=ids.get(row.head), aside=ids.get(row.aside))
            for row in rows
        ],
        [Node(ids.get(parent), replace(e, id=ids[e.id], meta=meta_of(e))) for parent, e in nodes],
    )
