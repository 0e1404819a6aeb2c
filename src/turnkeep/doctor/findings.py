"""What a probe reports."""

from dataclasses import dataclass, field
from typing import Literal

Verdict = Literal["works", "fails", "absent", "lost", "not complied", "unclear", "skipped"]
"""`lost` blames the endpoint, and `not complied` the model. `unclear` can blame neither."""


@dataclass(slots=True)
class Finding:
    verdict: Verdict
    detail: str
    quirks: dict[str, str] = field(default_factory=dict)
    """Where the endpoint departs from the protocol: a sentence for each, by a stable name."""
    probe: str = ""
