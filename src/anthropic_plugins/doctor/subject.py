"""An endpoint of the Messages protocol under examination: its blocks, and its profile."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from turnkeep.core.messages import Native
from turnkeep.doctor.subject import MAX_OUTPUT_TOKENS, Subject, Trial
from turnkeep.util.jsonio import Json

_GENERIC = "generic"
_PROFILE_BY_OWNER = {"library": "ollama", "llamacpp": "llama-server", "vllm": "vllm"}
_EVENTS = "message_start content_block_start text_delta thinking_delta content_block_stop"


def blocks(trial: Trial, kind: str, reply: int = 0) -> list[Native]:
    content = trial.replies[reply]["content"] if trial.replies else ()
    return [block for block in content if block["type"] == kind]


def words(trial: Trial, kind: str, reply: int = 0) -> str:
    """The text or the thinking of a reply."""
    return "\n".join(block.get(kind) or "" for block in blocks(trial, kind, reply))


def thought(trial: Trial) -> bool:
    return bool(blocks(trial, "thinking") or blocks(trial, "redacted_thinking"))


class MessagesSubject(Subject):
    events = frozenset(_EVENTS.split())
    # Claude caches no prompt under a minimum, which is 4,096 tokens for some models.
    inputs = "Two may have about 6,000 input tokens; the others have a few lines."

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        if self.agent.config.get("anthropic_reasoning_budget_tokens"):
            self.settings["anthropic_reasoning_budget_tokens"] = MAX_OUTPUT_TOKENS // 2
        self.traits: Json = {}
        """What a profile of this endpoint would say."""

    def pieces(self, trial: Trial) -> int:
        return sum(event["type"] == "content_block_delta" for event in trial.events)

    def tables(self, name: str, settings: Json) -> Json:
        """A built-in profile is preferred, since it knows more than probes can."""
        profile = self.kept["plain"].meta()["origin"]["profile"]
        if profile == _GENERIC and self.models:
            owner = (self.listed() or self.models[0]).get("owned_by")
            profile = _PROFILE_BY_OWNER.get(str(owner), _GENERIC)
        if not self.agent.config["local"]:
            name, settings["profile"] = name if profile == _GENERIC else profile, profile
        tables = super().tables(name, settings)
        needed = {k: v for k, v in self.traits.items() if k == "requires_message_stop"}
        if traits := self.traits if profile == _GENERIC else needed:
            settings["profile"] = f"my-{name}"
            tables["profiles"] = {f"my-{name}": {"extends": profile, **traits}}
        return tables

    def replay(self, payload: Json, edit: Callable[[Native], Native | None]) -> Trial:
        """Send a request again with each thinking block edited, or left out."""

        def edited(message: Native) -> Native:
            kept = (edit(b) if b["type"] == "thinking" else b for b in message["content"])
            return message | {"content": [block for block in kept if block]}

        messages = [edited(message) for message in payload["messages"]]
        return self.ask("(replaced)", payload | {"messages": messages}, max_rounds=1)

    @cached_property
    def elements(self) -> dict[str, Json]:
        """The UI element of each setting that is on offer, with its options."""
        return {each["key"]: each for each in self.agent.session().ui_elements() if "key" in each}

    def supports(self, capability: str) -> None:
        if capability not in self.traits.setdefault("capabilities", []):
            self.traits["capabilities"].append(capability)
