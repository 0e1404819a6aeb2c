"""The turn of one input, taken up wherever an earlier try left it."""

from dataclasses import dataclass
from typing import Any

from turnkeep.agent import views
from turnkeep.agent.bulk.inputs import Item
from turnkeep.agent.journal import Journal
from turnkeep.agent.runtime import Runtime
from turnkeep.agent.session import Session
from turnkeep.core.config import Config
from turnkeep.core.errors import OutputError
from turnkeep.core.history import History
from turnkeep.core.jsonio import Json
from turnkeep.core.messages import OUTPUT_TOOL, Reply


@dataclass(slots=True, repr=False)
class Task:
    item: Item
    part: str | None = None
    """Its session's name within the job, once known."""
    journal: Journal | None = None
    """Kept between batches only where no store has it."""
    waits_for: str = ""


async def take_turn(runtime: Runtime, journal: Journal, item: Item, output: Any) -> Reply[Any]:
    session, history = Session(runtime, journal), journal.history
    common = {"output": output, "context": item.context}
    if history.last_prompt < 0:
        return await session.asend(item.prompt, attachments=item.attachments, **common)
    if (limits := _limits_left(runtime.config(), history)) is not None:
        return await session.aresume(**common, **limits)
    reply = views.reply(history.entries, runtime.converter({}), history.last_prompt)
    if output is not None:
        raise OutputError("The turn reached its limit before any valid output.", reply)
    return reply


def _limits_left(config: Config, history: History) -> Json | None:
    """None if one is used up. A plain resume gets fresh limits, so a batch might never end."""
    if not history.needs_reply:
        return {}
    entries = history.entries
    bad_answers = sum(
        each.kind == "nudge" or (each.kind == "result" and each.meta.get("name") == OUTPUT_TOOL)
        for each in entries
    )
    left = {
        "max_rounds": config["max_rounds"] - sum(each.kind == "reply" for each in entries),
        "output_retries": config["output_retries"] - bad_answers,
    }
    if config["max_cost"] is not None:
        left["max_cost"] = config["max_cost"] - (history.usage("turn_usage").cost or 0)
    is_spent = left["max_rounds"] <= 0 or left["output_retries"] < 0 or left.get("max_cost", 1) <= 0
    return None if is_spent else left
