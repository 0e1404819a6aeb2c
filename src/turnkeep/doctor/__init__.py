"""Small real requests that show what an endpoint does, and which settings fit it."""

from turnkeep.doctor.checkup import Checks, Checkup
from turnkeep.doctor.subject import Finding

__all__ = ["Checks", "Checkup", "Finding"]
