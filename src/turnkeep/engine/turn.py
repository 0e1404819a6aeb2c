"""A turn from end to end: claim the session, store the prompt, run the loop, store how it ended."""

import logging
import time
from dataclasses import replace
from typing import Any

from turnkeep.core.converter import Converter
from turnkeep.core.errors import ConfigError, ProviderError, TurnkeepError
from turnkeep.core.events import DiscardEvent, Emit, Event, NoticeEvent, ToolCallEvent
from turnkeep.core.history import Entry, Status
from turnkeep.core.messages import OUTPUT_TOOL, Reply
from turnkeep.core.records import FailureMeta, Features, ReplyMeta, is_answer, is_cut_short
from turnkeep.core.secrets import redact
from turnkeep.core.totals import Totals
from turnkeep.engine import views
from turnkeep.engine.compaction import Compactor
from turnkeep.engine.limits import LimitReached, Repeats, check_limits
from turnkeep.engine.model import ModelCaller
from turnkeep.engine.questions import answered_turn, digest
from turnkeep.engine.spec import AgentSpec
from turnkeep.engine.tasks import TurnTask
from turnkeep.engine.tracing import trace_of
from turnkeep.engine.turn_input import Remembered, TurnInput, unsent
from turnkeep.store.commits import Steps
from turnkeep.store.journal import Journal
from turnkeep.tools.calls import OpenCall, calls_of, close_calls, open_calls, outside_results
from turnkeep.tools.executor import Executor
from turnkeep.tools.output import Output
from turnkeep.tools.tool import Toolbox
from turnkeep.tools.values import Fitter
from turnkeep.util.jsonio import Json, clean_text, copy
from turnkeep.util.text import one_line
from turnkeep.util.threads import checkpoint, in_thread

log = logging.getLogger("turnkeep")

_TITLE_WIDTH = 60
# What endpoints have refused to enforce, by their address, the model and the schema.
_unenforceable: set[str] = set()


class Turn:
    def __init__(
        self,
        spec: AgentSpec,
        journal: Journal,
        given: TurnInput,
        task: TurnTask,
        reader: Emit | None = None,
        remembered: Remembered | None = None,
    ) -> None:
        self._spec, self._journal, self._given, self._task = spec, journal, given, task
        self._reader = reader
        self._remembered = {} if remembered is None else remembered
        self._tools = spec.tools
        self._model: ModelCaller | None = None

    async def run(self) -> Reply[Any]:
        journal, given, began = self._journal, self._given, time.time()
        prompt = None
        try:
            if given.attachments:  # Slow work, which must not hold up the store's thread.
                self._configure()
                prompt = await in_thread(given.entry, self._converter, self._config)
            await self._spec.tasks.outwait(journal.row.key, self._task)
            earlier = await journal.aperform(self._begin_steps(prompt))
        except BaseException as error:
            if given.prompt is not None:
                unsent.note(journal.row.key, began, error)
            raise
        unsent.forget(journal.row.key)
        reply = earlier or await self._run_and_release()
        return self._given.output.fill(reply) if self._given.output else reply

    # The loop

    async def _loop(self, model: ModelCaller) -> None:
        journal, converter = self._journal, self._converter
        compactor, repeats = Compactor(model), Repeats(journal, converter)
        calls, is_over = open_calls(journal.history, converter), False
        while await self._executor.settle(calls, self._tools):  # False if a call must wait.
            await repeats.take_in_round(self._tools)
            if is_over:
                return
            await journal.commit_any(self._setup_change())
            *amendments, reply = await self._call(model, compactor)
            calls = calls_of(reply, converter)
            is_over = await self._store(amendments, reply, calls)

    async def _call(self, model: ModelCaller, compactor: Compactor) -> list[Entry]:
        check_limits(self._journal, self._config)
        features: Features = {}
        trial = await compactor.near_the_limit(features, has_schema=self._is_enforced)
        if (output := self._given.output) is None or not self._is_enforced:
            return await model.call(features, trial, compactor.after_too_long)
        try:
            enforced: Features = {**features, "output_schema": output.schema}
            return await model.call(enforced, trial, compactor.after_too_long)
        except ProviderError as error:
            # Whatever the wording, the schema may be the cause, and the other route loses nothing.
            if error.category != "invalid_request":
                raise
            words = f"The request was refused, so the answer is asked for through {OUTPUT_TOOL}."
            self._emit(NoticeEvent("recovery", words, error.to_dict()))
        self._answer_by_tool(output)
        await self._journal.commit_any(self._setup_change())
        entries = await model.call(features, trial, compactor.after_too_long)
        if len(entries) == len(trial) + 1:  # Nothing else had to change.
            _unenforceable.add(self._route)
        return entries

    async def _store(
        self, amendments: list[Entry], reply: Entry[ReplyMeta], calls: list[OpenCall]
    ) -> bool:
        """Commit a reply. Returns whether the turn is over once its calls have results."""
        journal, entries = self._journal, [*amendments, reply]
        if waiting := self._executor.holds(calls, self._tools):
            reply.meta["waiting"] = waiting
        journal.totals = journal.totals.using("max_rounds")
        if problem := self._invalid_output(reply, calls):
            journal.totals = journal.totals.using("output_retries")
            if not calls:  # A call's own result tells the model.
                how = "Reply with the JSON alone." if self._is_enforced else f"Call {OUTPUT_TOOL}."
                words = f"That is not a valid answer: {problem}. {how}"
                entries.append(self._converter.entry("nudge", "user", words))
        await journal.commit(entries)
        for each in calls if self._reader else ():
            self._emit(ToolCallEvent(each.call.call_id, each.call.name, copy(each.call.input)))
        if problem:
            self._emit(DiscardEvent())
        # Without a tools extension, a reply's calls are not seen, and so not answered.
        return not problem and (is_answer(reply.meta) or not (calls or reply.meta.get("continues")))

    def _setup_change(self) -> list[Entry]:
        stored = self._journal.history.setup
        setup = self._spec.setup(stored, self._config, self._tools)
        return [] if setup == stored else [Entry("setup", meta=setup)]

    def _emit(self, event: Event) -> None:
        if self._reader:
            self._reader(event)

    # Structured output

    def _choose_route(self, output: Output, model: ModelCaller) -> None:
        active, history = model.active, self._journal.history
        self._route = digest([active.config["base_url"], active.model["id"], output.schema])
        has_begun_by_tool = history.last_reply > history.last_prompt and any(
            tool["name"] == OUTPUT_TOOL for tool in history.tools
        )
        self._is_enforced = not (has_begun_by_tool or self._route in _unenforceable) and any(
            each.can_enforce(output.schema, active.tags) for each in active.plugins
        )
        if not self._is_enforced:
            self._answer_by_tool(output)

    def _answer_by_tool(self, output: Output) -> None:
        self._is_enforced = False
        self._tools = Toolbox([*self._tools.by_name.values(), output.tool()])

    def _invalid_output(self, reply: Entry[ReplyMeta], calls: list[OpenCall]) -> str | None:
        """What is wrong with the reply, if it is a try at structured output worth another."""
        output, meta = self._given.output, reply.meta
        is_try = is_answer(meta) or any(each.call.name == OUTPUT_TOOL for each in calls)
        if not (output and is_try) or is_cut_short(meta):
            return None
        try:
            output.read(self._converter.of(reply))
        except ValueError as error:
            return str(error)
        meta["final"] = not meta.get("waiting")
        return None

    # The beginning

    def _configure(self, began_with: Json | None = None) -> None:
        layers, overrides = self._spec.layers, self._journal.row.overrides
        self._config = config = layers.config(overrides, began_with or {}, self._given.config)
        self._converter = Converter(layers.registry, layers.registry.provider(config["provider"]))

    def _begin_steps(self, prompt: Entry | None) -> Steps[Reply[Any] | None]:
        """Claim the session and store the prompt, unless this turn has had its answer already."""
        journal, spec = self._journal, self._spec
        yield from journal.claim_steps(self._task.request_id, self._task.cancel)
        try:
            history, began_with = journal.history, None
            self._inherited = len(history.entries)
            if self._given.prompt is None:
                unsent.check(journal)
                self._given, began_with = self._given.resumed(
                    self._remembered, spec.layers, journal
                )
            self._configure(began_with)
            given, config, converter = self._given, self._config, self._converter
            if given.prompt is not None:
                prompt = prompt or given.entry(converter, config)
                if span := answered_turn(history, prompt, spec, config, given.schema):
                    yield from journal.release_steps()
                    return views.reply(journal, converter, *span)
            converter.provider.check_ready(config)
            self._notices = prompt.meta.pop("notices", ()) if prompt else ()
            has_died = journal.row.status == "running" and history.status == "interrupted"
            self._has_lost_request = has_died and not open_calls(history, converter)
            yield from self._open_steps(prompt)
        except BaseException:
            yield from journal.release_steps()
            raise
        return None

    def _open_steps(self, prompt: Entry | None) -> Steps[None]:
        """Store what must be there before the first request can be valid."""
        journal, given, config = self._journal, self._given, self._config
        history, totals, converter = journal.history, journal.totals, self._converter
        changes: Json = {"status": "running"}
        if prompt and given.idempotency_key not in history.turn_by_key:
            prompt.meta.update(given.notes(self._spec.layers, journal.row.overrides, config))
            entries = [*close_calls(history, converter), prompt]
            changes["totals"] = Totals(totals.session)
            if not journal.row.title:
                words = clean_text(redact(given.prompt or "", config.secrets)[:1000])
                changes["title"] = one_line(words, _TITLE_WIDTH) or None
        elif not prompt and not given.results and (failed := journal.failed_prompt()):
            entries = [Entry("prompt", failed.message, failed.meta)]
        elif history.last_prompt >= 0:
            fitter = Fitter(converter.provider, config, journal.secrets(config))
            entries = outside_results(given.results, history, converter, fitter)
            if not (entries or history.needs_reply):
                return
        else:
            raise ConfigError("This session has no turn to resume. Send a prompt.")
        if not prompt and given.renews:
            changes["totals"] = totals.renewed(totals.stopped_at)
        # It saves a commit. With `output`, the tools are known only once the model is.
        if entries and given.output is None:
            entries += self._setup_change()
        yield from journal.append_steps(entries, **changes)
        if prompt and history.prompt is prompt:
            given.remember(prompt, self._remembered)

    async def _connect(self) -> ModelCaller:
        spec, journal, converter = self._spec, self._journal, self._converter
        active = await spec.layers.activate(self._config, self._reader)
        self._config = config = active.config
        request_id = self._task.request_id
        trace = trace_of(config, journal, converter, request_id)
        self._model = model = ModelCaller(
            active, journal, converter, request_id, self._reader, trace, spec.send, self._inherited
        )
        callbacks = spec.approve, spec.on_tool_error
        self._executor = Executor(
            journal, converter, config, self._given.context, self._emit, trace.tool, *callbacks
        )
        for words in self._notices:
            model.notify(NoticeEvent("attachment", words))
        for words in active.ignored_settings():
            self._emit(NoticeEvent("setting", words))
        if self._has_lost_request:
            await model.charge_lost_request(in_turn=journal.history.last_prompt < self._inherited)
        self._is_enforced = False
        if self._given.output:
            self._choose_route(self._given.output, model)
        return model

    # The end

    async def _run_and_release(self) -> Reply[Any]:
        journal = self._journal
        status: Status = "failed"
        try:
            if journal.history.needs_reply:
                await checkpoint()  # A cancel that waited for the prompt's commit lands here.
                model = await self._connect()
                await model.trace.turn(self._loop_within_limits(model))
            if (status := journal.history.status) not in ("idle", "waiting"):
                status = "stopped"
            return views.reply(journal, self._converter, journal.history.last_prompt)
        except BaseException as error:
            status = "failed" if isinstance(error, Exception) else "stopped"
            await journal.aperform(self._failure_steps(error))
            raise
        finally:
            await journal.aperform(journal.release_steps(status))

    async def _loop_within_limits(self, model: ModelCaller) -> None:
        try:
            await self._loop(model)
        except LimitReached as stop:
            for notice in stop.notices:
                self._emit(notice)

    def _failure_steps(self, error: BaseException) -> Steps[None]:
        """A cancelled turn keeps its prompt. One that failed before any reply is set aside."""
        journal, history, request_id = self._journal, self._journal.history, self._task.request_id
        is_cancel = not isinstance(error, Exception)
        meta: FailureMeta = {"stop_reason": "cancelled" if is_cancel else "error"}
        if isinstance(error, TurnkeepError):
            meta["error"] = stored = error.to_dict() | {"message": clean_text(str(error))}  # type: ignore[typeddict-item]
            log.info("Request %s failed: %s", request_id, error, extra={"error": stored})
        totals = journal.totals.snapshot() if journal.totals.turn.estimated else {}
        partial = (self._model and self._model.partial) or Entry("failure")
        failure = replace(partial, meta={**partial.meta, **meta, **totals})
        # An edit that followed the prompt would be lost along with it.
        since = {entry.kind for entry in history.entries[history.last_prompt + 1 :]}
        try:
            if not is_cancel and since <= {"setup", "failure"}:
                yield from journal.rewind_steps(history.last_prompt, failure)
            else:
                yield from journal.append_steps([failure])
        except TurnkeepError as trouble:  # The first error is the one that the caller needs.
            log.warning("The failure of request %s was not stored. %s", request_id, trouble)
