"""The endpoint under examination, reached as any program would: an Agent with one more plugin."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from turnkeep.agent.agent import Agent
from turnkeep.agent.session import Session
from turnkeep.core.errors import ProviderError
from turnkeep.core.events import Event, NoticeEvent
from turnkeep.core.messages import Native
from turnkeep.core.plugins import Extension, RequestState
from turnkeep.core.registry import installed_plugins
from turnkeep.core.usage import Usage
from turnkeep.tools.tool import ToolLike
from turnkeep.util.jsonio import Json

MAX_REQUESTS = 40
MAX_OUTPUT_TOKENS = 2048
_PATIENCE_SECONDS = 120


@dataclass(slots=True)
class Trial:
    """One turn, with what went out and what came back."""

    session: Session
    fields: Json
    """Laid over each request. None removes a field."""
    payloads: list[Json] = field(default_factory=list)
    events: list[Native] = field(default_factory=list)
    notices: list[NoticeEvent] = field(default_factory=list)
    replies: list[Native] = field(default_factory=list)
    error: ProviderError | None = None

    def blocks(self, kind: str, reply: int = 0) -> list[Native]:
        content = self.replies[reply]["content"] if self.replies else ()
        return [block for block in content if block["type"] == kind]

    def words(self, kind: str, reply: int = 0) -> str:
        """The text or the thinking of a reply."""
        return "\n".join(block.get(kind) or "" for block in self.blocks(kind, reply))

    def usage(self, reply: int = 0) -> Usage:
        return Usage.from_dict(self.meta(reply).get("usage"))

    def meta(self, reply: int = 0) -> Json:
        return self.replies[reply]["_metadata"] if self.replies else {}

    @property
    def thought(self) -> bool:
        return bool(self.blocks("thinking") or self.blocks("redacted_thinking"))


class _Tap(Extension):
    """Sees the stream as it arrives, and sends fields that a profile would hold back."""

    name = "doctor"
    events = frozenset(
        {
            *("message_start", "message_delta", "message_stop", "text_delta", "thinking_delta"),
            *("content_block_start", "content_block_stop"),
        }
    )

    def __init__(self) -> None:
        self.trial: Trial | None = None
        self.requests = 0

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

    def __init__(self, preset: str | None = None, **settings: Any) -> None:
        self._tap = _Tap()
        self.agent = Agent(preset=preset, plugins=[*installed_plugins(), self._tap], **settings)
        config = self.agent.config
        self.settings: Json = {
            "max_tokens": MAX_OUTPUT_TOKENS,
            "max_rounds": 2,
            "timeout": min(config["timeout"], _PATIENCE_SECONDS),
            "streaming": False,
        }
        if config.get("anthropic_reasoning_budget_tokens"):
            self.settings["anthropic_reasoning_budget_tokens"] = MAX_OUTPUT_TOKENS // 2
        self.fields: Json = {}
        """Raw fields for every later request, such as those that make the model think."""
        self.kept: dict[str, Trial] = {}
        self.traits: Json = {}
        """What a profile of this endpoint would say."""
        self.kind: str | None = None
        """The built-in profile that its list of models gives away."""
        self.advised: Json = {}
        """Settings without which it does not work."""
        self.spent = Usage()
        self._prompt_sizes: set[int | None] = set()
        self._elements: dict[str, Json] | None = None

    @property
    def requests(self) -> int:
        return self._tap.requests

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
                trial.notices += (event for event in stream if event.type == "notice")
        except ProviderError as error:
            trial.error = error
        added = trial.session.native_messages[known:]
        trial.replies = [message for message in added if message["role"] == "assistant"]
        for reply in range(len(trial.replies)):
            self.spent += trial.usage(reply)
            self._prompt_sizes.add(trial.usage(reply).prompt_tokens)
        return trial

    def replay(self, payload: Json, edit: Callable[[Native], Native | None]) -> Trial:
        """Send a request again with each thinking block edited, or left out."""

        def edited(message: Native) -> Native:
            blocks = (edit(b) if b["type"] == "thinking" else b for b in message["content"])
            return message | {"content": [block for block in blocks if block]}

        messages = [edited(message) for message in payload["messages"]]
        return self.ask("(replaced)", payload | {"messages": messages}, max_rounds=1)

    def growth(self, without: Usage, having: Usage) -> int | None:
        """The tokens that something added to a prompt. None if the counts are no evidence."""
        is_counted = len(self._prompt_sizes - {None}) > 1  # Some servers report a constant.
        if is_counted and without.prompt_tokens and having.prompt_tokens:
            return having.prompt_tokens - without.prompt_tokens
        return None

    def element(self, key: str) -> Json | None:
        """The UI element of a setting, which says whether it is on offer, and with what options."""
        if self._elements is None:
            drawn = self.agent.session().ui_elements()
            self._elements = {each["key"]: each for each in drawn if "key" in each}
        return self._elements.get(key)

    def options(self, key: str) -> list[str]:
        return [option["value"] for option in (self.element(key) or {}).get("options", ())]

    def supports(self, capability: str) -> None:
        if capability not in self.traits.setdefault("capabilities", []):
            self.traits["capabilities"].append(capability)
