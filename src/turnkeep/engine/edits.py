"""Changes to a session between turns. They block, and serve the sync and the async API alike."""

import os
import time
from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from turnkeep.core.errors import ConfigError
from turnkeep.core.history import History, new_id
from turnkeep.core.inputs import checked_name
from turnkeep.core.settings import Layer
from turnkeep.core.totals import Totals
from turnkeep.engine.import_messages import import_messages
from turnkeep.engine.layers import Layers
from turnkeep.store.journal import Journal
from turnkeep.tools.calls import close_calls
from turnkeep.util.jsonio import Json, copy


def new_session_id() -> str:
    return os.urandom(6).hex()


def checked_id(session_id: object) -> str:
    return checked_name(session_id, "A session id")


def configure(layers: Layers, journal: Journal, changes: Json) -> None:
    def revise(stored: Json) -> Json:
        below = layers.below_a_session((stored | changes).get("preset"))
        if changes.get("preset"):
            stored = _without_what_the_preset_decides(layers, stored, below)
        revised = layers.registry.revise(below, stored, changes)
        layers.config(revised)
        return dict(copy(revised))

    journal.revise_overrides(revise)


def _without_what_the_preset_decides(layers: Layers, stored: Json, below: list[Layer]) -> Json:
    """A preset that is chosen now beats older overrides, above all those of another endpoint."""
    decided = {key for layer in below if layer.source.startswith("preset") for key in layer.values}
    if decided & {"provider", "base_url", "local", "model"}:
        settings = layers.registry.schema.settings
        decided |= {"model", *(key for key, setting in settings.items() if setting.trusted)}
    return {key: value for key, value in stored.items() if key not in decided}


def extend(layers: Layers, journal: Journal, messages: Iterable[Any]) -> None:
    with journal.claimed() as history:
        converter = layers.converter(journal.row.overrides)
        config = layers.config(journal.row.overrides)
        if entries := import_messages(messages, history, converter, config):
            added = [*close_calls(journal.history, journal.mail, converter), *entries]
            status = History([*history.entries[history.last_prompt :], *added]).status
            totals = Totals(journal.totals.session)
            journal.append(added, status=status, totals=totals, request_id=None)


def fork(journal: Journal, at: int | None, session_id: str | None) -> Journal:
    store, now = journal.store, time.time()
    row = store.find(journal.row.id) if store and at is None else None
    if row and row.key == journal.row.key and not (row.aside or row.queued):
        # All of it needs no reading: the fork catches up from what is at hand, when it is used.
        head, entries = (
            row.head,
            journal.history.entries[:] if journal.history.skipped is None else [],
        )
        row = replace(row, status="interrupted") if row.status == "running" else row
        replies = None
    else:
        history = journal.refresh()
        row, entries = journal.row, history.entries[: history.end_of_turns(at)]
        head = entries[-1].id if entries else None
        row = replace(row, status=History(entries).status, totals=None)
        replies = {entry.id for entry in entries}
    forked = replace(
        row,
        id=checked_id(session_id or new_session_id()) if store else "",
        key=new_id(),
        head=head,
        aside=None,
        request_id=None,
        mail=0,
        queued=0,
        title=row.title if head else None,
        created=now,
        updated=now,
    )
    if store and not store.fork(row, forked, replies):
        raise ConfigError(f"Session {forked.id!r} exists already. Choose another id.")
    if store:
        return Journal.of(store, forked, entries)
    copied = Journal(None, forked, entries)
    copied.copy_children(journal)
    return copied


def rewind(journal: Journal, to: int) -> None:
    with journal.claimed() as history:
        if (end := history.end_of_turns(to)) < len(history.entries):
            journal.perform(journal.rewind_steps(end))
