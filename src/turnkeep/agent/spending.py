"""What the stored sessions have used and cost. The store sums; this names and orders the sums."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from typing import Literal, get_args

from turnkeep.core.errors import ConfigError, suggest
from turnkeep.core.usage import Usage
from turnkeep.store.sessions import Owner
from turnkeep.store.store import Store
from turnkeep.util.jsonio import Json

Grouping = Literal["day", "model", "session", "owner"]
Moment = date | datetime | str


@dataclass(frozen=True, slots=True)
class Spending:
    """The sum for one day, model, session or owner. `key` is None where that is no longer known."""

    key: str | None
    replies: int = 0
    unpriced: int = 0
    """Replies whose cost is not known, and so is missing from `usage.cost`."""
    usage: Usage = Usage()  # noqa: RUF009

    @property
    def cache_hit_rate(self) -> float | None:
        """The share of prompt tokens that the cache served."""
        read, prompt = self.usage.cache_read_tokens, self.usage.prompt_tokens
        return read / prompt if read is not None and prompt else None

    def __add__(self, other: "Spending") -> "Spending":
        counts = self.replies + other.replies, self.unpriced + other.unpriced
        return Spending(self.key, *counts, self.usage + other.usage)

    def to_dict(self) -> Json:
        return {
            "key": self.key,
            "replies": self.replies,
            "unpriced": self.unpriced,
            "cache_hit_rate": self.cache_hit_rate,
            "usage": self.usage.to_dict(),
        }


def summarize(
    store: Store,
    by: Grouping = "day",
    since: Moment | None = None,
    until: Moment | None = None,
    owner: Owner = ...,
) -> list[Spending]:
    """Local days in order, or the dearest first. A date as `until` includes that whole day."""
    if by not in (groupings := get_args(Grouping)):
        raise ConfigError(f"Usage cannot be summed by {by!r}. {suggest(str(by), groupings)}")
    start, end = _seconds(since, "since", days_on=0), _seconds(until, "until", days_on=1)
    if start is not None and end is not None and start >= end:
        raise ConfigError("since is later than until. Swap them.")
    sums: dict[str | None, Spending] = {}
    rows = store.usage("time" if by == "day" else by, start, end, owner)
    for key, replies, priced, usage in rows:
        key = date.fromtimestamp(key).isoformat() if by == "day" else key
        found = Spending(key, replies, replies - priced, usage)
        sums[key] = sums[key] + found if key in sums else found
    by_name = sorted(sums.values(), key=lambda each: each.key or "")
    return by_name if by == "day" else sorted(by_name, key=_weight, reverse=True)


def total(sums: Iterable[Spending]) -> Spending:
    return sum(sums, Spending(None))


def _weight(each: Spending) -> tuple[float, int]:
    usage = each.usage
    return usage.cost or 0, (usage.prompt_tokens or 0) + (usage.output_tokens or 0)


def _seconds(moment: Moment | None, name: str, *, days_on: int) -> float | None:
    if moment is None:
        return None
    with suppress(ValueError, TypeError, OverflowError, OSError):
        if isinstance(moment, str):
            moment = date.fromisoformat(moment.strip())
        if not isinstance(moment, datetime):
            moment = datetime.combine(moment + timedelta(days_on), time())
        return moment.timestamp()
    raise ConfigError(f"{name} is a date, such as 2027-01-31.")
