"""What a session and its current turn have spent. The totals only grow."""

import zlib
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple, Self

from msgspec import Struct
from msgspec.structs import replace

from turnkeep.core.history import Entry, History
from turnkeep.core.usage import Usage
from turnkeep.util.jsonio import Json, dumps

Limit = Literal["max_rounds", "max_cost", "max_seconds", "output_retries", "repeats"]


class Charge(NamedTuple):
    """One request, as the ledger keeps it."""

    created: float
    model: str | None
    usage: Usage

    @classmethod
    def of(cls, entry: Entry) -> Self | None:
        """The charge that an entry from an export or an older store records, if any."""
        meta = entry.meta
        if entry.kind not in ("reply", "amendment") or meta.get("usage") is None:
            return None
        model = meta.get("response", {}).get("model") or meta.get("origin", {}).get("model")
        return cls(entry.created, model and str(model), Usage.from_dict(meta["usage"]))

    @property
    def id(self) -> str:
        """The same for each copy of a reply, so that an import does not count it again."""
        return f"{int(self.created * 1e6):014x}{zlib.crc32(dumps(self.usage.known())):08x}"


class Totals(Struct, frozen=True, omit_defaults=True):
    session: Usage = Usage()
    turn: Usage = Usage()
    used: dict[Limit, float] = {}
    """How much of each limit the turn has used, since it began or that limit was renewed."""
    stopped_at: tuple[Limit, ...] = ()

    @classmethod
    def of(cls, history: History) -> Self:
        """As far as a branch shows them. A fork or an import starts from these."""
        turn = history.usage("turn_usage")
        rounds = sum(each.kind == "reply" for each in history.entries[history.last_prompt + 1 :])
        used: dict[Limit, float] = {"max_rounds": rounds, "max_cost": turn.cost or 0}
        return cls(history.usage("session_usage"), turn, used)

    def snapshot(self) -> Json:
        """What an entry records of them."""
        return {"turn_usage": self.turn.known(), "session_usage": self.session.known()}

    def charged(self, usage: Usage, *, in_turn: bool = True) -> Self:
        if not in_turn:
            return replace(self, session=self.session + usage)
        spent = replace(self, session=self.session + usage, turn=self.turn + usage)
        return spent.using("max_cost", usage.cost or 0)

    def using(self, limit: Limit, amount: float = 1) -> Self:
        return replace(self, used={**self.used, limit: self.used.get(limit, 0) + amount})

    def reached(self, limits: Mapping[Limit, Any]) -> tuple[Limit, ...]:
        return tuple(
            name
            for name, most in limits.items()
            # Ten times 0.1 is a little under 1.
            if most is not None and self.used.get(name, 0) >= most * (1 - 1e-9)
        )

    def renewed(self, limits: Iterable[Limit]) -> Self:
        return replace(self, used={**self.used, **dict.fromkeys(limits, 0)})
