"""A turn. `Loop` runs its rounds. `Turn` claims the session, and stores its start and its end."""

import asyncio
import logging
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from turnkeep.core.converter import Converter
from turnkeep.core.errors import (
    ConfigError,
    OutputError,
    ProviderError,
    SessionBusy,
    TurnInterrupted,
    TurnkeepError,
)
from turnkeep.core.events import Emit, NoticeEvent
from turnkeep.core.history import Entry, Status
from turnkeep.core.messages import Reply
from turnkeep.core.records import Features, PromptMeta, ReplyMeta, is_answer
from turnkeep.core.secrets import redact
from turnkeep.core.settings import Config
from turnkeep.core.totals import Totals
from turnkeep.engine import views
from turnkeep.engine.compaction import Compactor
from turnkeep.engine.feed import Feed
from turnkeep.engine.limits import Drained, LimitReached, Limits, Repeats
from turnkeep.engine.model import ModelCaller
from turnkeep.engine.output_route import OutputRoute
from turnkeep.engine.questions import answered_turn
from turnkeep.engine.spec import AgentSpec
from turnkeep.engine.tasks import TurnTask
from turnkeep.engine.tracing import tracing_hooks
from turnkeep.engine.turn_input import Remembered, TurnInput, unsent
from turnkeep.store.commits import Steps
from turnkeep.store.journal import Journal
from turnkeep.tools.calls import (
    NOT_RUN,
    OpenCalls,
    calls_of,
    close_calls,
    open_calls,
    outside_result,
    pending,
)
from turnkeep.tools.executor import Executor, Guards, Halt
from turnkeep.tools.hooks import wrap_turn
from turnkeep.tools.tool import Toolbox
from turnkeep.tools.values import Fitter, describe
from turnkeep.util.jsonio import Json, clean_text
from turnkeep.util.text import one_line
from turnkeep.util.threads import checkpoint, in_thread

log = logging.getLogger("turnkeep")

_TITLE_WIDTH = 60


@dataclass(slots=True, repr=False)
class Loop:
    spec: AgentSpec
    journal: Journal
    converter: Converter
    model: ModelCaller
    executor: Executor
    limits: Limits
    feed: Feed
    route: OutputRoute | None
    tools: Toolbox
    """What the agent and its toolsets gave last."""
    instructions: str | None
    """Those of a resume, until they are stored."""

    async def run(self) -> Status:
        journal, executor = self.journal, self.executor
        compactor, repeats = Compactor(self.model), Repeats(journal, self.converter)
        if calls := open_calls(journal.history, self.converter):
            executor.take_up(calls, await self._current_tools())
        is_answered = not journal.history.needs_reply
        while await executor.settle():  # False if a call must wait.
            await repeats.take_in_round(self.tools)
            if is_answered and not journal.steering:
                return "idle"
            self.limits.check()
            await self._take_in_steering_and_tools()
            *amendments, reply = await self._call_the_model(compactor)
            is_answered = await self._store(amendments, reply)
        return "waiting"

    async def _take_in_steering_and_tools(self) -> None:
        journal, converter, config = self.journal, self.converter, self.model.active.config
        entries = self.spec.setup_change(journal.history, config, await self._current_tools())
        if notes := [*journal.history.untold_notes(), *self.executor.take_notes()]:
            entries.append(converter.entry("nudge", "user", "\n\n".join(notes)))
            entries[-1].meta["carries_notes"] = True
        entries += _instructions(self.instructions, converter)
        self.instructions = None
        while (steering := journal.steering) or entries:
            await journal.commit([*entries, *(letter.entry for letter in steering)], steering)
            for letter in steering:
                details = {"text": converter.text(letter.entry)}
                self.feed.emit(NoticeEvent("steering", "Your words go to the model now.", details))
            entries = []

    async def _call_the_model(self, compactor: Compactor) -> list[Entry]:
        route, features = self.route, Features()
        self.feed.start_round()
        trial = await compactor.near_the_limit(
            features, has_schema=bool(route and route.is_enforced)
        )
        if not (route and route.is_enforced):
            return await self.model.call(features, trial, compactor.after_too_long)
        try:
            enforced: Features = {**features, "output_schema": route.output.schema}
            return await self.model.call(enforced, trial, compactor.after_too_long)
        except ProviderError as error:
            if not (notice := route.fall_back(error)):
                raise
            self.feed.emit(notice)
        await self._take_in_steering_and_tools()
        entries = await self.model.call(features, trial, compactor.after_too_long)
        if len(entries) == len(trial) + 1:  # Nothing else had to change.
            route.remember_refusal()
        return entries

    async def _store(self, amendments: list[Entry], reply: Entry[ReplyMeta]) -> bool:
        """Commit a reply. Returns whether the turn is over once its calls have results."""
        journal, converter, meta = self.journal, self.converter, reply.meta
        self.executor.plan(calls := calls_of(reply, converter), self._offered(), meta)
        self.limits.count_round()
        if self.model.request_id not in journal.history.turn_by_request:
            meta["request_id"] = self.model.request_id
        nudges = self.route.judge(reply, calls, converter) if self.route else []
        if meta.get("invalid"):
            journal.totals = journal.totals.using("output_retries")
        await journal.commit([*amendments, reply, *nudges])
        self.feed.end_round(reply, converter)
        self.executor.announce_approvals(calls)
        # Without a tools extension, a reply's calls are not seen, and so not answered.
        has_ended = is_answer(meta) or not (calls or meta.get("continues"))
        return has_ended and not meta.get("invalid")

    async def _current_tools(self) -> Toolbox:
        if self.spec.tools.toolsets:
            self.tools = await self.spec.tools.resolve(self.executor.context(), self.tools)
        return self._offered()

    def _offered(self) -> Toolbox:
        return self.route.offered(self.tools) if self.route else self.tools


class Turn:
    """One that a program began. `worker.py` and `subagents.py` have the other two kinds."""

    def __init__(
        self,
        spec: AgentSpec,
        journal: Journal,
        given: TurnInput,
        task: TurnTask,
        reader: Emit | None = None,
        remembered: Remembered | None = None,
    ) -> None:
        self.spec, self.journal, self.given, self.task = spec, journal, given, task
        self.feed = Feed(journal.channel, reader)
        self.guards = Guards()
        self.outer_limits: Limits | None = None
        self.loop: Loop | None = None
        self.config: Config | None = None
        self._remembered = {} if remembered is None else remembered
        self._inherited, self._has_lost_request = 0, False
        self._notices: list[str] = []

    async def run(self) -> Reply[Any]:
        journal, given, began = self.journal, self.given, time.time()
        prompt = None
        try:
            if given.attachments:  # Slow work, which must not hold up the store's thread.
                config = self._configure()
                prompt = await in_thread(given.entry, self.converter, config)
            await self.spec.tasks.outwait(journal.row.key, self.task)
            earlier = await journal.aperform(self._begin_steps(prompt))
        except BaseException as error:
            if given.prompt is not None:
                unsent.note(journal.row.key, began, error)
            raise
        finally:
            self.task.has_begun = True
        unsent.forget(journal.row.key)
        return self._with_output(earlier) if earlier else await self._run_and_release()

    # The start

    def _configure(self, began_with: Json | None = None) -> Config:
        layers = self.spec.layers
        self.config = config = self._settings(began_with or {})
        self.converter = Converter(layers.registry, layers.registry.provider(config["provider"]))
        return config

    def _settings(self, began_with: Json) -> Config:
        return self.spec.layers.config(self.journal.row.overrides, began_with, self.given.config)

    @property
    def _has_work(self) -> bool:
        """An answer that a hook refused must pass the hooks again."""
        history = self.journal.history
        was_refused = self.spec.hooks.turn and history.entries[-1].kind == "failure"
        return bool(history.needs_reply or self.journal.mail or was_refused)

    def _begin_steps(self, prompt: Entry | None) -> Steps[Reply[Any] | None]:
        """Claim the session and store the prompt, unless this turn has had its answer already."""
        journal, spec = self.journal, self.spec
        # A resume, a repeated key and a hook may each look further back than the request does.
        is_plain = self.given.prompt is not None and self.given.idempotency_key is None
        may_skip = is_plain and not spec.hooks.request
        yield from journal.claim_steps(self.task.request_id, self.task.end, may_skip=may_skip)
        try:
            history, began_with = journal.history, None
            if self.given.prompt is None:
                unsent.check(journal)
                self.given, began_with = self.given.resumed(self._remembered, spec, journal)
            config, given = self._configure(began_with), self.given
            if given.prompt is not None:
                prompt = prompt or given.entry(self.converter, config)
                if span := answered_turn(history, prompt, spec, config, given.schema):
                    yield from journal.release_steps()
                    return views.stored_reply(journal, history, self.converter, *span)
                prompt.meta.update(given.notes(spec.layers, journal.row.overrides, config))
                prompt.meta["request_id"] = self.task.request_id
            new = None if given.idempotency_key in history.turn_by_key else prompt
            if queue := (yield from journal.queue_steps()):
                _check_queue(queue, journal, is_new=bool(new))
            yield from self._open_steps(config, new)
            if new:
                given.remember(new, self._remembered)
        except BaseException:
            yield from journal.release_steps()
            raise
        return None

    def _open_steps(self, config: Config, prompt: Entry | None) -> Steps[None]:
        """Store what the first request needs. With no prompt, the turn is taken up where it was."""
        journal, history = self.journal, self.journal.history
        self.converter.provider.check_ready(config)
        self._inherited = len(history.entries)
        self._notices = prompt.meta.pop("notices", []) if prompt else []
        has_died = journal.row.status == "running" and history.status == "interrupted"
        self._has_lost_request = has_died and not open_calls(history, self.converter)
        entries, changes = self._starting(prompt, config) if prompt else self._resuming(config)
        # It saves a commit. With `output` or a toolset, the tools are known only later.
        if entries and self.given.output is None and not self.spec.tools.toolsets:
            entries += self.spec.for_prompt(prompt or history.prompt).setup_change(history, config)
        if entries or self._has_work:
            yield from journal.append_steps(entries, status="running", **changes)

    def _starting(self, prompt: Entry[PromptMeta], config: Config) -> tuple[list[Entry], Json]:
        journal, converter, given = self.journal, self.converter, self.given.prompt
        changes: Json = {"totals": Totals(journal.totals.session)}
        changes["request_id"] = prompt.meta["request_id"]
        if not (journal.row.title or journal.parent):
            words = redact(
                given if isinstance(given, str) else converter.text(prompt), config.secrets
            )
            changes["title"] = one_line(clean_text(words[:1000]), _TITLE_WIDTH) or None
        instructions = _instructions(prompt.meta.get("instructions"), converter)
        return [
            *close_calls(journal.history, journal.mail, converter),
            prompt,
            *instructions,
        ], changes

    def _resuming(self, config: Config) -> tuple[list[Entry], Json]:
        journal, given, history = self.journal, self.given, self.journal.history
        changes: Json = {}
        if given.prompt is None and given.renews:
            changes["totals"] = journal.totals.renewed(journal.totals.stopped_at)
        if given.prompt is None and not given.results and (failed := journal.failed_prompt()):
            instructions = _instructions(failed.meta.get("instructions"), self.converter)
            return [Entry("prompt", failed.message, failed.meta), *instructions], changes
        if not history.prompt:
            raise ConfigError("This session has no turn to resume. Send a prompt.")
        if not journal.row.request_id:  # A fork, an import, or a turn of an older release.
            changes["request_id"] = history.prompt.meta.get("request_id", self.task.request_id)
        return self._settled(config), changes

    def _settled(self, config: Config) -> list[Entry]:
        """What the caller brings for calls that wait."""
        if not (results := self.given.results):
            return []
        calls = OpenCalls().of(self.journal.history, self.converter)
        fitter = Fitter(self.converter.provider, config, self.journal.secrets(config))
        return [outside_result(calls, *each, self.converter, fitter) for each in results.items()]

    async def _connect(self) -> Loop:
        spec, journal, given, feed = self.spec, self.journal, self.given, self.feed
        converter, request_id = self.converter, self.task.request_id
        assert self.config
        active = await spec.layers.activate(self.config, feed.emit)
        config = active.config
        self._hooks = hooks = tracing_hooks(spec.hooks, active)
        self.guards += Guards(spec.hooks.tool, [spec.approve] if spec.approve else [])
        guards = self.guards if hooks is spec.hooks else self.guards + Guards(hooks.tool)
        limits = Limits(journal, config, self.task, self.outer_limits)
        route = OutputRoute(given.output, active, journal.history) if given.output else None
        feed.route = route
        executor = Executor(
            journal,
            converter,
            config,
            given.context,
            request_id,
            feed.emit_from_a_call,
            guards,
            spec.on_tool_error,
            self,
        )
        model = ModelCaller(
            spec.layers,
            active,
            journal,
            converter,
            request_id,
            hooks.request,
            executor.context,
            feed,
            limits,
            spec.send,
            self._inherited,
            given.discards,
        )
        for words in self._notices:
            model.notify(NoticeEvent("attachment", words))
        for words in active.ignored_settings():
            feed.emit(NoticeEvent("setting", words))
        if self._has_lost_request:
            await model.charge_lost_request(in_turn=journal.history.last_prompt < self._inherited)
        instructions = given.stored_instructions(config) if given.prompt is None else None
        spec = spec.for_prompt(journal.history.prompt)
        return Loop(
            spec, journal, converter, model, executor, limits, feed, route, spec.tools, instructions
        )

    # The middle

    async def _run_and_release(self) -> Reply[Any]:
        """It ends or pauses only in a transaction that finds no mail waiting."""
        journal, is_released = self.journal, False
        try:
            await self._prepare()
            self.feed.open(journal.row.request_id or "", journal.history)
            while not is_released:
                status = await self._run_in_hooks() if self._has_work else "idle"
                reply = self._reply()
                release = journal.release_steps(status, if_quiet=status != "stopped")
                if not (is_released := await journal.aperform(release)):
                    await asyncio.sleep(0)  # A cancel that kept the claim lands here.
            reply = self._with_output(reply)
        except BaseException as error:
            try:
                shown = error if is_released else await self._end_with(error)
            finally:
                self.feed.close(error if self._is_the_end(error) else None)
            if shown is error:
                raise
            raise shown from None
        self.loop = None  # It refers to this turn, which would wait for the collector.
        self.feed.close(reply)
        return reply

    async def _prepare(self) -> None:
        """What is left to do once a failure can be stored."""

    async def _run_in_hooks(self) -> Status:
        await checkpoint()  # A cancel that waited for the prompt's commit lands here.
        self.loop = loop = self.loop or await self._connect()
        if not self._hooks.turn:
            return await self._run_within_limits(loop)
        status: Status = "idle"

        async def proceed() -> Reply[Any]:
            nonlocal status
            status, reply = await self._run_within_limits(loop), self._reply()
            with suppress(OutputError):
                return self._with_output(reply)
            return reply

        await wrap_turn(self._hooks.turn, loop.executor.context(), proceed)
        return status

    async def _run_within_limits(self, loop: Loop) -> Status:
        try:
            return await loop.limits.in_time(loop.run())
        except LimitReached as stop:
            if stop.limits is not loop.limits:
                raise  # It is an ancestor's.
            if partial := loop.model.partial:
                meta = partial.meta | {"stop_reason": "cancelled", "limit": True}
                await self.journal.commit([replace(partial, meta=meta)])
            for notice in stop.notices:
                self.feed.emit(notice)
            return "stopped"

    # The end

    def _reply(self) -> Reply[Any]:
        history = self.journal.history
        return views.reply(history, self.converter, self.journal.totals.turn, history.last_prompt)

    def _with_output(self, reply: Reply[Any]) -> Reply[Any]:
        """A paused turn has no output yet, which is no error."""
        try:
            return self.given.output.fill(reply) if self.given.output else reply
        except OutputError:
            if self.journal.history.status != "waiting":
                raise
            return reply

    def _is_the_end(self, error: BaseException) -> bool:
        """Whether followers here are to raise this very error."""
        return isinstance(error, Exception)

    async def _end_with(self, error: BaseException) -> BaseException:
        """Store how the turn ended, and release the claim. Gives the error for the caller."""
        journal, task = self.journal, self.task
        if self.loop:
            self.loop.executor.stop.set()
        is_evicted = (
            isinstance(error, asyncio.CancelledError) and task.is_submitted and not task.cancelled
        )
        if is_evicted or isinstance(error, Drained):
            await journal.aperform(journal.release_steps("interrupted"))
            words = f"Request {task.request_id} was stopped for a shutdown. A resume goes on."
            return error if journal.parent else TurnInterrupted(words)
        try:
            if not isinstance(error, Halt):
                await journal.aperform(self._failure_steps(error))
        except TurnkeepError as trouble:  # The first error is the one that the caller needs.
            log.warning("The failure of request %s was not stored. %s", task.request_id, trouble)
        finally:
            status: Status = "failed" if isinstance(error, Exception) else "stopped"
            await journal.aperform(journal.release_steps(status))
        return error

    def _failure_steps(self, error: BaseException) -> Steps[None]:
        """A cancelled turn keeps its prompt. One that failed before any reply is set aside."""
        journal, history, request_id = self.journal, self.journal.history, self.task.request_id
        meta: Json = {"stop_reason": "error" if isinstance(error, Exception) else "cancelled"}
        if isinstance(error, TurnkeepError):
            meta["error"] = error.to_dict() | {"message": clean_text(str(error))}
            log.info("Request %s failed: %s", request_id, error, extra={"error": meta["error"]})
        elif isinstance(error, Exception):  # A hook's own, say.
            secrets = journal.secrets(self.config) if self.config else []
            meta["error"] = {"message": clean_text(redact(describe(error), secrets)[:2000])}
        totals = journal.totals.snapshot() if journal.totals.turn.estimated else {}
        partial = (self.loop and self.loop.model.partial) or Entry("failure")
        failure = replace(partial, meta=partial.meta | meta | totals)
        # An edit that followed the prompt would be lost along with it.
        after = history.entries[history.last_prompt + 1 :]
        since = {entry.kind for entry in after if not entry.meta.get("carries_notes")}
        if isinstance(error, Exception) and since <= {"setup", "system", "failure"}:
            yield from journal.rewind_steps(history.last_prompt, failure)
            return
        is_asking = self.loop and not self.guards.approvers and pending(history, self.converter)
        closes = self.task.is_ended and is_asking and not journal.parent
        closing = (
            close_calls(journal.history, journal.mail, self.converter, NOT_RUN) if closes else []
        )
        yield from journal.append_steps([*closing, failure])


def _instructions(text: str | None, converter: Converter) -> list[Entry]:
    return [converter.entry("system", "system", text)] if text else []


def _check_queue(queue: list[str], journal: Journal, *, is_new: bool) -> None:
    """No turn jumps the queue. A paused one may be replaced, and one that has begun resumed."""
    is_paused, has_begun = journal.row.status == "waiting", queue[0] == journal.row.request_id
    if not (is_paused and has_begun and len(queue) == 1 if is_new else is_paused or has_begun):
        words = "This session has submitted turns that are not over. Submit this one too."
        raise SessionBusy(words, queue[0])
