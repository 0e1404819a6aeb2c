"""Stored amendments, worked out into what they mean for each entry of the outgoing copy."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from anthropic_plugins.request.repairs import Target
from turnkeep.core.history import History
from turnkeep.util.jsonio import Json


def with_parts(amendments: Iterable[Json]) -> Iterator[Json]:
    """An amendment may carry others, which have its signer and its date."""
    for each in amendments:
        yield each
        shared = {key: each[key] for key in ("signer", "made_at") if key in each}
        yield from with_parts(part | shared for part in each.get("parts", ()))


class Amended:
    def __init__(
        self, history: History, target: Target, amendments: list[Json], appends: bool
    ) -> None:
        by_type: dict[str, list[Json]] = defaultdict(list)
        for each in amendments:
            by_type[each["type"]].append(each)

        def entries_of(kind: str) -> set[str]:
            return {entry_id for each in by_type[kind] for entry_id in each["entries"]}

        self.without_thinking = entries_of("withhold_thinking")
        self.plain = entries_of("plain_reply")
        self.left_out = entries_of("leave_out")
        self.no_strict = bool(by_type["no_strict"])
        self.empty_thinking = target.profile.requires_thinking or bool(by_type["empty_thinking"])
        self.withheld_media: dict[str, set[str]] = defaultdict(set)
        for each in by_type["withhold_media"]:
            for entry_id in each["entries"]:
                self.withheld_media[entry_id].update(each["assets"])
        self.summary = by_type["summary"][-1] if by_type["summary"] else None
        self.summarized = history.position(self.summary["through"]) + 1 if self.summary else 0
        """How many entries the summary stands for."""
        replaced = [history.position(str(a.get("made_at"))) + 1 for a in by_type["replace_setup"]]
        before_new_prefix = history.entries[: max(replaced, default=0)]
        self.declared_setups = {entry.id for entry in before_new_prefix if entry.kind == "setup"}

        # Known from the table, or learned from a refusal.
        checks_prefix = "checks_prefix" in target.tags or bool(self.without_thinking)
        if not checks_prefix and not target.profile.requires_signatures:
            return
        self._void(history, 0, len(before_new_prefix))
        if self.summary:
            self._void(history, 0, history.position(self.summary["made_at"]) + 1)
        for each in (*by_type["withhold_media"], *by_type["plain_reply"], *by_type["leave_out"]):
            first = min(map(history.position, each["entries"]), default=0)
            self._void(history, first, history.position(each["made_at"]) + 1)
        for each in by_type["no_strict"]:
            self._void(history, 0, history.position(each["made_at"]) + 1)
        setups = [at for at, entry in enumerate(history.entries) if entry.kind == "setup"]
        if checks_prefix and not appends and len(setups) > 1:
            self._void(history, 0, setups[-1])

    def _void(self, history: History, start: int, end: int) -> None:
        """These entries' thinking was signed over a prefix that is no longer sent."""
        self.without_thinking.update(entry.id for entry in history.entries[start:end])
