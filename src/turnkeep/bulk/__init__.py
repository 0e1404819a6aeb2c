"""`agent.map`: many independent prompts, each an ordinary turn in a session of its own."""

from turnkeep.bulk.bulk import Bulk, Result
from turnkeep.bulk.inputs import Inputs

__all__ = ["Bulk", "Inputs", "Result"]
