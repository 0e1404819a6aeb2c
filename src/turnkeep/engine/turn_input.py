"""What a caller asks of a turn, and how much of that a resume still knows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from turnkeep.core.attachments import AttachmentLike, load_redacted
from turnkeep.core.converter import Converter
from turnkeep.core.errors import ConfigError, StoreError
from turnkeep.core.history import Entry, new_id
from turnkeep.core.inputs import checked_name
from turnkeep.core.records import PromptMeta
from turnkeep.core.secrets import Secret, redact_content
from turnkeep.core.settings import Config
from turnkeep.engine.layers import Layers
from turnkeep.engine.questions import settings_digest
from turnkeep.engine.spec import AgentSpec
from turnkeep.store.journal import Journal
from turnkeep.tools.output import Output
from turnkeep.util.jsonio import Json, clean, clean_text, copy
from turnkeep.util.limits import MAX_PROMPT_BYTES, MIB

_KEYWORDS = (
    "context",
    "idempotency_key",
    "results",
    "attachments",
    "output",
    "instructions",
    "outside_tools",
    "discards",
)
Prompt = str | Sequence[Mapping[str, Any]]
"""Text, or blocks in the provider's own format."""
_MAX_UNSENT = 100_000


@dataclass(frozen=True, slots=True, repr=False)
class TurnInput:
    """What the caller asked for. Without a prompt, it goes on with the last turn."""

    prompt: Prompt | None
    config: Json
    context: Any = None
    idempotency_key: str | None = None
    results: Mapping[str, Any] = field(default_factory=dict)
    attachments: Sequence[AttachmentLike] = ()
    output: Output | None = None
    instructions: str | None = None
    outside_tools: Sequence[Json] = ()
    discards: bool = True
    """Whether the reader expects a `discard` after a round broke off."""
    renews: bool = True
    """Whether a resume renews the limits at which the turn stopped."""
    id: str = field(default_factory=new_id)

    @classmethod
    def of(cls, prompt: Prompt | None, options: Json, spec: AgentSpec) -> "TurnInput":
        """From the keywords of `send`, of which all but these few are settings."""
        own = {name: given for name in _KEYWORDS if (given := options.pop(name, None)) is not None}
        spec.layers.registry.schema.check(options)
        if "outside_tools" in own:
            own["outside_tools"] = spec.tools.checked_outside(own["outside_tools"])
        own["output"] = Output(own["output"]) if "output" in own else spec.output
        return cls(prompt, options, **own)

    @property
    def schema(self) -> Json | None:
        return self.output.schema if self.output else None

    def __post_init__(self) -> None:
        if self.idempotency_key is not None:
            checked_name(self.idempotency_key, "idempotency_key")
        if not isinstance(self.attachments, list | tuple):
            raise ConfigError("attachments takes a list: write attachments=[Path(name)].")
        if not isinstance(self.results, Mapping):
            raise ConfigError("results takes a mapping: write results={call_id: value}.")
        if not isinstance(self.instructions, str | None):
            raise ConfigError("instructions is a string.")
        if self.prompt is None:
            if self.attachments:
                raise ConfigError("Attachments go with a prompt.")
            if self.outside_tools:
                raise ConfigError("outside_tools go with a prompt. A resume has them already.")
            return
        if self.results:
            raise ConfigError("results go with resume(), not with a new prompt.")
        if not isinstance(self.prompt, str | list | tuple):
            kind = type(self.prompt).__name__
            raise ConfigError(f"A prompt is a string or a list of blocks, not a {kind}.")
        if (
            not (self.prompt.strip() if isinstance(self.prompt, str) else self.prompt)
            and not self.attachments
        ):
            raise ConfigError("The prompt is empty. To go on with a turn, resume it.")
        if len(self.prompt) > MAX_PROMPT_BYTES:
            raise ConfigError(f"The prompt is over {MAX_PROMPT_BYTES // MIB} MiB. Send less.")

    def entry(self, converter: Converter, config: Config) -> Entry[PromptMeta]:
        """With attachments it reads files and shrinks images, so call it in a thread."""
        metadata = {
            "attachments": [load_redacted(each, config.secrets) for each in self.attachments]
        }
        content = redact_content(_content(self.prompt or "", converter), config.secrets)
        prompt: Entry[PromptMeta] = converter.entry("prompt", "user", content, metadata)
        if instructions := self.stored_instructions(config):
            prompt.meta["instructions"] = instructions
        if self.outside_tools:
            prompt.meta["outside_tools"] = [*self.outside_tools]
        if metadata.get("attachments"):
            raise ConfigError("No installed extension takes attachments.")
        if self.idempotency_key is not None:
            prompt.meta["idempotency_key"] = self.idempotency_key
        return prompt

    def stored_instructions(self, config: Config) -> str | None:
        if not (self.instructions and self.instructions.strip()):
            return None
        return clean_text(redact_content(self.instructions, config.secrets))

    def notes(self, layers: Layers, overrides: Json, config: Config) -> PromptMeta:
        """What the prompt's entry keeps for a resume: its settings, and where its secrets went."""
        secrets = [key for key, value in self.config.items() if isinstance(value, Secret)]
        own = {k: v for k, v in self.config.items() if k not in secrets and v != overrides.get(k)}
        notes: PromptMeta = {}
        if own:
            below = [layer for layer in config.layers if layer.source != "turn"]
            notes["config"] = copy(layers.registry.revise(below, {}, own))
        if secrets:
            notes["secrets"] = {key: _endpoint_of(key, config) for key in secrets}
        if needs := [name for name in ("context", "output") if getattr(self, name) is not None]:
            notes["needs"] = needs
        if secrets or needs:
            notes["order"] = self.id
        if self.idempotency_key is not None:
            notes["settings"] = settings_digest(config, self.schema)
        return notes

    def remember(self, prompt: Entry[PromptMeta], remembered: "Remembered") -> None:
        remembered.clear()
        if "order" in prompt.meta:
            remembered[self.id] = replace(self, prompt=None, attachments=())

    def resumed(
        self,
        remembered: "Remembered",
        spec: AgentSpec,
        journal: Journal,
        submitted: Entry | None = None,
    ) -> tuple["TurnInput", Json]:
        """With what its turn began with, and those of that turn's settings that still hold.

        What cannot be stored is known only to the Session object that sent the prompt.
        """
        given, prompt = self, submitted or journal.failed_prompt() or journal.history.prompt
        layers, default = spec.layers, spec.output
        notes: PromptMeta = prompt.meta if prompt else {}
        unset = {key for key, value in given.config.items() if value is None}
        began_with = {k: v for k, v in notes.get("config", {}).items() if k not in unset}
        if first := remembered.get(notes.get("order", "")):
            context = first.context if given.context is None else given.context
            given = replace(
                given,
                context=context,
                output=first.output if given.output is default else given.output,
            )
        for key, endpoint in notes.get("secrets", {}).items():
            if key in given.config:
                continue
            config = layers.config(journal.row.overrides, began_with, given.config)
            if not first or endpoint != _endpoint_of(key, config):
                raise ConfigError(
                    f"This turn was sent with its own {key}. Give one again to resume."
                )
            given = replace(given, config=given.config | {key: first.config[key]})
        is_over = not (submitted or journal.row.aside or journal.history.needs_reply)
        for name in notes.get("needs", ()):
            if getattr(given, name, True) is None and not (is_over and name == "context"):
                raise ConfigError(
                    f"This turn was sent with {name}=, which is not stored. "
                    "Give it again to resume."
                )
        return given, began_with


def _content(prompt: Prompt, converter: Converter) -> Any:
    try:
        content = clean(prompt)
        if not isinstance(content, str):
            first, *others = converter.provider.split_native({"role": "user", "content": content})
            if others or converter.view(converter.native_entry("prompt", first))["role"] != "user":
                raise ValueError("a tool's result goes to answer() or resume()")
    except ValueError as error:
        raise ConfigError(f"The prompt is invalid: {error}.") from None
    return content


def _endpoint_of(key: str, config: Config) -> str | None:
    url_key = key in config.settings and config.settings[key].bound_to
    return config[url_key] if url_key else None


Remembered = dict[str, TurnInput]
"""By its id, the input of the last prompt that was stored, if part of it cannot be."""


class Unsent:
    """Prompts that failed before they were stored. A resume must not pass over one in silence."""

    def __init__(self) -> None:
        self._by_session: dict[str, tuple[float, bool]] = {}

    def note(self, session_key: str, began: float, error: BaseException) -> None:
        self._by_session[session_key] = began, isinstance(error, StoreError)
        if len(self._by_session) > _MAX_UNSENT:
            self._by_session.pop(next(iter(self._by_session)), None)

    def forget(self, session_key: str) -> None:
        self._by_session.pop(session_key, None)

    def check(self, journal: Journal) -> None:
        began, was_sound = self._by_session.get(journal.row.key, (0, False))
        history = journal.history
        last = history.prompt
        if not began or (last and last.created >= began):  # It was committed after all.
            return
        # A prompt that was refused as given leaves an unfinished turn as it was.
        if was_sound or not (journal.row.aside or history.needs_reply):
            raise ConfigError(
                "The last prompt was never stored. Send it again, in place of resume."
            )
        self.forget(journal.row.key)


unsent = Unsent()
