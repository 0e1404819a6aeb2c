"""A turn from end to end: claim the session, store the prompt, run the loop, store how it ended."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from turnkeep.core.converter import Converter
from turnkeep.core.errors import (
    ConfigError,
    OutputError,
    ProviderError,
    SessionBusy,
    StoreError,
    TurnInterrupted,
    TurnkeepError,
)
from turnkeep.core.events import Emit, NoticeEvent
from turnkeep.core.history import Entry, Status
from turnkeep.core.messages import OUTPUT_TOOL, Reply
from turnkeep.core.records import Features, ReplyMeta, is_answer, is_cut_short
from turnkeep.core.secrets import redact
from turnkeep.core.totals import Totals
from turnkeep.engine import subagents, views
from turnkeep.engine.compaction import Compactor
from turnkeep.engine.feed import Feed
from turnkeep.engine.limits import Drained, LimitReached, Limits, Repeats
from turnkeep.engine.model import ModelCaller
from turnkeep.engine.questions import answered_turn, digest
from turnkeep.engine.spec import AgentSpec
from turnkeep.engine.subagents import Parent
from turnkeep.engine.tasks import TurnTask
from turnkeep.engine.tracing import tracing_hooks
from turnkeep.engine.turn_input import Remembered, TurnInput, unsent
from turnkeep.store.commits import Steps
from turnkeep.store.journal import Journal
from turnkeep.store.queue import Taken
from turnkeep.tools.calls import (
    OpenCall,
    OpenCalls,
    calls_of,
    close_calls,
    open_calls,
    outside_result,
)
from turnkeep.tools.executor import Executor, Guards, Halt, TurnFault
from turnkeep.tools.hooks import wrap_turn
from turnkeep.tools.tool import Tool, Toolbox, ToolError
from turnkeep.tools.values import Fitter, describe
from turnkeep.util.jsonio import Json, clean_text
from turnkeep.util.text import one_line
from turnkeep.util.threads import checkpoint, in_thread

log = logging.getLogger("turnkeep")

_TITLE_WIDTH = 60
_MAX_RETRY_DELAY = 600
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
        parent: Parent | None = None,
    ) -> None:
        self._spec, self._journal, self._given, self._task = spec, journal, given, task
        self._remembered = {} if remembered is None else remembered
        self._parent = parent
        self._feed = Feed(
            journal.channel, reader, (parent.feed, parent.call.call.call_id) if parent else None
        )
        self._model: ModelCaller | None = None
        self._executor: Executor | None = None
        self._taken: Taken | None = None
        self._is_enforced = False
        self._resolved: Toolbox

    # The loop

    async def _loop(self, model: ModelCaller, executor: Executor) -> Status:
        journal, converter = self._journal, self._converter
        compactor, repeats = Compactor(model), Repeats(journal, converter)
        if calls := open_calls(journal.history, converter):
            executor.take_up(calls, await self._tools(executor))
        is_answered = not journal.history.needs_reply
        while await executor.settle():
            await repeats.take_in_round(self._toolbox)
            if is_answered and not journal.mail:
                return "idle"
            self._limits.check()
            await self._take_in_steering_and_tools(executor)
            *amendments, reply = await self._call(model, compactor, executor)
            is_answered = await self._store(amendments, reply, executor)
        return "waiting"

    async def _take_in_steering_and_tools(self, executor: Executor) -> None:
        journal, converter = self._journal, self._converter
        entries = self._setup_change(await self._tools(executor))
        if notes := [*journal.history.untold_notes(), *executor.notes]:
            entries.append(converter.entry("nudge", "user", "\n\n".join(notes)))
            entries[-1].meta["carries_notes"] = True
            executor.notes.clear()
        if self._given.prompt is None and self._given.instructions:  # Those of a resume.
            entries += self._instructions(self._given.instructions)
            self._given = replace(self._given, instructions=None)
        while entries or journal.mail:
            steering = [letter for letter in journal.mail if letter.kind == "steering"]
            await journal.commit([*entries, *(letter.entry for letter in steering)], journal.mail)
            for letter in steering:
                details = {"text": converter.text(letter.entry)}
                self._feed.emit(NoticeEvent("steering", "Your words go to the model now.", details))
            entries = []

    async def _call(
        self, model: ModelCaller, compactor: Compactor, executor: Executor
    ) -> list[Entry]:
        features: Features = {}
        self._feed.start_round()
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
            self._feed.emit(NoticeEvent("recovery", words, error.to_dict()))
        self._set_route(is_enforced=False)
        await self._take_in_steering_and_tools(executor)
        entries = await model.call(features, trial, compactor.after_too_long)
        if len(entries) == len(trial) + 1:  # Nothing else had to change.
            _unenforceable.add(self._route)
        return entries

    async def _store(
        self, amendments: list[Entry], reply: Entry[ReplyMeta], executor: Executor
    ) -> bool:
        """Commit a reply. Returns whether the turn is over once its calls have results."""
        journal, entries, meta = self._journal, [*amendments, reply], reply.meta
        executor.plan(calls := calls_of(reply, self._converter), self._toolbox, meta)
        self._limits.count_round()
        if self._task.request_id not in journal.history.turn_by_request and not self._parent:
            meta["request_id"] = self._task.request_id
        if problem := self._invalid_output(reply, calls):
            meta["invalid"], journal.totals = True, journal.totals.using("output_retries")
            if not calls:  # A call's own result tells the model.
                how = "Reply with the JSON alone." if self._is_enforced else f"Call {OUTPUT_TOOL}."
                words = f"That is not a valid answer: {problem}. {how}"
                entries.append(self._converter.entry("nudge", "user", words))
        await journal.commit(entries)
        self._feed.end_round(reply, self._converter)
        executor.announce_approvals(calls)
        # Without a tools extension, a reply's calls are not seen, and so not answered.
        return not problem and (is_answer(meta) or not (calls or meta.get("continues")))

    async def _tools(self, executor: Executor) -> Toolbox:
        tools, output = self._spec.tools, self._given.output
        if tools.toolsets:
            tools = self._resolved = await tools.resolve(executor.context(), self._resolved)
        self._toolbox = tools.plus(output.tool) if output and not self._is_enforced else tools
        return self._toolbox

    def _setup_change(self, tools: Toolbox) -> list[Entry]:
        stored = self._journal.history.setup
        setup = self._spec.setup(stored, self._config, tools)
        return [] if setup == stored else [Entry("setup", meta=setup)]

    def _instructions(self, text: str | None) -> list[Entry]:
        return [self._converter.entry("system", "system", text)] if text else []

    # Structured output

    def _choose_route(self, model: ModelCaller, schema: Json) -> None:
        active, history = model.active, self._journal.history
        self._route = digest([active.config["base_url"], active.model["id"], schema])
        has_begun_by_tool = history.rounds and any(t["name"] == OUTPUT_TOOL for t in history.tools)
        may_enforce = not (has_begun_by_tool or self._route in _unenforceable)
        can_enforce = any(each.can_enforce(schema, active.tags) for each in active.plugins)
        self._set_route(is_enforced=may_enforce and can_enforce)

    def _set_route(self, *, is_enforced: bool) -> None:
        assert self._given.output
        self._is_enforced = is_enforced
        self._feed.expect_output(self._given.output, is_enforced=is_enforced)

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

    # Sub-agents

    async def _delegate(self, tool: Tool, call: OpenCall, task: str) -> str:
        if len(self._journal.lineage()) > subagents.MAX_DEPTH:
            raise ToolError(
                f"Sub-agents are nested {subagents.MAX_DEPTH} deep, which is the limit. "
                "Does one call its parent? Do the task without another."
            )
        spec: AgentSpec = (
            replace(tool.agent, layers=self._spec.layers) if tool.inherits else tool.agent
        )
        child = None
        try:
            journal = await self._journal.aperform(
                self._journal.child_steps(call.reply_id, call.position)
            )
            prompt = None if journal.history.prompt or journal.row.aside else task
            given = TurnInput(
                prompt,
                {},
                self._given.context,
                output=spec.output,
                discards=self._given.discards,
                renews=False,
            )
            parent = Parent(
                call,
                self._feed,
                self._limits,
                self._guards,
                self._overrides if tool.inherits else None,
            )
            child = Turn(spec, journal, given, self._task, parent=parent)
            reply = await child.run()
        except Exception as error:
            guard = child and child._executor and child._executor.faulty_guard
            is_ours = guard in (*self._guards.wrappers, *self._guards.approvers)
            if is_ours or isinstance(error, StoreError | SessionBusy):
                assert self._executor
                self._executor.faulty_guard = guard
                raise TurnFault(error) from None
            raise ToolError(f"The sub-agent failed. {describe(error)}") from error
        return subagents.result_of(call, reply, journal.history, child._converter)

    # The beginning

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
        finally:
            self._task.has_begun = True
        unsent.forget(journal.row.key)
        return self._with_output(earlier) if earlier else await self._run_and_release()

    async def run_taken(
        self, taken: Taken, prepare: Callable[[], Awaitable[tuple[AgentSpec, Json]]]
    ) -> Reply[Any]:
        """For a worker, which has the claim already. However it ends, that is stored."""
        journal, self._taken = self._journal, taken
        await self._spec.tasks.outwait(journal.row.key, self._task)
        await journal.aperform(journal.claim_steps(None, self._task.cancel, taken.claim))
        self._task.has_begun = True

        async def begin() -> None:
            self._configure()
            if taken.work.attempts >= self._config["max_attempts"]:
                raise TurnkeepError(
                    f"The turn was given up after {taken.work.attempts} attempts (max_attempts). "
                    "Its worker died or lost the store each time."
                )
            await checkpoint()
            self._spec, options = await prepare()
            given = TurnInput.of(None, options, self._spec)
            self._given = replace(given, renews=False, discards=True)
            await journal.aperform(self._open_steps(None))

        return await self._run_and_release(begin)

    @property
    def _overrides(self) -> Json:
        return (self._parent and self._parent.overrides) or self._journal.row.overrides

    def _configure(self, began_with: Json | None = None) -> None:
        layers, overrides = self._spec.layers, self._overrides
        self._config = config = layers.config(overrides, began_with or {}, self._given.config)
        self._converter = Converter(layers.registry, layers.registry.provider(config["provider"]))

    def _begin_steps(self, prompt: Entry | None) -> Steps[Reply[Any] | None]:
        journal = self._journal
        yield from journal.claim_steps(self._task.request_id, self._task.cancel)
        try:
            if earlier := (yield from self._open_steps(prompt)):
                yield from journal.release_steps()
        except BaseException:
            yield from journal.release_steps()
            raise
        return earlier

    def _open_steps(self, prompt: Entry | None) -> Steps[Reply[Any] | None]:
        """Store what the first request needs, unless this turn has had its answer already."""
        journal, spec, history = self._journal, self._spec, self._journal.history
        self._inherited, began_with = len(history.entries), None
        submitted = self._unstored_prompt()
        if self._given.prompt is None:
            if not self._taken:
                unsent.check(journal)
            self._given, began_with = self._given.resumed(
                self._remembered, spec, journal, submitted
            )
        self._configure(began_with)
        given, config, converter = self._given, self._config, self._converter
        if given.prompt is not None:
            prompt = prompt or given.entry(converter, config)
            if span := answered_turn(history, prompt, spec, config, given.schema):
                return views.reply(
                    history,
                    converter,
                    None if span[1] or journal.row.aside else journal.totals.turn,
                    *span,
                )
        is_new = bool(prompt and given.idempotency_key not in history.turn_by_key)
        if journal.row.queued and not self._taken:
            _check_queue((yield from journal.queue_steps()), journal, is_new)
        converter.provider.check_ready(config)
        self._notices = prompt.meta.pop("notices", ()) if prompt else ()
        has_died = journal.row.status == "running" and history.status == "interrupted"
        self._has_lost_request = has_died and not open_calls(history, converter)
        if prompt and is_new:
            prompt.meta.update(given.notes(spec.layers, journal.row.overrides, config))
            prompt.meta["request_id"] = self._task.request_id
        entries, changes = (
            self._prompting(new) if (new := submitted or (is_new and prompt)) else self._resuming()
        )
        if not (entries or history.needs_reply):
            return None
        # It saves a commit. With `output` or a toolset, the tools are known only later.
        if entries and given.output is None and not spec.tools.toolsets:
            entries += self._setup_change(spec.tools)
        yield from journal.append_steps(entries, status="running", **changes)
        if prompt and is_new:
            given.remember(prompt, self._remembered)
        return None

    def _unstored_prompt(self) -> Entry | None:
        prompt = self._taken and self._taken.prompt
        if prompt and prompt.meta["request_id"] != self._journal.row.request_id:
            return Entry("prompt", prompt.message, prompt.meta)
        return None

    def _prompting(self, prompt: Entry) -> tuple[list[Entry], Json]:
        journal, converter = self._journal, self._converter
        changes: Json = {
            "totals": Totals(journal.totals.session),
            "request_id": prompt.meta["request_id"],
        }
        if not journal.row.title and not self._parent:
            words = (
                self._given.prompt
                if isinstance(self._given.prompt, str)
                else converter.text(prompt)
            )
            words = clean_text(redact(words, self._config.secrets)[:1000])
            changes["title"] = one_line(words, _TITLE_WIDTH) or None
        instructions = self._instructions(prompt.meta.get("instructions"))
        return [*close_calls(journal.history, converter), prompt, *instructions], changes

    def _resuming(self) -> tuple[list[Entry], Json]:
        journal, given, converter = self._journal, self._given, self._converter
        history, totals = journal.history, journal.totals
        is_resume = given.prompt is None
        changes: Json = (
            {"totals": totals.renewed(totals.stopped_at)} if is_resume and given.renews else {}
        )
        if is_resume and not given.results and (failed := journal.failed_prompt()):
            instructions = self._instructions(failed.meta.get("instructions"))
            return [Entry("prompt", failed.message, failed.meta), *instructions], changes
        if not history.prompt:
            raise ConfigError("This session has no turn to resume. Send a prompt.")
        if not journal.row.request_id:  # A fork, an import, or a turn of an older release.
            changes["request_id"] = history.prompt.meta.get("request_id", self._task.request_id)
        if self._parent:
            return [*subagents.handed_down(self._parent.call, history, converter)], changes
        calls = OpenCalls().of(history, converter) if given.results else {}
        fitter = Fitter(converter.provider, self._config, journal.secrets(self._config))
        return [
            outside_result(calls, *each, converter, fitter) for each in given.results.items()
        ], changes

    async def _connect(self) -> tuple[ModelCaller, Executor]:
        spec, journal, converter, feed = self._spec, self._journal, self._converter, self._feed
        active = await spec.layers.activate(self._config, feed.emit)
        self._config = config = active.config
        parent, request_id = self._parent, self._task.request_id
        self._hooks = hooks = (
            spec.hooks if not config["telemetry"] else tracing_hooks(spec.hooks, active)
        )
        self._limits = Limits(journal, config, self._task, parent.limits if parent else None)
        own = Guards(spec.hooks.tool, [spec.approve] if spec.approve else [])
        self._guards = parent.guards + own if parent else own
        self._toolbox = self._resolved = spec.tools
        self._executor = executor = Executor(
            journal,
            converter,
            config,
            self._given.context,
            request_id,
            feed.emit_from_a_call,
            self._guards + Guards(hooks.tool) if hooks.tool else self._guards,
            spec.on_tool_error,
            self._delegate,
        )
        self._model = model = ModelCaller(
            spec.layers,
            active,
            journal,
            converter,
            request_id,
            hooks.request,
            executor.context,
            feed,
            self._limits,
            spec.send,
            self._inherited,
            self._given.discards,
        )
        for words in self._notices:
            model.notify(NoticeEvent("attachment", words))
        for words in active.ignored_settings():
            feed.emit(NoticeEvent("setting", words))
        if self._has_lost_request:
            await model.charge_lost_request(in_turn=journal.history.last_prompt < self._inherited)
        if self._given.output:
            self._choose_route(model, self._given.output.schema)
        return model, executor

    # The end

    async def _run_and_release(
        self, begin: Callable[[], Awaitable[None]] | None = None
    ) -> Reply[Any]:
        """It ends or pauses only in a transaction that finds no mail waiting."""
        journal = self._journal
        outcome: Any = None
        try:
            try:
                if begin:
                    await begin()
                self._feed.open(journal.row.request_id or "", journal.history)
                while True:
                    status = (
                        await self._run_hooked()
                        if journal.row.status == "running"
                        and (journal.history.needs_reply or journal.mail)
                        else "idle"
                    )
                    reply = self._reply()
                    if await journal.aperform(
                        journal.release_steps(status, if_quiet=status != "stopped")
                    ):
                        break
                    await asyncio.sleep(0)  # A cancel that kept the claim lands here.
            except BaseException as error:
                if self._executor:
                    self._executor.stop.set()
                if (outcome := await self._end_with(error)) is error or outcome is None:
                    raise
                raise outcome from None
            try:
                return (outcome := self._with_output(reply))
            except OutputError as error:
                outcome = error
                raise
        finally:
            is_final = not (self._taken and journal.row.status in ("queued", "interrupted"))
            self._feed.close(
                outcome if is_final and isinstance(outcome, Reply | Exception) else None
            )

    async def _run_hooked(self) -> Status:
        await checkpoint()  # A cancel that waited for the prompt's commit lands here.
        model, executor = (
            (self._model, self._executor)
            if self._model and self._executor
            else await self._connect()
        )
        if not self._hooks.turn:
            return await self._run_within_limits(model, executor)
        status: Status = "idle"

        async def proceed() -> Reply[Any]:
            nonlocal status
            status, reply = await self._run_within_limits(model, executor), self._reply()
            with suppress(OutputError):
                return self._with_output(reply)
            return reply

        await wrap_turn(self._hooks.turn, executor.context(), proceed)
        return status

    async def _run_within_limits(self, model: ModelCaller, executor: Executor) -> Status:
        try:
            return await self._limits.in_time(self._loop(model, executor))
        except LimitReached as stop:
            if stop.limits is not self._limits:
                raise
            if model.partial:
                meta = {"stop_reason": "cancelled", "limit": True}
                await self._journal.commit([replace(model.partial, meta=model.partial.meta | meta)])
            for notice in stop.notices:
                self._feed.emit(notice)
            return "stopped"

    def _reply(self) -> Reply[Any]:
        journal = self._journal
        return views.reply(
            journal.history, self._converter, journal.totals.turn, journal.history.last_prompt
        )

    def _with_output(self, reply: Reply[Any]) -> Reply[Any]:
        """A paused turn has no output yet, which is no error."""
        if not (output := self._given.output):
            return reply
        try:
            return output.fill(reply)
        except OutputError:
            if self._journal.history.status != "waiting":
                raise
            return reply

    async def _end_with(self, error: BaseException) -> BaseException | None:
        """Store how the turn ended, and release the claim. Gives the error for the caller."""
        journal, task = self._journal, self._task
        is_cancel = isinstance(error, asyncio.CancelledError)
        status: Status = "failed" if isinstance(error, Exception) else "stopped"
        delay = 0.0
        try:
            if isinstance(error, Drained) or (
                is_cancel and task.is_submitted and not task.cancelled
            ):
                status = "interrupted"
                words = f"Request {task.request_id} was stopped for a shutdown. A resume goes on."
                return error if self._parent else TurnInterrupted(words)
            if delay := self._retry_delay(error):
                status = "queued"
                log.warning(
                    "Request %s is tried again in %.0f s. %s", task.request_id, delay, error
                )
            elif not isinstance(error, Halt):
                await journal.aperform(self._failure_steps(error))
            return error
        finally:
            await journal.aperform(journal.release_steps(status, delay=delay))

    def _retry_delay(self, error: BaseException) -> float:
        """0 unless it is a submitted turn that is worth another attempt."""
        is_passing = isinstance(error, StoreError) or getattr(error, "retryable", False)
        if not (self._taken and is_passing and isinstance(error, TurnkeepError)):
            return 0
        attempts = self._taken.work.attempts
        if attempts + 1 >= getattr(self, "_config", {}).get("max_attempts", 0):
            return 0
        return float(min(getattr(error, "retry_after", None) or 2**attempts, _MAX_RETRY_DELAY))

    def _failure_steps(self, error: BaseException) -> Steps[None]:
        """A cancelled turn keeps its prompt. One that failed before any reply is set aside."""
        journal, request_id = self._journal, self._task.request_id
        meta: Json = {"stop_reason": "error" if isinstance(error, Exception) else "cancelled"}
        if isinstance(error, TurnkeepError):
            meta["error"] = error.to_dict() | {"message": clean_text(str(error))}
            log.info("Request %s failed: %s", request_id, error, extra={"error": meta["error"]})
        elif isinstance(error, Exception):  # A hook's own, say.
            secrets = journal.secrets(self._config) if hasattr(self, "_config") else []
            meta["error"] = {"message": clean_text(redact(describe(error), secrets)[:2000])}
        totals = journal.totals.snapshot() if journal.totals.turn.estimated else {}
        partial = (self._model and self._model.partial) or Entry("failure")
        try:
            if prompt := self._unstored_prompt():
                converter = self._spec.layers.converter(journal.row.overrides)
                entries = [*close_calls(journal.history, converter), prompt]
                yield from journal.append_steps(
                    entries,
                    status="running",
                    request_id=request_id,
                    totals=Totals(journal.totals.session),
                )
            history = journal.history
            failure = replace(partial, meta=partial.meta | meta | totals, created=time.time())
            # An edit that followed the prompt would be lost along with it.
            since = {entry.kind for entry in history.entries[history.last_prompt + 1 :]}
            if journal.row.aside:
                return
            if isinstance(error, Exception) and since <= {"setup", "system", "failure"}:
                yield from journal.rewind_steps(history.last_prompt, failure)
            else:
                yield from journal.append_steps([failure])
        except TurnkeepError as trouble:  # The first error is the one that the caller needs.
            log.warning("The failure of request %s was not stored. %s", request_id, trouble)


def _check_queue(queue: list[str], journal: Journal, is_new: bool) -> None:
    """No turn jumps the queue. A paused one may be replaced, and one that has begun resumed."""
    status, has_begun = journal.row.status, queue[:1] == [journal.row.request_id]
    if not queue or (status == "waiting" and queue == [journal.row.request_id]):
        return
    if is_new or not (has_begun or status == "waiting"):
        raise SessionBusy(
            "This session has submitted turns that are not over. Submit this one too.",
            queue[0],
        )
