"""A call of the model: extensions shape the request, the provider sends it, each try is charged."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from typing import Any

from turnkeep.core.converter import Converter
from turnkeep.core.endpoints import announce_retry, is_worth_a_retry
from turnkeep.core.errors import ConfigError, ProviderError
from turnkeep.core.events import Emit, NoticeEvent
from turnkeep.core.history import Entry, History
from turnkeep.core.messages import Message
from turnkeep.core.plugins import RequestState
from turnkeep.core.records import Features, ReplyMeta
from turnkeep.core.registry import Active
from turnkeep.core.request import is_forced, is_new
from turnkeep.core.settings import Config
from turnkeep.core.totals import Charge
from turnkeep.core.usage import Usage
from turnkeep.engine.feed import Feed
from turnkeep.engine.layers import Layers
from turnkeep.engine.limits import Limits
from turnkeep.engine.model_request import ModelRequest
from turnkeep.engine.tokens import estimated_usage
from turnkeep.store.channel import Channel
from turnkeep.store.journal import Journal
from turnkeep.tools.hooks import Wrapper
from turnkeep.util.jsonio import Json, copy, dumps

_MAX_SUMMARIES = 4
_MAX_RECOVERIES = 12

Send = Callable[[Active, RequestState, Emit | None], Awaitable[None]]
Shrink = Callable[[list[Json]], Awaitable[Json | None]]
"""From the amendments on trial to one that makes the request shorter."""


@dataclass(frozen=True, slots=True)
class Request:
    active: Active
    converter: Converter
    history: History
    features: Features
    cache: Json = field(default_factory=dict)
    is_shown: bool = False
    """Whether its deltas go to the turn's readers as they arrive."""


@dataclass(slots=True, repr=False)
class ModelCaller:
    """Makes all the requests of one turn, or of one compaction."""

    layers: Layers
    active: Active
    journal: Journal
    converter: Converter
    request_id: str
    wrappers: Sequence[Wrapper] = ()
    context: Callable[[], object] = object
    feed: Feed = field(default_factory=lambda: Feed(Channel(), None))
    limits: Limits | None = None
    """None outside a turn."""
    send: Send | None = None
    inherited: int = 0
    discards: bool = True
    """Whether a reply that broke off may be asked for again. Its reader must expect that."""
    partial: Entry | None = None
    """What had arrived of a reply that did not finish."""
    _has_output: bool = False
    """Whether the current attempt holds output, which must be discarded before any other."""
    _passing: list[Json] = field(default_factory=list)
    _told: set[str] = field(default_factory=set)

    async def call(self, features: Features, trial: Sequence[Json], shrink: Shrink) -> list[Entry]:
        """The entries to store: any amendments that the request needed, then the reply."""
        journal = self.journal
        request = Request(
            self.active, self.converter, journal.history, features, journal.cache, True
        )
        *amendments, reply = await self._wrapped(request, trial, shrink)
        self._has_output = False
        if "usage" in reply.meta and self.wrappers:  # A later reply may have been paid for too.
            reply.meta.update(journal.totals.snapshot())
        return [*amendments, replace(reply, id=self.feed.attempt.id)]

    async def ask(
        self, entries: Sequence[Entry], features: Features | None = None, **settings: Any
    ) -> Entry[ReplyMeta]:
        """A request of turnkeep's own. Neither the entries nor the reply are stored or shown."""
        config = self.active.config.with_values({"tool_choice": None, **settings})
        active, marked = (
            replace(self.active, config=config),
            Features(internal=True) | (features or {}),
        )
        *_, reply = await self._wrapped(
            Request(active, self.converter, History(entries), marked), [], None
        )
        await self.journal.commit([])  # Its charge goes by itself.
        return reply

    async def charge_lost_request(self, *, in_turn: bool) -> None:
        """The one that was under way when the last writer died."""
        request = Request(self.active, self.converter, self.journal.history, {}, self.journal.cache)
        usage = self._accounted(request, self.prepare(request, []), self._estimate(request, 0))
        self.journal.charge(Charge(time.time(), self.active.model["id"], usage), in_turn=in_turn)
        await self.journal.commit([])

    def notify(self, notice: NoticeEvent) -> None:
        """Once a turn is enough for each."""
        if notice.text not in self._told:
            self._told.add(notice.text)
            self.feed.emit(notice)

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
            "history": request.converter.translated(history, cache),
            "inherited": 0 if request.features.get("internal") else self.inherited,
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

    async def _wrapped(
        self, request: Request, trial: Sequence[Json], shrink: Shrink | None
    ) -> list[Entry]:
        """Through the hooks, which may ask several times and choose among the replies."""
        if not self.wrappers:
            return await self._until_accepted(request, [*trial], shrink)
        given: list[tuple[Message, Message, list[Entry]]] = []
        latest: list[Entry] | None = None
        is_over = False
        context, one_at_a_time, config = self.context(), asyncio.Lock(), request.active.config

        async def level(at: int, view: ModelRequest, /, **settings: Any) -> Any:
            nonlocal latest
            if is_over:
                raise ConfigError("This request is over, so it cannot proceed.")
            if not isinstance(view, ModelRequest):
                raise ConfigError("proceed takes the request, and then settings as keywords.")
            view = view.with_settings(settings)
            if at < len(self.wrappers):
                return await self.wrappers[at](view, context, partial(level, at + 1))
            async with one_at_a_time:
                own, latest = await self._reconfigured(request, view.in_force), None
                latest = entries = await self._until_accepted(own, [*trial], shrink)
                self._has_output |= request.is_shown
            given.append((message := _view(entries[-1], own.converter), copy(message), entries))
            return message

        is_internal, model = not request.is_shown, request.active.model["id"]
        view = ModelRequest(
            config,
            model,
            self.feed.attempt.round,
            is_internal,
            request.history,
            self.converter,
            self.layers.above,
        )
        try:
            chosen = await level(0, view)
            kept = [
                entries
                for message, original, entries in given
                if chosen is message and chosen == original
            ]
            if not kept:
                raise ConfigError(
                    "wrap_request must return a message that proceed gave, unchanged."
                )
        except Exception:
            if given and not self.partial:  # It was a hook that refused the reply.
                self._discard(request)
            raise
        finally:
            is_over = True
        self.partial = None
        if kept[0] is not latest:
            self._discard(request)
        return kept[0]

    async def _reconfigured(self, request: Request, config: Config) -> Request:
        if config is not request.active.config:
            active = await self.layers.activate(config, self.feed.emit)
            schema = request.features.get("output_schema")
            if schema and not any(each.can_enforce(schema, active.tags) for each in active.plugins):
                words = f"{active.model['id']} cannot enforce a schema."
                raise ProviderError(words, category="invalid_request")
            converter = Converter(self.layers.registry, active.provider)
            request = replace(request, active=active, converter=converter)
        return request

    def _discard(self, request: Request) -> None:
        if self._has_output and request.is_shown:
            self._has_output = False
            self.feed.discard()

    async def _until_accepted(
        self, request: Request, trial: list[Json], shrink: Shrink | None
    ) -> list[Entry]:
        """After a refusal, try again under whatever amendment a plugin offers."""
        first_error: ProviderError | None = None
        guesses: list[Json] = []
        for recoveries in count():
            state = self.prepare(request, trial)
            try:
                await self._send_until_whole(request, state, trial)
                break
            except ProviderError as error:
                # If amending does not help, the first refusal is the one that names the cause.
                if not first_error or first_error.retryable or error.retryable or has_output(state):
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
                if request.is_shown:
                    self._discard(request)
                    self.notify(NoticeEvent("recovery", amendment["notice"], error.to_dict()))
        if not request.features.get("internal"):
            self._passing += [each for each in trial if not each.get("lasting", True)]
        lasting = [Entry("amendment", meta=each) for each in trial if each.get("lasting", True)]
        return [*lasting, self._reply(request, state)]

    async def _send_until_whole(
        self, request: Request, state: RequestState, trial: list[Json]
    ) -> None:
        """The provider retries only before any output. After some, that takes a discard."""
        max_retries, retries_made = request.active.config["max_retries"], 0
        while True:
            try:
                return await self._send(request, state)
            except ProviderError as error:
                error.retries_made += retries_made
                may_discard = self.discards or not request.is_shown
                if not (has_output(state) and may_discard and is_worth_a_retry(error, max_retries)):
                    raise
                self._discard(request)
                delay = announce_retry(error, error.retries_made, self.feed.emit)
                self.partial, retries_made = None, error.retries_made + 1
            await asyncio.sleep(delay)
            left = state["config"].with_values({"max_retries": max_retries - retries_made})
            state.update(
                self.prepare(replace(request, active=replace(request.active, config=left)), trial)
            )

    async def _send(self, request: Request, state: RequestState) -> None:
        active, feed, self.partial = request.active, self.feed, None
        self._discard(request)
        if self.limits:
            self.limits.check()
        for notice in state["notices"] if request.is_shown else ():
            self.notify(notice)
        # With `streaming` off, nothing is shown until the hooks have chosen.
        is_withheld = self.wrappers and not active.config["streaming"]
        emit = feed.deltas(state) if request.is_shown and not is_withheld else None
        try:
            if self.send:
                await self.send(active, state, emit)
            else:
                await active.provider.send(state, active.extensions, emit)
        except BaseException:
            self._has_output |= request.is_shown and has_output(state)
            if state["accumulator"]["content"] and request.is_shown and not is_withheld:
                shown: Json = state["accumulator"] | {"_metadata": {}}
                self.partial = replace(
                    request.converter.native_entry("failure", shown), id=feed.attempt.id
                )
            raise
        finally:
            feed.end_request()
            state.pop("listen", None)  # It refers to the state, which would wait for the collector.
            for broken in state["broken"]:
                of_the_try: Any = state | {"raw_usage": broken.raw_usage}
                estimate = self._estimate(request, broken.output_size)
                usage = self._accounted(request, of_the_try, estimate)
                self._charge(Charge(time.time(), active.model["id"], usage))

    def _reply(self, request: Request, state: RequestState) -> Entry[ReplyMeta]:
        active, journal = request.active, self.journal
        for extension in active.extensions:
            extension.finalize(state)
        reply = request.converter.native_entry("reply", state["accumulator"])
        meta = reply.meta
        usage = self._accounted(request, state, Usage.from_dict(meta.get("usage")))
        if usage.cost is None and active.config["max_cost"] is not None:
            # Its usage stays unknown, but the limit must still be kept.
            estimate = self._estimate(request, len(dumps(reply.message)))
            guess = self._accounted(request, state, estimate)
            for each in journal.lineage():
                each.totals = each.totals.using("max_cost", guess.cost or 0)
        if usage != Usage():
            meta["usage"] = usage.known()
            meta.setdefault("context_tokens", usage.total_tokens)
            self._charge(Charge.of(reply) or Charge(0, None, usage))
            meta.update(journal.totals.snapshot())
        return reply

    def _charge(self, charge: Charge) -> None:
        self.journal.charge(charge, in_turn=bool(self.limits))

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


def has_output(state: RequestState) -> bool:
    return bool(
        state["accumulator"]["content"] or any(each.output_size for each in state["broken"])
    )


def _view(reply: Entry[ReplyMeta], converter: Converter) -> Message:
    message, meta = converter.view(reply), reply.meta
    message["metadata"]["response_id"] = meta.get("response", {}).get("id")
    message["metadata"]["provider_request_id"] = meta.get("provider_request_id")
    return message


def _dated(amendment: Json, history: History) -> Json:
    return amendment | {"made_at": history.head} if amendment.get("lasting", True) else amendment
