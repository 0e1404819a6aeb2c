"""How a turn begins: what must be stored before its first request can be valid."""

from collections.abc import Mapping
from typing import Any

from turnkeep.core.attachments import load_redacted
from turnkeep.core.config import Config
from turnkeep.core.errors import ConfigError
from turnkeep.core.history import Entry, History
from turnkeep.core.secrets import redact, redact_content
from turnkeep.core.totals import Totals
from turnkeep.engine.journal import Journal
from turnkeep.engine.questions import wanted_setup
from turnkeep.engine.spec import AgentSpec
from turnkeep.engine.turn_input import TurnInput, notes_for_a_resume
from turnkeep.engine.views import Converter
from turnkeep.store.commits import Steps
from turnkeep.tools import results
from turnkeep.tools.calls import open_calls
from turnkeep.tools.results import Outcome
from turnkeep.util.jsonio import Json, clean_text
from turnkeep.util.text import one_line

_TITLE_WIDTH = 60


def opening_turn(
    order: TurnInput,
    prompt: Entry | None,
    runtime: AgentSpec,
    journal: Journal,
    converter: Converter,
    config: Config,
) -> Steps[None]:
    history, totals = journal.history, journal.totals
    changes: Json = {"status": "running"}
    if prompt and order.idempotency_key not in history.turn_by_key:
        prompt.meta.update(notes_for_a_resume(order, runtime, journal, config))
        entries = [*close_calls(history, converter), prompt]
        changes["totals"] = Totals(totals.session)
        if not journal.row.title:
            words = clean_text(redact(order.prompt or "", config.secrets)[:1000])
            changes["title"] = one_line(words, _TITLE_WIDTH) or None
    elif not prompt and not order.results and (aside := journal.aside()):
        entries = [Entry("prompt", aside.message, aside.meta)]
    elif history.last_prompt >= 0:
        entries = _outside_results(order.results, history, converter, config, runtime)
        if not (entries or history.needs_reply):
            return
    else:
        raise ConfigError("This session has no turn to resume. Send a prompt.")
    if not prompt and order.renews:
        changes["totals"] = totals.renewed(totals.stopped_at)
    # It saves a commit. With `output`, the tools are known only once the model is.
    if entries and order.output is None:
        entries += setup_change(runtime, history, config)
    yield from journal.appending(entries, **changes)


def close_calls(history: History, converter: Converter) -> list[Entry]:
    """A result for each call that has none, so that a new message may follow."""
    return [
        each.result_entry(each.abandoned(), converter) for each in open_calls(history, converter)
    ]


def prompt_entry(order: TurnInput, converter: Converter, config: Config) -> Entry:
    """With attachments it reads files and shrinks images, so call it in a thread."""
    metadata: Json = {
        "attachments": [load_redacted(each, config.secrets) for each in order.attachments]
    }
    text = clean_text(redact_content(order.prompt or "", config.secrets))
    native = converter.to_native({"role": "user", "content": text, "metadata": metadata})
    if metadata.get("attachments"):
        raise ConfigError("No installed extension takes attachments.")
    meta = native.pop("_metadata", {})
    if order.idempotency_key is not None:
        meta["idempotency_key"] = order.idempotency_key
    return Entry("prompt", native, meta)


def _outside_results(
    given: Mapping[str, Any],
    history: History,
    converter: Converter,
    config: Config,
    runtime: AgentSpec,
) -> list[Entry]:
    """The results that the caller brings, and those of calls that a dead process left open."""
    calls = open_calls(history, converter)
    waiting = [each.call.call_id for each in calls if each.held == "result" and each.pending]
    if unknown := [call_id for call_id in given if call_id not in waiting]:
        raise ConfigError(
            f"No call {unknown[0]!r} waits for a result. Waiting: {', '.join(waiting) or 'none'}."
        )
    entries = []
    for each in calls:
        if each.call.call_id in given:
            value = given[each.call.call_id]
            is_error = isinstance(value, Exception)
            outcome = Outcome(results.describe(value) if is_error else value, is_error)
            outcome = results.Fitter(converter.provider, config, runtime.secrets(config)).fit(
                outcome
            )
            entries.append(each.result_entry(outcome, converter))
        elif not each.held:
            entries.append(each.result_entry(each.abandoned(), converter))
    return entries


def setup_change(runtime: AgentSpec, history: History, config: Config) -> list[Entry]:
    setup = wanted_setup(runtime, history.setup, config)
    return [] if setup == history.setup else [Entry("setup", meta=setup)]
