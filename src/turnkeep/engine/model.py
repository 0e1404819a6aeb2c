"""A call of the model: extensions shape the request, the provider sends it, each try is charged."""

import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

from turnkeep.core.converter import Converter
from turnkeep.core.errors import ProviderError
from turnkeep.core.events import DiscardEvent, Emit, NoticeEvent
from turnkeep.core.history import Entry, History
from turnkeep.core.plugins import RequestState
from turnkeep.core.records import Features, ReplyMeta
from turnkeep.core.registry import Active
from turnkeep.core.request import is_forced, is_new
from turnkeep.core.totals import Charge
from turnkeep.core.usage import Usage
from turnkeep.engine.limits import check_limits
from turnkeep.engine.tokens import estimated_usage
from turnkeep.engine.tracing import Trace
from turnkeep.store.journal import Journal
from turnkeep.util.jsonio import Json, dumps

_MAX_SUMMARIES = 4
_MAX_RECOVERIES = 12

Send = Callable[[Active, RequestState, Emit | None], Awaitable[None]]
Shrink = Callable[[list[Json]], Awaitable[Json | None]]
"""From the amendments on trial to one that makes the request shorter."""


@dataclass(frozen=True, slots=True)
class Request:
    active: Active
    history: History
    features: Features
    cache: Json = field(default_factory=dict)
    emit: Emit | None = None


@dataclass(slots=True)
class ModelCaller:
    """Makes all the requests of one turn, or of one compaction."""

    active: Active
    journal: Journal
    converter: Converter
    request_id: str
    emit: Emit | None = None
    trace: Trace = field(default_factory=Trace)
    send: Send | None = None
    inherited: int | None = None
    """How many entries were there before this turn began or resumed. None outside a turn."""
    partial: Entry | None = None
    """What had arrived of a reply that did not finish."""
    _passing: list[Json] = field(default_factory=list)
    _told: set[str] = field(default_factory=set)

    async def call(self, features: Features, trial: Sequence[Json], shrink: Shrink) -> list[Entry]:
        """The entries to store: any amendments that the request needed, then the reply."""
        journal = self.journal
        request = Request(self.active, journal.history, features, journal.cache, self.emit)
        work = self._until_accepted(request, list(trial), shrink)
        return await self.trace.request(work, self.active.config, self.active.model["id"])

    async def ask(
        self, entries: Sequence[Entry], features: Features | None = None, **settings: Any
    ) -> Entry[ReplyMeta]:
        """A request of turnkeep's own. Neither the entries nor the reply are stored or shown."""
        config = self.active.config.with_values({"tool_choice": None, **settings})
        active = replace(self.active, config=config)
        request = Request(active, History(entries), {"internal": True, **(features or {})})
        work = self._until_accepted(request, [], None)
        *_, reply = await self.trace.request(work, config, active.model["id"])
        await self.journal.commit([])  # Its charge goes by itself.
        return reply

    async def charge_lost_request(self, *, in_turn: bool) -> None:
        """The one that was under way when the last writer died."""
        request = Request(self.active, self.journal.history, {}, self.journal.cache)
        usage = self._accounted(request, self.prepare(request, []), self._estimate(request, 0))
        self.journal.charge(Charge(time.time(), self.active.model["id"], usage), in_turn=in_turn)
        await self.journal.commit([])

    def notify(self, notice: NoticeEvent) -> None:
        """Once a turn is enough for each."""
        if self.emit and notice.text not in self._told:
            self._told.add(notice.text)
            self.emit(notice)

    def prepare(self, request: Request, trial: list[Json]) -> RequestState:
        """The request under the amendments on trial, to which plugins may add."""
        active, history = request.active, request.history
        choice = active.config["tool_choice"]
        if history.last_reply > history.last_prompt and is_forced(choice):
            choice = None  # Forced in every round, the model could never answer.
        cache = request.cache.setdefault(active.provider.name, {})
        passing = [] if request.features.get("internal") else self._passing
        state: RequestState = {
            "request_id": self.request_id,
            "config": active.config,
            "model": active.model,
            "capabilities": dict.fromkeys(active.tags, True),
            "history": self.converter.translated(history, cache),
            "inherited": 0 if request.features.get("internal") else self.inherited or 0,
            "amendments": [*history.amendments, *passing, *trial],  # type: ignore[list-item]
            "tool_choice": choice,
            "tool_interop": active.tool_interop,
            "request": {"url": "", "payload": {}, "headers": {}, "betas": [], "timeout": 0},
            "accumulator": {"role": "assistant", "content": [], "_metadata": {}},
            "raw_usage": None,
            "broken": [],
            "notices": [],
            "features": dict(request.features),
            "cache": cache,
        }
        for plugin in active.plugins:
            for amendment in plugin.amend(state):
                trial.append(_dated(amendment, history))
                state["amendments"].append(trial[-1])
                state["notices"].append(NoticeEvent("recovery", amendment["notice"]))
        for plugin in active.plugins:
            plugin.prepare(state)
        return state

    async def _until_accepted(
        self, request: Request, trial: list[Json], shrink: Shrink | None
    ) -> list[Entry]:
        """After a refusal, try again under whatever amendment a plugin offers."""
        first_error: ProviderError | None = None
        guesses: list[Json] = []
        for recoveries in count():
            state = self.prepare(request, trial)
            try:
                await self._send(request, state)
                break
            except ProviderError as error:
                has_output = bool(state["accumulator"]["content"])
                # If amending does not help, the first refusal is the one that names the cause.
                if not first_error or first_error.retryable or error.retryable or has_output:
                    first_error = error
                if error.category == "invalid_request" and "output_schema" in request.features:
                    raise
                may_shrink = error.category == "too_long" and recoveries < _MAX_SUMMARIES
                amendment = await shrink(trial) if shrink and may_shrink else None
                if not (amendment := amendment or _offered(request, state, error, recoveries)):
                    raise first_error from None
                if amendment.get("instead"):
                    trial[:] = [each for each in trial if each not in guesses]
                trial.append(_dated(amendment, request.history))
                guesses += trial[-1:] if amendment["type"] != "summary" else []
                if request.emit:
                    if has_output:
                        request.emit(DiscardEvent())
                    self.notify(NoticeEvent("recovery", amendment["notice"], error.to_dict()))
        if not request.features.get("internal"):
            self._passing += [each for each in trial if not each.get("lasting", True)]
        lasting = [Entry("amendment", meta=each) for each in trial if each.get("lasting", True)]
        return [*lasting, self._reply(request, state)]

    async def _send(self, request: Request, state: RequestState) -> None:
        active, self.partial = request.active, None
        if self.inherited is not None:
            check_limits(self.journal, active.config)
        for notice in state["notices"] if request.emit else ():
            self.notify(notice)
        try:
            if self.send:
                await self.send(active, state, request.emit)
            else:
                await active.provider.send(state, active.extensions, request.emit)
        except BaseException:
            if state["accumulator"]["content"] and not request.features.get("internal"):
                shown: Json = state["accumulator"] | {"_metadata": {}}
                self.partial = self.converter.native_entry("failure", shown)
            raise
        finally:
            for broken in state["broken"]:
                of_the_try: Any = state | {"raw_usage": broken.raw_usage}
                estimate = self._estimate(request, broken.output_size)
                usage = self._accounted(request, of_the_try, estimate)
                self._charge(Charge(time.time(), active.model["id"], usage))

    def _reply(self, request: Request, state: RequestState) -> Entry[ReplyMeta]:
        active, journal = request.active, self.journal
        for extension in active.extensions:
            extension.finalize(state)
        reply = self.converter.native_entry("reply", state["accumulator"])
        meta = reply.meta
        usage = self._accounted(request, state, Usage.from_dict(meta.get("usage")))
        if usage.cost is None and active.config["max_cost"] is not None:
            # Its usage stays unknown, but the limit must still be kept.
            estimate = self._estimate(request, len(dumps(reply.message)))
            guess = self._accounted(request, state, estimate)
            journal.totals = journal.totals.using("max_cost", guess.cost or 0)
        if usage != Usage():
            meta["usage"] = usage.known()
            meta.setdefault("context_tokens", usage.total_tokens)
            self._charge(Charge.of(reply) or Charge(0, None, usage))
            meta.update(journal.totals.snapshot())
        return reply

    def _charge(self, charge: Charge) -> None:
        self.journal.charge(charge, in_turn=self.inherited is not None)

    def _accounted(self, request: Request, state: RequestState, usage: Usage) -> Usage:
        for plugin in request.active.plugins:
            usage = plugin.account(state, usage)
        return usage

    def _estimate(self, request: Request, output_size: int) -> Usage:
        return estimated_usage(request.history, self.converter, output_size)


def _offered(
    request: Request, state: RequestState, error: ProviderError, recoveries: int
) -> Json | None:
    """Extensions are asked first: they know their own features best."""
    # Sending again repeats what the reader saw, which is right only if that was void.
    if state["accumulator"]["content"] and error.category != "too_long":
        return None
    # The API names one bad block at a time, and each entry may hold one.
    if recoveries >= _MAX_RECOVERIES + len(request.history.entries):
        return None
    offers = (plugin.recover(state, error) for plugin in reversed(request.active.plugins))
    return next((each for each in offers if each and is_new(each, state)), None)


def _dated(amendment: Json, history: History) -> Json:
    return amendment | {"made_at": history.head} if amendment.get("lasting", True) else amendment
