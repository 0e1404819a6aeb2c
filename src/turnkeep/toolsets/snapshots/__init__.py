"""Undo for the files of a workspace."""

from turnkeep.toolsets.snapshots.snapshots import ALL, NOT_COVERED, Conflict, Restored, Snapshots
from turnkeep.toolsets.snapshots.store import forget

__all__ = ["ALL", "NOT_COVERED", "Conflict", "Restored", "Snapshots", "forget"]
