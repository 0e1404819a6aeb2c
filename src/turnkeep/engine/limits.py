"""The limits of a turn. They hold across pauses and crashes, since their use is stored."""

from typing import Any

from msgspec.structs import replace

from turnkeep.core.config import Config
from turnkeep.core.events import NoticeEvent
from turnkeep.core.totals import Limit
from turnkeep.engine.journal import Journal

REPEATS_BEFORE_A_WARNING = 3
_MAX_REPEATS = 8


class LimitReached(Exception):
    """Ends a turn cleanly, wherever its next request would have been made."""

    def __init__(self, notices: list[NoticeEvent]) -> None:
        self.notices = notices


def check_limits(journal: Journal, config: Config) -> None:
    """Call it before each request."""
    limits: dict[Limit, Any] = {
        "max_rounds": config["max_rounds"],
        "max_cost": config["max_cost"],
        "output_retries": config["output_retries"] + 1,
        "repeats": _MAX_REPEATS,
    }
    totals = journal.totals
    if (reached := totals.reached(limits)) != totals.stopped_at:
        journal.totals = replace(totals, stopped_at=reached)
    if reached:
        raise LimitReached([_notice(limit, totals.used[limit]) for limit in reached])


def _notice(limit: Limit, used: float) -> NoticeEvent:
    words = {
        "max_rounds": f"Stopped after round {used:.0f} (max_rounds).",
        "max_cost": f"Stopped at a cost of ${used:.4f} (max_cost).",
        "output_retries": f"Stopped after {used:.0f} invalid answers (output_retries).",
        "repeats": "Stopped, since the model keeps repeating calls that give the same results. "
        "If a tool is meant to be polled, give it Tool(polled=True).",
    }
    return NoticeEvent("limit", words[limit], {"limit": limit})
