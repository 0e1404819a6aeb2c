"""What a file may not decide: where requests go, and which tools run."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from turnkeep.core.history import Entry
from turnkeep.core.records import is_answer
from turnkeep.core.registry import Registry
from turnkeep.store.entries import Node
from turnkeep.tools.calls import call_id_of
from turnkeep.util.jsonio import Json, copy

# These tie a turn to the secrets and the context that its caller still has in memory.
_OF_THE_FIRST_CALLER = ("secrets", "order")


class Sanitizer:
    def __init__(self, registry: Registry) -> None:
        self._schema, self._plugins = (
            registry.schema,
            (*registry.providers.values(), *registry.extensions),
        )
        self.dropped: set[str] = set()
        """The keys of the settings that were left out."""

    def settings(self, given: Json) -> Json:
        """Those that are harmless. Raises ConfigError for a bad value."""
        harmless = {
            key: value
            for key, value in given.items()
            if (setting := self._schema.settings.get(key))
            and not (setting.trusted or setting.secret or setting.bound_to or value is None)
        }
        self.dropped |= given.keys() - harmless.keys()
        return dict(copy(self._schema.check(harmless)))

    def entries(self, nodes: list[Node], branches: Sequence[Sequence[Entry]]) -> list[Node]:
        """Earlier turns are treated like the last, which a fork or a rewind can make them."""
        changed: dict[str, Entry] = {}
        for turn in (turn for branch in branches for turn in _runs(branch, "prompt")):
            rounds = list(_runs(turn, "reply"))
            is_unfinished = rounds and not is_answer(rounds[-1][0].meta)
            for reply, *rest in rounds:
                meta = dict(reply.meta)
                for plugin in self._plugins if is_unfinished else ():
                    plugin.sanitize(meta)
                changed |= {e.id: e for e in _without_consent(replace(reply, meta=meta), rest)}
        for _, entry in nodes:
            if entry.kind == "setup":  # A definition could make the endpoint itself run a tool.
                tools = [
                    {k: v for k, v in each.items() if k != "native"} for each in entry.meta["tools"]
                ]
                changed[entry.id] = replace(entry, meta=entry.meta | {"tools": tools})
            if entry.kind == "prompt" and entry.meta:
                meta = {k: v for k, v in entry.meta.items() if k not in _OF_THE_FIRST_CALLER}
                if "config" in meta:  # A resume applies these.
                    meta["config"] = self.settings(meta["config"])
                changed[entry.id] = replace(entry, meta=meta)
        return [
            Node(node.parent, changed[node.entry.id]) if node.entry.id in changed else node
            for node in nodes
        ]


def _runs(entries: Sequence[Entry], kind: str) -> Iterator[Sequence[Entry]]:
    """Each entry of that kind, with those that follow it up to the next."""
    starts = [at for at, entry in enumerate(entries) if entry.kind == kind]
    for start, end in zip(starts, [*starts[1:], None], strict=False):
        yield entries[start:end]


def _without_consent(reply: Entry, rest: list[Entry]) -> Iterator[Entry]:
    """A call that a resume would run waits for approval, whatever the file says of it."""
    meta = reply.meta
    ended = {each.meta["call_id"] for each in rest if each.kind == "result"}
    past = ended | {each.meta["call_id"] for each in rest if each.kind == "started"}
    if waiting := meta.get("waiting"):
        meta["waiting"] = {
            call_id: "approval" if hold in ("order", "child") and call_id not in past else hold
            for call_id, hold in waiting.items()
        }
    if not ended.issuperset(meta.get("repeatable", ())):
        del meta["repeatable"]
    yield reply
    held_again = {each.meta["call_id"] for each in rest if each.kind == "held"} - ended
    for each in rest:
        is_open = call_id_of(each) not in past or call_id_of(each) in held_again
        if each.kind == "decision" and each.meta["allow"] and is_open:
            void = {"type": "void_decision", "call_id": each.meta["call_id"]}
            yield replace(each, kind="amendment", meta=void)
        elif (
            each.kind == "held"
            and is_open
            and not (each.meta["hold"] == "child" and each.meta.get("asks"))
        ):
            yield replace(each, meta=each.meta | {"hold": "approval"})
