"""From a file that nobody vouches for to a stored session, in one transaction."""

import logging
import time
from dataclasses import replace
from typing import Any

from turnkeep.agent.archive import jsonl, vetting
from turnkeep.agent.edits import checked_id
from turnkeep.agent.runtime import Runtime
from turnkeep.core.errors import ConfigError
from turnkeep.core.history import Entry, new_id
from turnkeep.core.jsonio import Json, copy
from turnkeep.core.text import one_line
from turnkeep.store.entries import Node
from turnkeep.store.sessions import SessionRow, checked_owner

log = logging.getLogger("turnkeep")


def import_session(
    runtime: Runtime, source: jsonl.Source, session_id: str | None, owner: str | None
) -> SessionRow:
    store = runtime.required_store()
    try:
        header, nodes = jsonl.read(source)
        row = _row(header, runtime, session_id, owner)
        _vet(runtime, row, nodes)
    except (ValueError, OSError, MemoryError, ConfigError) as error:
        problem = one_line(str(error) or "it does not fit in memory", 400).rstrip(".")
        raise ConfigError(f"Cannot import the session: {problem}. Nothing was added.") from None
    nodes = _without_consent(nodes, row)
    if store.has_any([entry.id for _, entry in nodes]):
        row, nodes = _renumbered(row, nodes)
    if not store.create(row, nodes):
        raise ConfigError(f"Session {row.id!r} exists already. Import it under another id.")
    if dropped := sorted(header.overrides.keys() - row.overrides.keys()):
        log.warning("These settings are not imported: %s.", one_line(", ".join(dropped), 200))
    return row


def _row(
    header: jsonl.Header, runtime: Runtime, session_id: str | None, owner: str | None
) -> SessionRow:
    """No owner and no folder come from the file, or it could pass for someone's latest session."""
    schema, now = runtime.registry.schema, time.time()
    harmless = {
        key: value
        for key, value in header.overrides.items()
        if (setting := schema.settings.get(key))
        and not (setting.trusted or setting.secret or setting.bound_to or value is None)
    }
    return SessionRow(
        id=checked_id(header.id if session_id is None else session_id),
        head=header.head,
        aside=header.aside,
        overrides=copy(schema.check(harmless)),
        owner=checked_owner(owner),
        title=one_line(header.title or "", 200) or None,
        created=min(header.created, now),
        updated=min(header.updated, now),
    )


def _vet(runtime: Runtime, row: SessionRow, nodes: list[Node]) -> None:
    converter = runtime.converter(row.overrides)
    for _, entry in nodes:
        vetting.check_entry(entry, converter)
        if entry.id == row.aside and entry.kind != "prompt":
            raise ValueError("what it has set aside is not a prompt")
    branch = _branch(nodes, row.head)
    vetting.check_order(branch)
    vetting.rehearse(runtime, row, branch)


def _branch(nodes: list[Node], head: str | None) -> list[Entry]:
    found = []
    for parent, entry in reversed(nodes):
        if entry.id == head:
            found.append(entry)
            head = parent
    return found[::-1]


def _without_consent(nodes: list[Node], row: SessionRow) -> list[Node]:
    """A call that a resume would run waits for approval here, whatever the file says of it.

    That goes for earlier replies too, since a fork or a rewind can make one the latest.
    """
    rounds: list[list[Entry]] = []
    for entry in _branch(nodes, row.head):
        if entry.kind in ("reply", "prompt"):
            rounds.append([])
        if rounds:
            rounds[-1].append(entry)
    changed: dict[str, Entry] = {}
    for first, *rest in rounds:
        if first.kind != "reply" or not (waiting := first.meta.get("waiting")):
            continue
        past = {e.meta["call_id"] for e in rest if e.kind in ("result", "started")}
        held = {
            call_id: "approval" if hold == "order" and call_id not in past else hold
            for call_id, hold in waiting.items()
        }
        changed[first.id] = replace(first, meta=first.meta | {"waiting": held})
        for each in rest:
            if each.kind == "decision" and each.meta["allow"] and each.meta["call_id"] not in past:
                void = {"type": "void_decision", "call_id": each.meta["call_id"]}
                changed[each.id] = replace(each, kind="amendment", meta=void)
    return [Node(parent, changed.get(entry.id, entry)) for parent, entry in nodes]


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
