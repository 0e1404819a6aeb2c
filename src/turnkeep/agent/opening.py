"""How a turn begins: what must be stored before its first request can be valid."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from turnkeep.agent import results
from turnkeep.agent.journal import Journal
from turnkeep.agent.open_calls import open_calls
from turnkeep.agent.results import Outcome
from turnkeep.agent.runtime import Runtime
from turnkeep.agent.views import Converter
from turnkeep.core.config import Config, Schema
from turnkeep.core.errors import ConfigError
from turnkeep.core.history import Entry, History
from turnkeep.core.jsonio import Json, clean_text
from turnkeep.core.limits import MAX_PROMPT_BYTES, MIB
from turnkeep.core.secrets import redact
from turnkeep.core.text import one_line

_TITLE_WIDTH = 60
_KEYWORDS = ("context", "idempotency_key", "results")


@dataclass(frozen=True, slots=True, repr=False)
class Order:
    """What the caller asked for. Without a prompt, it goes on with the last turn."""

    prompt: str | None
    config: Json
    context: Any = None
    idempotency_key: str | None = None
    results: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, prompt: str | None, options: Json, schema: Schema) -> "Order":
        """From the keywords of `send`, of which all but these few are settings."""
        own = {name: options.pop(name) for name in _KEYWORDS if options.get(name) is not None}
        for name in _KEYWORDS:
            options.pop(name, None)
        return cls(prompt, schema.check(options), **own)

    def __post_init__(self) -> None:
        if not isinstance(self.idempotency_key, str | None):
            raise ConfigError("An idempotency_key is a string.")
        if self.prompt is None:
            return
        if self.results:
            raise ConfigError("results go with resume(), not with a new prompt.")
        if not isinstance(self.prompt, str):
            raise ConfigError(f"A prompt is a string, not a {type(self.prompt).__name__}.")
        if not self.prompt or self.prompt.isspace():
            raise ConfigError("The prompt is empty. To go on with a turn, resume it.")
        if len(self.prompt) > MAX_PROMPT_BYTES:
            raise ConfigError(f"The prompt is over {MAX_PROMPT_BYTES // MIB} MiB. Send less.")


def open_turn(
    order: Order, runtime: Runtime, journal: Journal, converter: Converter, config: Config
) -> None:
    history, title = journal.history, None
    if order.prompt is not None and order.idempotency_key not in history.turn_by_key:
        prompt = _prompt_entry(order.prompt, order.idempotency_key, converter)
        entries = [*close_calls(history, converter), prompt]
        title = one_line(redact(clean_text(order.prompt[:1000]), config.secrets), _TITLE_WIDTH)
    elif order.prompt is None and not order.results and (aside := journal.aside()):
        entries = [Entry("prompt", aside.message, aside.meta)]
    elif history.last_prompt >= 0:
        entries = _outside_results(order.results, history, converter, config)
    else:
        raise ConfigError("This session has no turn to resume. Send a prompt.")
    if entries or needs_reply(history):
        entries += _setup_change(runtime, history)
    journal.append(entries, title)


def needs_reply(history: History) -> bool:
    """Whether the model has yet to answer something."""
    if history.reply is None or history.last_prompt > history.last_reply:
        return True
    return bool(history.reply.meta.get("call_ids") or history.reply.meta.get("continues"))


def close_calls(history: History, converter: Converter) -> list[Entry]:
    """A result for each call that has none, so that a new message may follow."""
    return [
        each.result_entry(each.abandoned(), converter) for each in open_calls(history, converter)
    ]


def _prompt_entry(prompt: str, idempotency_key: str | None, converter: Converter) -> Entry:
    native = converter.to_native({"role": "user", "content": clean_text(prompt), "metadata": {}})
    meta = native.pop("_metadata", {})
    if idempotency_key is not None:
        meta["idempotency_key"] = idempotency_key
    return Entry("prompt", native, meta)


def _outside_results(
    given: Mapping[str, Any], history: History, converter: Converter, config: Config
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
            outcome = results.final_form(outcome, converter.provider, config)
            entries.append(each.result_entry(outcome, converter))
        elif not each.held:
            entries.append(each.result_entry(each.abandoned(), converter))
    return entries


def _setup_change(runtime: Runtime, history: History) -> list[Entry]:
    stored = history.setup["system"] if history.setup else []
    system = stored if runtime.system is None else runtime.system
    setup = {"system": system, "tools": runtime.tools.specs}
    return [] if setup == history.setup else [Entry("setup", meta=setup)]
