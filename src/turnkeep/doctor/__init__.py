"""Small real requests that show what an endpoint does, and which settings fit it."""

from turnkeep.doctor.checkup import Checks, Checkup, Probe
from turnkeep.doctor.subject import MAX_OUTPUT_TOKENS, Finding, Subject, Trial

__all__ = ["MAX_OUTPUT_TOKENS", "Checks", "Checkup", "Finding", "Probe", "Subject", "Trial"]
