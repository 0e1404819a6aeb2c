"""Betas. Each is reissued under later dates, so any dated edition of a name stands for it."""

import re
from collections.abc import Iterable

from turnkeep.core.request import Request

THRESHOLD_COMPACTION = "compact-2026-01-12"
ON_DEMAND_COMPACTION = "compact-2026-09-04"

_DATED = re.compile(r"(.+)-\d{4}-\d\d-\d\d")


def has_beta(betas: Iterable[str], wanted: str) -> bool:
    return any(
        _family(each) == _family(wanted)
        # These two share a name, and are different features.
        and {each, wanted} != {THRESHOLD_COMPACTION, ON_DEMAND_COMPACTION}
        for each in betas
    )


def want_beta(request: Request, beta: str) -> None:
    """Add the beta, unless the user has named another edition of it."""
    if not has_beta(request["betas"], beta):
        request["betas"].append(beta)


def _family(beta: str) -> str | None:
    return found[1] if (found := _DATED.fullmatch(beta)) else None
