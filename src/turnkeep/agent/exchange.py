"""One request and its reply: extensions shape it, the provider sends it, extensions finish it."""

from dataclasses import dataclass, field

from turnkeep.agent.journal import Journal
from turnkeep.core.config import Config
from turnkeep.core.errors import ProviderError
from turnkeep.core.events import Emit, NoticeEvent
from turnkeep.core.history import Entry
from turnkeep.core.interop import ToolInterop
from turnkeep.core.jsonio import Json
from turnkeep.core.messages import Native
from turnkeep.core.plugins import Plugin, RequestState, is_forced
from turnkeep.core.registry import Active

_MOST_RECOVERIES = 4


@dataclass(slots=True)
class Exchange:
    """Serves all the requests of one turn."""

    request_id: str
    journal: Journal
    config: Config
    active: Active
    tool_interop: ToolInterop
    inherited: int
    reader: Emit | None
    partial: Native | None = None
    """What had arrived of a reply that did not finish."""
    _passing: list[Json] = field(default_factory=list)
    _told: set[str] = field(default_factory=set)

    async def request(self) -> list[Entry]:
        """The entries to store: any amendments that the request needed, then the reply."""
        trial: list[Json] = []
        first_error: ProviderError | None = None
        while True:
            state = self.prepare(trial)
            try:
                await self._send(state)
                break
            except ProviderError as error:
                # If amending does not help, the first refusal is the one that names the cause.
                if first_error is None or error.retryable or self.partial:
                    first_error = error
                amendment = self._recover(state, error)
                if amendment is None or len(trial) == _MOST_RECOVERIES:
                    raise first_error from None
                trial.append(amendment)
                self.partial = None
                self.notify(NoticeEvent("recovery", amendment["notice"], error.to_dict()))
        for extension in self.active.extensions:
            extension.finalize(state)
        self._passing += [each for each in trial if not each.get("lasting", True)]
        reply = state["accumulator"]
        message = {"role": reply["role"], "content": reply["content"]}
        lasting = [Entry("amendment", meta=each) for each in trial if each.get("lasting", True)]
        return [*lasting, Entry("reply", message, reply["_metadata"])]

    def prepare(self, trial: list[Json]) -> RequestState:
        history, choice = self.journal.history, self.config["tool_choice"]
        if history.last_reply > history.last_prompt and is_forced(choice):
            choice = None  # Forced in every round, the model could never answer.
        state: RequestState = {
            "request_id": self.request_id,
            "config": self.config,
            "model": self.active.model,
            "capabilities": dict.fromkeys(self.active.tags, True),
            "history": history,
            "inherited": self.inherited,
            "amendments": [*history.amendments, *self._passing, *trial],
            "tool_choice": choice,
            "tool_interop": self.tool_interop,
            "request": {"url": "", "payload": {}, "headers": {}, "betas": [], "timeout": 0},
            "accumulator": {"role": "assistant", "content": [], "_metadata": {}},
            "raw_usage": None,
            "notices": [],
            "features": {},
            "cache": self.journal.cache,
        }
        for plugin in self._plugins():
            plugin.prepare(state)
        return state

    def notify(self, notice: NoticeEvent) -> None:
        """Once a turn is enough for each."""
        if self.reader and notice.text not in self._told:
            self._told.add(notice.text)
            self.reader(notice)

    async def _send(self, state: RequestState) -> None:
        for notice in state["notices"]:
            self.notify(notice)
        try:
            await self.active.provider.send(state, self.active.extensions, self.reader)
        except BaseException:
            if content := state["accumulator"]["content"]:
                self.partial = {"role": "assistant", "content": content}
            raise

    def _recover(self, state: RequestState, error: ProviderError) -> Json | None:
        """Extensions are asked first: they know their own features best."""
        # Sending again repeats what the reader saw, which is right only if that was void.
        if self.partial and error.category != "too_long":
            return None
        offers = (plugin.recover(state, error) for plugin in reversed(self._plugins()))
        return next((each for each in offers if each and each not in state["amendments"]), None)

    def _plugins(self) -> tuple[Plugin, ...]:
        return self.active.provider, *self.active.extensions
