"""The endpoint under examination, reached as any program would: an Agent with one more plugin."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from turnkeep.agent.agent import Agent
from turnkeep.agent.session import Session
from turnkeep.core.errors import ProviderError
from turnkeep.core.events import Event
from turnkeep.core.messages import Native
from turnkeep.core.plugins import Extension, RequestState
from turnkeep.core.usage import Usage
from turnkeep.tools.tool import ToolLike
from turnkeep.util.jsonio import Json

MAX_REQUESTS = 40
MAX_OUTPUT_TOKENS = 2048
_PATIENCE_SECONDS = 120
Verdict = Literal["works", "fails", "absent", "lost", "not complied", "unclear", "skipped"]
"""`lost` blames the endpoint, and `not complied` the model. `unclear` can blame neither."""


@dataclass(slots=True)
class Finding:
    verdict: Verdict
    detail: str
    quirks: dict[str, str] = field(default_factory=dict)
    """Where the endpoint departs from the protocol: a sentence for each, by a stable name."""
    probe: str = ""


@dataclass(slots=True)
class Trial:
    """One turn, with what went out and what came back."""

    session: Session
    fields: Json
    """Laid over each request. None removes a field."""
    payloads: list[Json] = field(default_factory=list)
    events: list[Native] = field(default_factory=list)
    shown: list[Event] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    replies: list[Native] = field(default_factory=list)
    error: ProviderError | None = None

    def usage(self, reply: int = 0) -> Usage:
        return Usage.from_dict(self.meta(reply).get("usage"))

    def meta(self, reply: int = 0) -> Json:
        return self.replies[reply]["_metadata"] if self.replies else {}


class Tap(Extension):
    """Sees the stream as it arrives, and sends fields that a profile would hold back."""

    name = "doctor"

    def __init__(self) -> None:
        self.trial: Trial | None = None
        self.requests = 0
        self.wanted: frozenset[str] = frozenset()

    def get_events(self, state: RequestState) -> frozenset[str]:
        return self.wanted

    def prepare(self, state: RequestState) -> None:
        assert self.trial
        if self.requests == MAX_REQUESTS:
            raise ProviderError(f"The {MAX_REQUESTS} requests are used up.", category="budget")
        self.requests += 1
        changed = state["request"]["payload"] | self.trial.fields
        state["request"]["payload"] = {k: v for k, v in changed.items() if v is not None}
        self.trial.payloads.append(state["request"]["payload"])

    def on_event(self, state: RequestState, event: Native) -> Iterable[Event]:
        assert self.trial
        self.trial.events.append(event)
        return ()


class Subject:
    """It takes one trial at a time. Probes leave in it what later probes and the preset need."""

    events: ClassVar[frozenset[str]] = frozenset()
    """The types of native event, or of delta, that a trial keeps."""
    inputs = "Each has a few lines of input."

    def __init__(self, agent: Agent, tap: Tap) -> None:
        self.agent, self._tap, tap.wanted = agent, tap, self.events
        timeout = min(agent.config.get("timeout") or _PATIENCE_SECONDS, _PATIENCE_SECONDS)
        wanted = {"max_tokens": MAX_OUTPUT_TOKENS, "timeout": timeout, "streaming": False}
        self.settings: Json = {k: v for k, v in wanted.items() if k in agent.config}
        self.settings["max_rounds"] = 2
        self.fields: Json = {}
        """Raw fields for every later request, such as those that make the model think."""
        self.kept: dict[str, Trial] = {}
        self.advised: Json = {}
        """Settings without which it does not work."""
        self.spent = Usage()
        self._prompt_sizes: set[int | None] = set()
        self.models: list[Json] = []

    @property
    def model(self) -> str:
        """The one that answered."""
        origin = self.kept["plain"].meta()["origin"]
        return str(origin.get("model") or self.agent.config.get("model") or "")

    def listed(self) -> Json | None:
        names = self.model, f"{self.model}:latest"
        return next((each for each in self.models if each["id"] in names), None)

    def pieces(self, trial: Trial) -> int:
        """How many pieces a reply was streamed in. 0 if it came whole."""
        return pieces if (pieces := sum(each.type == "text" for each in trial.shown)) > 1 else 0

    def tables(self, name: str, settings: Json) -> Json:
        """What config.toml needs for this endpoint: one preset, and whatever that names."""
        return {"presets": {name: settings}}

    def session(self, *tools: ToolLike) -> Session:
        return self.agent.derive(tools=tools).session()

    def ask(
        self, prompt: str, fields: Json | None = None, session: Session | None = None, **config: Any
    ) -> Trial:
        """A refusal is a result here, and so is not raised. Wrong settings still are."""
        trial = self._tap.trial = Trial(session or self.session(), self.fields | (fields or {}))
        known = len(trial.session.native_messages)
        try:
            with trial.session.stream(prompt, **self.settings | config) as stream:
                trial.shown += stream
        except ProviderError as error:
            trial.error = error
        added = trial.session.native_messages[known:]
        trial.replies = [message for message in added if message["role"] == "assistant"]
        said = trial.session.messages[known:]
        trial.texts = [message["content"] for message in said if message["role"] == "assistant"]
        for reply in range(len(trial.replies)):
            self.spent += trial.usage(reply)
            self._prompt_sizes.add(trial.usage(reply).prompt_tokens)
        return trial

    def growth(self, without: Usage, having: Usage) -> int | None:
        """The tokens that something added to a prompt. None if the counts are no evidence."""
        is_counted = len(self._prompt_sizes - {None}) > 1  # Some servers report a constant.
        if is_counted and without.prompt_tokens and having.prompt_tokens:
            return having.prompt_tokens - without.prompt_tokens
        return None
