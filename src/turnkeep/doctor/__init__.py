"""Small real requests that show what an endpoint does, and which settings fit it."""

from turnkeep.doctor.checkup import Checkup
from turnkeep.doctor.findings import Finding

__all__ = ["Checkup", "Finding"]
