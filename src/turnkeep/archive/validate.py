"""Checking a stranger's entries before they are stored. Each check raises ValueError.

The host can check only its own keys. For the rest, the plugins are made to do now, on a copy,
what they will do later: show each entry, and prepare a request from them all.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

import msgspec

from turnkeep.archive import transcript
from turnkeep.core.converter import Converter
from turnkeep.core.errors import ConfigError
from turnkeep.core.history import Entry
from turnkeep.core.messages import Metadata
from turnkeep.core.records import META, Summary, ToolSpec
from turnkeep.engine import views
from turnkeep.engine.layers import Layers
from turnkeep.engine.preview import continued, next_request
from turnkeep.engine.tokens import context_tokens, tokens_of
from turnkeep.store.sessions import SessionRow
from turnkeep.util.jsonio import Json, copy

_ROLES = {
    "prompt": "user",
    "nudge": "user",
    "system": "system",
    "reply": "assistant",
    "result": "tool",
    "failure": "assistant",
}


@contextmanager
def _blaming(what: str) -> Iterator[None]:
    """Whatever a plugin raises on this data now, it would have raised in a later turn."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        problem = error if isinstance(error, ValueError) else repr(error)
        raise ValueError(f"{what} is invalid: {problem}") from None


def check_entry(entry: Entry, converter: Converter) -> None:
    with _blaming(f"the {entry.kind} entry {entry.id}"):
        msgspec.convert(entry.meta, META[entry.kind])
        # No other key, so that a file cannot declare a tool that the endpoint itself would run.
        for tool in entry.meta["tools"] if entry.kind == "setup" else ():
            if unknown := tool.keys() - ToolSpec.__annotations__.keys():
                raise ValueError(f"a tool has the unknown field {min(unknown)}")
        if entry.kind not in _ROLES:
            if entry.message:
                raise ValueError("it cannot have a message")
            return
        if entry.kind != "failure" or entry.message:
            _check_message(entry, converter)
        shown = views.set_aside(entry, converter)
        msgspec.convert(shown["metadata"], Metadata)
        if shown["role"] != _ROLES[entry.kind]:
            raise ValueError(f"its role must be {_ROLES[entry.kind]}")
        list(transcript.parts(shown))
        tokens_of(entry, converter)


def _check_message(entry: Entry, converter: Converter) -> None:
    # A reply is kept as it arrived, which need not be how an endpoint would take it.
    if entry.kind not in ("reply", "failure"):
        parts = converter.plugins_of(entry)[0].split_native(copy(entry.message))
        if len(parts) != 1 or entry.message.keys() - parts[0].keys():
            raise ValueError("it must be one message, and a tool result one by itself")
    if entry.kind == "reply":
        ids = [call["id"] for call in converter.of(entry)["metadata"].get("tool_calls", ())]
        if ids and ids != entry.meta.get("call_ids"):
            raise ValueError("its call_ids are not those of its calls")


def check_order(branch: Sequence[Entry]) -> None:
    earlier: dict[str, int] = {}
    call_ids: dict[str, int] = {}
    unanswered: set[str] = set()
    has_prompt = False
    for entry in branch:
        meta, has_prompt = entry.meta, has_prompt or entry.kind == "prompt"
        with _blaming(f"the {entry.kind} entry {entry.id}"):
            if entry.kind == "reply":
                given = meta.get("call_ids", ())
                unanswered = set(given)
                if not has_prompt:
                    raise ValueError("no prompt comes before it")
                if len(unanswered) < len(given) or not unanswered.isdisjoint(call_ids):
                    raise ValueError("it uses the id of an earlier call")
                call_ids |= dict.fromkeys(unanswered, len(earlier))
            elif entry.kind == "result":
                if meta["call_id"] not in unanswered:
                    raise ValueError("it answers no open call")
                unanswered.remove(meta["call_id"])
            elif entry.kind == "amendment" and meta["type"] == "summary":
                summary = msgspec.convert(meta, Summary)
                if not {summary["through"], summary.get("made_at")} <= earlier.keys():
                    raise ValueError("it stands for entries that do not come before it")
                # Those of the calls that it stands for are never sent again.
                call_ids = {
                    id: at for id, at in call_ids.items() if at > earlier[summary["through"]]
                }
        earlier[entry.id] = len(earlier)


def rehearse(layers: Layers, row: SessionRow, branch: Sequence[Entry]) -> None:
    """Prepare the next request, for the endpoint that made the replies and for another."""
    registry, converter = layers.registry, layers.converter(row.overrides)
    config = layers.config(row.overrides)
    provider = converter.provider
    active = registry.activate(config, provider.select_model(config, []))
    prompt = converter.entry("prompt", "user", "Go on.")
    # Without its summaries too, since a fork or a rewind may leave those behind.
    own = [_as_own(entry, provider.origin(config)) for entry in branch]
    unsummarized = [e for e in own if e.kind != "amendment" or e.meta["type"] != "summary"]
    with _blaming("its history"):
        for entries in (branch, own, *([unsummarized] if len(unsummarized) < len(own) else [])):
            context_tokens(history := continued(entries, converter, [prompt]), converter)
            with suppress(ConfigError):  # The settings are at fault, and can be changed.
                next_request(layers, history, converter, active)


def _as_own(entry: Entry, origin: Json) -> Entry:
    if entry.kind not in ("reply", "amendment"):
        return entry
    unbound = {key: value for key, value in entry.meta.items() if key != "signer"}
    return replace(entry, meta=unbound | {"origin": origin})
