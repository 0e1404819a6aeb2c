"""What a session asks of its endpoint between turns: a summary, or a count of its tokens."""

from turnkeep.core.history import Entry
from turnkeep.engine.compaction import Compactor
from turnkeep.engine.journal import Journal
from turnkeep.engine.model import Exchange
from turnkeep.engine.opening import close_calls, prompt_entry, setup_change
from turnkeep.engine.spec import AgentSpec
from turnkeep.engine.tasks import TurnTask
from turnkeep.engine.tokens import TokenCount, context_tokens
from turnkeep.engine.turn_input import TurnInput


async def compact(runtime: AgentSpec, journal: Journal, run: TurnTask) -> str | None:
    await runtime.runs.outwait(journal.row.key, run)
    await journal.aperform(journal.claiming(run.request_id, run.cancel))
    try:
        converter = runtime.converter(journal.row.overrides)
        converter.provider.check_ready(config := runtime.config(journal.row.overrides))
        exchange = await Exchange.open(runtime, journal, config, run.request_id, None)
        exchange.is_turn = False
        if (summary := await Compactor(exchange, converter).summary()) is None:
            return None
        total = journal.totals.session
        entry = Entry("amendment", meta=summary | {"session_usage": total.known()})
        await journal.aappend([entry])
        return str(summary["text"])
    finally:
        await journal.aperform(journal.releasing())


async def count_tokens(runtime: AgentSpec, journal: Journal, prompt: str | None) -> TokenCount:
    """On a copy of the history, so that nothing is stored and no claim is needed."""
    history = await journal.run(journal.refresh)
    converter = runtime.converter(journal.row.overrides)
    added = close_calls(history, converter)
    config = runtime.config(journal.row.overrides)
    if prompt is not None:
        added.append(prompt_entry(TurnInput(prompt, {}), converter, config))
    copied = Journal(
        None, journal.row, [*history.entries, *added, *setup_change(runtime, history, config)]
    )
    converter.provider.check_ready(config)
    exchange = await Exchange.open(runtime, copied, config, "count", None)
    if copied.history.last_prompt >= 0 and (
        count := await converter.provider.count_tokens(exchange.prepare([]))
    ):
        return TokenCount(count)
    return TokenCount(context_tokens(copied.history, converter), is_estimate=True)
