"""One request and its reply: extensions shape it, the provider sends it, extensions finish it."""

import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any, Self

from turnkeep.core.config import Config
from turnkeep.core.errors import ProviderError
from turnkeep.core.events import DiscardEvent, Emit, NoticeEvent
from turnkeep.core.history import Entry
from turnkeep.core.messages import Native
from turnkeep.core.plugins import Plugin, RequestState, is_forced, is_new
from turnkeep.core.registry import Active
from turnkeep.core.totals import Charge
from turnkeep.core.usage import Usage
from turnkeep.engine.journal import Journal
from turnkeep.engine.limits import check_limits
from turnkeep.engine.spec import AgentSpec
from turnkeep.engine.tokens import estimated_usage
from turnkeep.engine.tracing import Trace, trace_of
from turnkeep.util.jsonio import Json, dumps

_MAX_SUMMARIES = 4
_MAX_RECOVERIES = 12

Shrink = Callable[[list[Json]], Awaitable[Json | None]]
"""From the amendments on trial to one that makes the request shorter."""


@dataclass(slots=True)
class Exchange:
    """Serves all the requests of one turn."""

    request_id: str
    journal: Journal
    config: Config
    active: Active
    runtime: AgentSpec
    reader: Emit | None
    trace: Trace
    inherited: int = 0
    features: Json = field(default_factory=dict)
    """What each request's `features` start with."""
    partial: Native | None = None
    """What had arrived of a reply that did not finish."""
    payer: Journal | None = None
    """Whose charges these are, if not the journal's own."""
    is_turn: bool = True
    _passing: list[Json] = field(default_factory=list)
    _told: set[str] = field(default_factory=set)

    @classmethod
    async def open(
        cls,
        runtime: AgentSpec,
        journal: Journal,
        config: Config,
        request_id: str,
        reader: Emit | None,
    ) -> Self:
        """Settle the endpoint, the model and the active extensions."""
        registry = runtime.registry
        config = await runtime.connect(config, reader)
        active = registry.activate(config, await registry.provider(config).get_model(config))
        for extension in active.extensions:
            await extension.load(config)
        trace = trace_of(config, journal, runtime.converter(journal.row.overrides), request_id)
        return cls(request_id, journal, config, active, runtime, reader, trace)

    def aside(
        self, entries: Sequence[Entry], features: Json | None = None, **settings: Any
    ) -> "Exchange":
        """For a request of turnkeep's own, on entries that are never stored and never shown."""
        config = Config({**self.config, "tool_choice": None, **settings})
        config.sources, config.other_secrets = self.config.sources, self.config.other_secrets
        journal = Journal(None, self.journal.row, entries)
        seeded = {"aside": True, **(features or {})}
        parts = self.request_id, journal, config, self.active, self.runtime
        return Exchange(
            *parts, None, self.trace, features=seeded, payer=self.journal, is_turn=self.is_turn
        )

    async def request(
        self, trial: Sequence[Json] = (), shrink: Shrink | None = None
    ) -> list[Entry]:
        """The entries to store: any amendments that the request needed, then the reply."""
        work = self._request(list(trial), shrink)
        return await self.trace.request(work, self.config, self.active.model["id"])

    async def _request(self, trial: list[Json], shrink: Shrink | None) -> list[Entry]:  # noqa: C901
        first_error: ProviderError | None = None
        guesses: list[Json] = []
        for recoveries in count():
            if self.is_turn:
                check_limits(self.payer or self.journal, self.config)
            state = self.prepare(trial)
            try:
                await self._send(state)
                break
            except ProviderError as error:
                # If amending does not help, the first refusal is the one that names the cause.
                if not first_error or first_error.retryable or error.retryable or self.partial:
                    first_error = error
                amendment, has_output = None, bool(self.partial)
                if error.category == "invalid_request" and "output_schema" in self.features:
                    raise
                if shrink and error.category == "too_long" and recoveries < _MAX_SUMMARIES:
                    amendment = await shrink(trial)
                # The API names one bad block at a time, and each entry may hold one.
                if not amendment and recoveries < _MAX_RECOVERIES + len(state["history"].entries):
                    amendment = self._recover(state, error)
                if not amendment:
                    raise first_error from None
                if amendment.get("instead"):
                    trial[:] = [each for each in trial if each not in guesses]
                trial.append(self._dated(amendment))
                guesses += trial[-1:] if amendment["type"] != "summary" else []
                if has_output and self.reader:
                    self.reader(DiscardEvent())
                self.partial = None
                self.notify(NoticeEvent("recovery", amendment["notice"], error.to_dict()))
        for extension in self.active.extensions:
            extension.finalize(state)
        self._passing += [each for each in trial if not each.get("lasting", True)]
        reply = state["accumulator"]
        message = {"role": reply["role"], "content": reply["content"]}
        lasting = [Entry("amendment", meta=each) for each in trial if each.get("lasting", True)]
        entry = Entry("reply", message, reply["_metadata"])
        self._charge_reply(state, entry)
        if self.payer:  # No reply of this request is stored, so its charge goes by itself.
            await self.payer.aperform(self.payer.appending([]))
        return [*lasting, entry]

    async def charge_lost_request(self, estimate: Usage, *, in_turn: bool) -> None:
        self._charge(self._accounted(self.prepare([]), estimate), in_turn=in_turn)
        await self.journal.aperform(self.journal.appending([]))

    def _charge_reply(self, state: RequestState, reply: Entry) -> None:
        payer, usage = self.payer or self.journal, self._accounted(state, Usage())
        if usage.cost is None and self.config["max_cost"] is not None:
            # Its usage stays unknown, but the limit must still be kept.
            guess = self._accounted(state, self._estimate(len(dumps(reply.message))))
            payer.totals = payer.totals.using("max_cost", guess.cost or 0)
        if usage != Usage():
            reply.meta["usage"] = usage.known()
            reply.meta.setdefault("context_tokens", usage.total_tokens)
            payer.charge(Charge.of(reply) or Charge(0, None, usage), in_turn=self.is_turn)
            reply.meta.update(payer.totals.snapshot())

    def _charge(self, usage: Usage, *, in_turn: bool) -> None:
        charge = Charge(time.time(), self.active.model["id"], usage)
        (self.payer or self.journal).charge(charge, in_turn=in_turn)

    def _accounted(self, state: RequestState, usage: Usage) -> Usage:
        for plugin in self._plugins():
            usage = plugin.account(state, usage)
        return usage

    def _estimate(self, output_size: int) -> Usage:
        converter = self.runtime.converter(self.journal.row.overrides)
        return estimated_usage(self.journal.history, converter, output_size)

    def prepare(self, trial: list[Json]) -> RequestState:
        """The request under the amendments on trial, to which plugins may add."""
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
            "tool_interop": self.runtime.registry.tool_interop,
            "request": {"url": "", "payload": {}, "headers": {}, "betas": [], "timeout": 0},
            "accumulator": {"role": "assistant", "content": [], "_metadata": {}},
            "raw_usage": None,
            "broken": [],
            "notices": [],
            "features": dict(self.features),
            "cache": self.journal.cache,
        }
        for plugin in self._plugins():
            for amendment in map(self._dated, plugin.amend(state)):
                trial.append(amendment)
                state["amendments"].append(amendment)
                state["notices"].append(NoticeEvent("recovery", amendment["notice"]))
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
        provider, courier = self.active.provider, self.runtime.courier
        send = partial(courier, provider) if courier else provider.send
        try:
            await send(state, self.active.extensions, self.reader)
        except BaseException:
            if content := state["accumulator"]["content"]:
                self.partial = {"role": "assistant", "content": content}
            raise
        finally:
            for raw_usage, output_size in state["broken"]:
                of_the_try: Any = state | {"raw_usage": raw_usage}
                usage = self._accounted(of_the_try, self._estimate(output_size))
                self._charge(usage, in_turn=self.is_turn)

    def _recover(self, state: RequestState, error: ProviderError) -> Json | None:
        """Extensions are asked first: they know their own features best."""
        # Sending again repeats what the reader saw, which is right only if that was void.
        if self.partial and error.category != "too_long":
            return None
        offers = (plugin.recover(state, error) for plugin in reversed(self._plugins()))
        return next((each for each in offers if each and is_new(each, state)), None)

    def _dated(self, amendment: Json) -> Json:
        lasts = amendment.get("lasting", True)
        return amendment | {"made_at": self.journal.history.head} if lasts else amendment

    def _plugins(self) -> tuple[Plugin, ...]:
        return self.active.provider, *self.active.extensions
