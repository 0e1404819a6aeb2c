"""How a turn begins: what must be stored before its first request can be valid."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from turnkeep.agent import results
from turnkeep.agent.journal import Journal
from turnkeep.agent.open_calls import open_calls
from turnkeep.agent.output import Output
from turnkeep.agent.results import Outcome
from turnkeep.agent.runtime import Runtime
from turnkeep.agent.views import Converter
from turnkeep.core.attachments import Attachment, AttachmentLike, load
from turnkeep.core.config import Config, Schema
from turnkeep.core.errors import ConfigError
from turnkeep.core.history import Entry, History
from turnkeep.core.jsonio import Json, clean_text, copy
from turnkeep.core.limits import MAX_PROMPT_BYTES, MIB
from turnkeep.core.secrets import Secret, redact, redact_content
from turnkeep.core.text import checked_name, one_line

_TITLE_WIDTH = 60
_KEYWORDS = ("context", "idempotency_key", "results", "attachments", "output")


@dataclass(frozen=True, slots=True, repr=False)
class Order:
    """What the caller asked for. Without a prompt, it goes on with the last turn."""

    prompt: str | None
    config: Json
    context: Any = None
    idempotency_key: str | None = None
    results: Mapping[str, Any] = field(default_factory=dict)
    attachments: Sequence[AttachmentLike] = ()
    output: Output | None = None

    @classmethod
    def of(cls, prompt: str | None, options: Json, schema: Schema) -> "Order":
        """From the keywords of `send`, of which all but these few are settings."""
        own = {name: options.pop(name) for name in _KEYWORDS if options.get(name) is not None}
        for name in _KEYWORDS:
            options.pop(name, None)
        schema.check(options)
        if "output" in own:
            own["output"] = Output(own["output"])
        return cls(prompt, options, **own)

    def __post_init__(self) -> None:
        if self.idempotency_key is not None:
            checked_name(self.idempotency_key, "idempotency_key")
        if not isinstance(self.attachments, list | tuple):
            raise ConfigError("attachments takes a list: write attachments=[Path(name)].")
        if self.prompt is None:
            if self.attachments:
                raise ConfigError("Attachments go with a prompt.")
            return
        if self.results:
            raise ConfigError("results go with resume(), not with a new prompt.")
        if not isinstance(self.prompt, str):
            raise ConfigError(f"A prompt is a string, not a {type(self.prompt).__name__}.")
        if not self.prompt.strip() and not self.attachments:
            raise ConfigError("The prompt is empty. To go on with a turn, resume it.")
        if len(self.prompt) > MAX_PROMPT_BYTES:
            raise ConfigError(f"The prompt is over {MAX_PROMPT_BYTES // MIB} MiB. Send less.")


def open_turn(
    order: Order,
    prompt: Entry | None,
    runtime: Runtime,
    journal: Journal,
    converter: Converter,
    config: Config,
) -> None:
    history, title = journal.history, None
    if prompt and order.idempotency_key not in history.turn_by_key:
        if settings := _settings_to_resume_with(order, runtime, journal, config):
            prompt.meta["config"] = settings
        entries = [*close_calls(history, converter), prompt]
        title = one_line(
            clean_text(redact(order.prompt or "", config.secrets)[:1000]), _TITLE_WIDTH
        )
    elif not prompt and not order.results and (aside := journal.aside()):
        entries = [Entry("prompt", aside.message, aside.meta)]
    elif history.last_prompt >= 0:
        entries = _outside_results(order.results, history, converter, config)
    else:
        raise ConfigError("This session has no turn to resume. Send a prompt.")
    # It saves a commit. With `output`, the tools are known only once the model is.
    if entries and order.output is None:
        entries += setup_change(runtime, history)
    journal.append(entries, title)


def close_calls(history: History, converter: Converter) -> list[Entry]:
    """A result for each call that has none, so that a new message may follow."""
    return [
        each.result_entry(each.abandoned(), converter) for each in open_calls(history, converter)
    ]


def prompt_entry(order: Order, converter: Converter, config: Config) -> Entry:
    """With attachments it reads files and shrinks images, so call it in a thread."""
    metadata: Json = {
        "attachments": [_without_secrets(load(each), config) for each in order.attachments]
    }
    text = clean_text(redact_content(order.prompt or "", config.secrets))
    native = converter.to_native({"role": "user", "content": text, "metadata": metadata})
    if metadata.get("attachments"):
        raise ConfigError("No installed extension takes attachments.")
    meta = native.pop("_metadata", {})
    if order.idempotency_key is not None:
        meta["idempotency_key"] = order.idempotency_key
    return Entry("prompt", native, meta)


def _without_secrets(attachment: Attachment, config: Config) -> Attachment:
    """A key can come along in a log or an .env file. What is not text is left alone."""
    with suppress(UnicodeDecodeError):
        if attachment.data:
            return replace(
                attachment, data=redact_content(attachment.data.decode(), config.secrets).encode()
            )
    return attachment


def _settings_to_resume_with(
    order: Order, runtime: Runtime, journal: Journal, config: Config
) -> Json:
    """The turn's own settings but for secrets, so that a resume goes to the same model."""
    own = {
        key: value
        for key, value in order.config.items()
        if not isinstance(value, Secret) and value != journal.row.overrides.get(key)
    }
    below = [level for level in config.levels if level.source != "turn"]
    return dict(copy(runtime.registry.schema.revise(below, {}, own))) if own else {}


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


def setup_change(runtime: Runtime, history: History) -> list[Entry]:
    stored = history.setup["system"] if history.setup else []
    system = stored if runtime.system is None else runtime.system
    setup = {"system": system, "tools": runtime.tools.specs}
    return [] if setup == history.setup else [Entry("setup", meta=setup)]
