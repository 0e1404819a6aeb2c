"""The turn of one input, taken up wherever an earlier try left it."""

from dataclasses import dataclass
from typing import Any

from turnkeep.agent.session import Session
from turnkeep.bulk.inputs import Item
from turnkeep.core.messages import Reply
from turnkeep.engine.journal import Journal
from turnkeep.engine.spec import AgentSpec


@dataclass(slots=True, repr=False)
class Task:
    item: Item
    part: str | None = None
    """Its session's name within the job, once known."""
    journal: Journal | None = None
    """Kept between batches only where no store has it."""
    waits_for: str = ""


async def take_turn(runtime: AgentSpec, journal: Journal, item: Item, output: Any) -> Reply[Any]:
    session = Session(runtime, journal)
    common = {"output": output, "context": item.context}
    if journal.history.last_prompt < 0:
        return await session.asend(
            item.prompt, attachments=item.attachments, idempotency_key="input", **common
        )
    # Running a job again, like collecting its next batch, must not renew a limit.
    return await session.aresume(renews=False, **common)
