"""Running the calls of one reply. However this ends, a call that began gets one result at most."""

import asyncio
from collections import ChainMap
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from turnkeep.core.converter import Converter
from turnkeep.core.errors import ConfigError
from turnkeep.core.events import ApprovalEvent, Emit, NoticeEvent, ProgressEvent, ToolResultEvent
from turnkeep.core.history import Entry
from turnkeep.core.messages import ToolCall
from turnkeep.core.records import Hold, ReplyMeta
from turnkeep.core.secrets import Secret, redact_content
from turnkeep.core.settings import Config
from turnkeep.store.inbox import Letter
from turnkeep.store.journal import Journal
from turnkeep.tools import calls as words
from turnkeep.tools.calls import OpenCall, call_id_of, denied
from turnkeep.tools.hooks import Wrapper, name_of, once
from turnkeep.tools.tool import Tool, Toolbox, ToolContext, ToolError, with_context
from turnkeep.tools.values import Collector, Fitter, Outcome, describe, failed
from turnkeep.util import threads
from turnkeep.util.jsonio import clean, clean_text, copy
from turnkeep.util.threads import Stop, checkpoint, in_thread, is_cancelling, to_the_end

# How long a cancelled async tool gets to clean up before it is abandoned.
_GRACE_SECONDS = 2.0
_MAIL_SECONDS = 0.1

Approve = Callable[..., Any]
OnToolError = Callable[[ToolCall, BaseException], Any]


class Halt(BaseException):
    """Ends a turn cleanly, before a request. As with a cancel, no hook is meant to catch it."""


class Paused(BaseException):
    """A call waits again: for an approval of changed arguments, or for its sub-agent's calls."""

    def __init__(self, entry: Entry) -> None:
        self.entry = entry


class TurnFault(BaseException):
    """Carries an error that is no tool's failure, and so must end the turn."""

    def __init__(self, error: Exception, guard: object = None) -> None:
        self.error, self.guard = error, guard


@dataclass(frozen=True, slots=True)
class Guards:
    """What has a say in each call. A sub-agent's come after its parent's."""

    wrappers: Sequence[Wrapper] = ()
    approvers: Sequence[Approve] = ()

    def __add__(self, inner: "Guards") -> "Guards":
        def joined(ours: Sequence[Any], theirs: Sequence[Any]) -> list[Any]:
            return [*ours, *(each for each in theirs if each not in ours)]

        return Guards(
            joined(self.wrappers, inner.wrappers), joined(self.approvers, inner.approvers)
        )


@dataclass(slots=True, repr=False, eq=False)
class _Run:
    """What this process knows of an open call."""

    open: OpenCall
    tool: Tool | None
    is_lost: bool = False
    """An earlier writer may have begun it."""
    has_begun: bool = False
    verdict: Outcome | Exception | None = None
    """Why nobody was asked about it. That stands, even if the arguments would pass by now."""
    tool_error: BaseException | None = None
    interruption: BaseException | None = None
    """It holds whatever the hooks make of it."""
    stop: Stop = field(default_factory=Stop)


@dataclass(repr=False)
class Executor:
    journal: Journal
    converter: Converter
    config: Config
    value: Any
    request_id: str
    emit: Emit
    guards: Guards
    on_tool_error: OnToolError | None
    turn: object
    """What a sub-agent is given as its parent."""
    faulty_guard: object = None
    _notes: list[str] = field(default_factory=list)
    _runs: dict[str, _Run] = field(default_factory=dict)
    """Those with no result yet."""
    _tools: Toolbox = field(init=False)
    _is_stopping: bool = False

    def take_up(self, calls: list[OpenCall], tools: Toolbox) -> None:
        """The calls that an earlier run of the turn left open."""
        self._tools = tools
        self._runs = {
            each.call.call_id: _Run(each, tools.by_name.get(each.call.name), not each.held)
            for each in calls
        }

    def plan(self, calls: list[OpenCall], tools: Toolbox, reply: ReplyMeta) -> None:
        """Note in a new reply which of its calls must wait, and which may be repeated."""
        self.take_up(calls, tools)
        waiting: dict[str, Hold] = {}
        for batch in self._batches():
            behind: Hold | None = "order" if waiting else None
            for run in batch:
                run.is_lost, each = False, run.open
                if hold := self._hold(run) or behind:
                    each.held = waiting[each.call.call_id] = hold
                if run.tool and run.tool.idempotent and not run.verdict:
                    each.is_repeatable = True
                    reply.setdefault("repeatable", []).append(each.call.call_id)
        if waiting:
            reply["waiting"] = waiting

    async def settle(self) -> bool:
        """Give each call a result. False if some must wait for an approval or an outside result."""
        try:
            await self._take_in_mail()
            for number, batch in enumerate(self._batches()):
                if not await self._settle(batch, is_late=number > 0):
                    await self._hold_the_rest(batch)
                    return False
        except Halt:
            await self._hold_the_rest([])
            raise
        except BaseException:
            for run in [*self._runs.values()]:
                # What may be repeated stays open, for a resume.
                if (run.has_begun or not run.open.held) and not run.open.is_repeatable:
                    has_run = run.has_begun or run.is_lost
                    await self._record(run, failed(words.UNKNOWN if has_run else words.NOT_RUN))
            raise
        return True

    def context(self, run: _Run | None = None) -> ToolContext[Any]:
        """For a call, or for the turn."""
        journal, each = self.journal, run and run.open
        call_id, prompt = each.call.call_id if each else "", journal.history.prompt
        loop, redact = asyncio.get_running_loop(), partial(redact_content, secrets=self._secrets)

        def report(data: Any) -> None:
            if not each or call_id in self._runs:
                self.emit(ProgressEvent(call_id, data))

        def emit(data: Any) -> None:
            with suppress(RecursionError):
                data = redact(data)
            if threads.running_loop() is loop:
                report(data)
            elif not loop.is_closed():
                loop.call_soon_threadsafe(report, data)

        return ToolContext(
            self.value,
            journal.row.id or None,
            call_id,
            ChainMap(each.state if each else {}, journal.history.tool_state),
            redact,
            journal.row.owner,
            prompt.id if prompt else "",
            self.request_id,
            emit,
            lambda text: (each.notes if each else self._notes).append(
                clean_text(redact(str(text)))
            ),
            run.stop if run else self.stop,
            lambda: bool(each and each.decision and each.decision["allow"]),
        )

    def take_notes(self) -> list[str]:
        """What hooks and toolsets have told the model, outside any call."""
        notes, self._notes = self._notes, []
        return notes

    @cached_property
    def stop(self) -> Stop:
        return Stop()

    # Which calls may run

    def _batches(self) -> Iterator[list[_Run]]:
        batch: list[_Run] = []
        for run in [*self._runs.values()]:
            if run.tool and run.tool.sequential:
                yield from filter(None, (batch, [run]))
                batch = []
            else:
                batch.append(run)
        if batch:
            yield batch

    async def _settle(self, batch: list[_Run], *, is_late: bool) -> bool:
        for run in batch:
            await self._take_in_mail()
            if self._is_open(run):
                await self._decide(run, is_late=is_late or run.is_lost or run.open.held == "order")
        while True:
            await self._take_in_mail()
            if not (ready := [run for run in batch if self._is_ready(run)]):
                return not any(map(self._is_open, batch))
            await self._run_together(ready, batch)
            if halt := next(
                (r.interruption for r in batch if isinstance(r.interruption, Halt)), None
            ):
                raise halt

    def _is_open(self, run: _Run) -> bool:
        return run.open.call.call_id in self._runs

    def _is_ready(self, run: _Run) -> bool:
        """A sub-agent goes on as soon as any of its calls is settled."""
        return self._is_open(run) and bool(not run.open.pending or run.open.answers)

    async def _take_in_mail(self) -> None:
        """Decisions that came while the turn ran. After steering, no further call starts."""
        if not self.journal.mail:
            return
        await self._take_in(self.journal.decisions)
        if self.journal.steering:
            for run in [*self._runs.values()]:
                if not (run.is_lost or run.open.answers):
                    run.open.held = run.open.held or "order"
                    await self._record(run, run.open.abandoned(words.STEERED))

    async def _take_in(self, decisions: list[Letter]) -> None:
        for letter in decisions:
            entry, run = letter.entry, self._runs.get(call_id_of(letter.entry))
            is_awaited = run and run.open.awaits(entry)
            await self.journal.commit([entry] if is_awaited else [], [letter])
            if run and is_awaited and entry.kind == "result":
                del self._runs[entry.meta["call_id"]]
                self._announce(run, entry)
            elif run and is_awaited:
                run.open.apply(entry)

    async def _newly_settled(self, idle: list[_Run]) -> list[_Run]:
        """Those that need not wait for the calls beside them to end."""
        waiting = {run.open.call.call_id: run for run in idle if run.open.pending}
        posted = await self.journal.run(self.journal.posted) if waiting else []
        await self._take_in([each for each in posted if call_id_of(each.entry) in waiting])
        await checkpoint()
        settled = (run for run in waiting.values() if self._is_open(run) and not run.open.pending)
        return [] if self.journal.steering else [*settled]

    def _refusal(self, run: _Run) -> Outcome | None:
        each = run.open
        if each.decision and not each.decision["allow"]:
            return denied(each.decision["reason"])
        if run.is_lost and not (each.is_repeatable and run.tool and run.tool.idempotent):
            return each.abandoned()
        if each.held == "child" and not (run.tool and run.tool.agent):
            return each.abandoned()
        if self.config["tool_choice"] in ("none", {"type": "none"}):
            return failed(words.TOOLS_OFF)
        if isinstance(run.verdict, Outcome):
            return run.verdict
        return failed(each.cut_off) if each.cut_off else None

    def _hold(self, run: _Run) -> Hold | None:
        run.verdict, tool = None, run.tool
        if tool is None or run.open.unreadable or self._refusal(run):
            return None
        if tool.fn is None:
            return "result"
        if not tool.approval:
            return None
        try:
            if not tool.needs_approval(run.open.call, context := self.context(run)):
                return None
        except ToolError as refusal:
            run.verdict = Outcome(describe(refusal), is_error=True, is_denied=True)
            return None
        try:
            tool.bind(run.open.call, context)
        except Exception as error:  # Nobody is asked about a call that could not run anyway.
            run.verdict = error
            return None
        return "approval"

    async def _decide(self, run: _Run, *, is_late: bool) -> None:
        each = run.open
        # What needed no approval when its reply was stored may need one by the time it runs.
        is_newly_held = is_late and each.held != "approval" and self._hold(run) == "approval"
        if each.decision is not None:
            return
        if self.guards.approvers and (is_newly_held or each.held == "approval"):
            await self._ask_approvers(run)
        elif is_newly_held:
            await self._note(run, each.held_entry("approval"))

    async def _ask_approvers(self, run: _Run) -> None:
        each, answer = run.open, None
        for approve in self.guards.approvers:
            call = replace(each.call, input=copy(each.input), waits_for="approval")
            try:
                answer = await _apart(threads.call(with_context(approve, self.context(run)), call))
            except Exception:
                self.faulty_guard = approve
                raise
            await checkpoint()
            if answer is not True:  # A reason is a truthy string, so only True itself allows.
                break
        reason = clean_text(answer) if isinstance(answer, str) else None
        await self._note(run, each.decision_entry(each.call.call_id, answer is True, reason))

    async def _note(self, run: _Run, entry: Entry) -> None:
        await self.journal.commit([entry])
        run.open.apply(entry)
        if entry.kind == "held":
            self.announce_approvals([run.open])

    def announce_approvals(self, calls: list[OpenCall]) -> None:
        for call in [call for each in calls for call in each.pending]:
            if call.waits_for == "approval" and not self.guards.approvers:
                self.emit(ApprovalEvent(call.call_id, call.name, call.input))

    async def _hold_the_rest(self, batch: list[_Run]) -> None:
        """So that a resume knows that they have not run."""
        for run in [*self._runs.values()]:
            if not (run.open.held or run.has_begun or run.is_lost or run in batch):
                await self._note(run, run.open.held_entry("order"))

    # Running them

    async def _run_together(self, ready: list[_Run], batch: list[_Run]) -> None:
        await checkpoint()  # A cancel that waited for a write lands here, before any tool runs.
        tasks: dict[_Run, asyncio.Task[None]] = {}
        patience = _MAIL_SECONDS if len(batch) > 1 and not self.journal.parent else None
        try:
            while True:
                tasks |= {run: asyncio.create_task(_contained(self._run(run))) for run in ready}
                done, busy = await asyncio.wait(
                    tasks.values(), timeout=patience, return_when=asyncio.FIRST_EXCEPTION
                )
                if not busy or any(not task.cancelled() and task.exception() for task in done):
                    break
                ready = await self._newly_settled([r for r in batch if tasks.get(r) not in busy])
        finally:
            if unfinished := [task for task in tasks.values() if task.cancel()]:
                self._is_stopping = True
                for run in tasks:
                    run.stop.set()
                await to_the_end(
                    asyncio.create_task(asyncio.wait(unfinished, timeout=_GRACE_SECONDS))
                )
        for error in [t.exception() for t in tasks.values() if t.done() and not t.cancelled()]:
            if error:
                raise error.args[0] if isinstance(error, _Exit) else error

    async def _run(self, run: _Run) -> None:
        if outcome := self._refusal(run):
            return await self._record(run, outcome)
        threads.current_stop.set(run.stop)
        run.interruption = error = None
        call = (
            replace(run.open.call, input=copy(run.open.call.input))
            if self.guards.wrappers
            else run.open.call
        )
        try:
            outcome = Outcome(await self._wrapped(run, self.context(run), 0, call))
        except (
            Exception,
            SystemExit,
            asyncio.CancelledError,
            Paused,
            Halt,
            TurnFault,
            BaseExceptionGroup,
        ) as raised:
            error = raised
        if isinstance(error, ToolError) and self._is_stopping:  # It says how far it got.
            return await self._record(run, failed(describe(error)))
        # Before Python 3.13, a TaskGroup that fails leaves `cancelling()` set for good.
        if error and self._is_stopping:
            raise asyncio.CancelledError
        match run.interruption:
            case Paused(entry=entry):
                run.has_begun = run.is_lost = False
                return await self._note(run, entry)
            case Halt():
                return None
            case TurnFault(error=fault, guard=guard):
                self.faulty_guard = self.faulty_guard or guard
                raise fault
        if error:
            return await self._record_error(run, error)
        return await self._record(run, outcome or failed(words.UNKNOWN))

    async def _record_error(self, run: _Run, error: BaseException) -> None:
        if isinstance(error, asyncio.CancelledError) and is_cancelling():
            return await self._record(run, failed(words.UNKNOWN))
        is_refusal = error is not run.tool_error and not run.has_begun
        outcome = Outcome(describe(error), is_error=True, is_denied=is_refusal)
        try:
            if self.on_tool_error and not is_refusal:
                call = replace(run.open.call, input=copy(run.open.call.input))
                if reworded := await threads.call(self.on_tool_error, call, error):
                    outcome = failed(str(reworded))
        finally:
            await self._record(run, outcome)
        return None

    async def _wrapped(self, run: _Run, context: ToolContext[Any], at: int, call: ToolCall) -> Any:
        """The call through the hooks from this one inwards."""
        wrappers = self.guards.wrappers
        if at == len(wrappers) or not (run.tool and run.tool.fn):
            try:
                return await self._invoke(run, context, call)
            except (Paused, Halt, TurnFault) as interruption:
                run.interruption = interruption
                raise

        def proceed(given: ToolCall = call) -> Awaitable[Any]:
            if not (isinstance(given, ToolCall) and replace(given, input=call.input) == call):
                raise ConfigError(f"{name_of(wrappers[at])} may change only a call's input.")
            if not isinstance(given.input, dict):
                raise ConfigError(f"{name_of(wrappers[at])} must give a dict as a call's input.")
            return self._wrapped(run, context, at + 1, given)

        try:
            return await wrappers[at](call, context, once(proceed, wrappers[at]))
        except Exception as error:
            if not (error is run.tool_error or isinstance(error, ToolError) or run.interruption):
                run.interruption = TurnFault(error, wrappers[at])
            raise

    async def _invoke(self, run: _Run, context: ToolContext[Any], call: ToolCall) -> Any:
        each, tool = run.open, run.tool
        if run.interruption or not self._is_open(run):
            raise run.interruption or ConfigError("This call is over, so it cannot proceed.")
        if each.decision and each.shown is not None:  # A hook may add a fresh value each time.
            call = replace(call, input=copy(each.shown))
        try:
            refusal = await self._start(run, context, call)
        except Exception as error:
            raise TurnFault(error) from None
        if refusal:
            raise ToolError(refusal.value)
        run.has_begun = True
        try:
            if isinstance(run.verdict, Exception) and call.input == each.call.input:
                raise run.verdict
            if tool is None or tool.fn is None:
                offered = ", ".join(sorted(self._tools.by_name)) or "none"
                raise ToolError(f"Unknown tool {call.name!r}. The tools are: {offered}.")
            if each.unreadable:
                raise ToolError(each.unreadable)
            if tool.timeout is None:
                return await self._call(run, tool, tool.bind(call, context))
            return await self._call_in_time(run, tool, tool.bind(call, context))
        except BaseException as error:
            run.tool_error = error
            raise

    async def _start(self, run: _Run, context: ToolContext[Any], call: ToolCall) -> Outcome | None:
        """Arguments that nobody has approved are asked about. Gives any refusal."""
        each = run.open
        is_changed = call.input != each.call.input
        given = clean(call.input) if is_changed or each.is_edited else None
        if run.tool and (given is not None or each.shown is not None):
            try:
                needs_approval = run.tool.needs_approval(call, context)
            except ToolError as refusal:
                return failed(describe(refusal))
            if call.input != each.input if each.decision else needs_approval:
                entry = each.held_entry("approval", input=clean(call.input))
                if not self.guards.approvers:
                    raise Paused(entry)
                await self._note(run, entry)
                await self._ask_approvers(run)
                if outcome := self._refusal(run):
                    return outcome
        if each.held or given is not None:
            changed = {} if given is None else {"input": given}
            await self._note(run, Entry("started", meta={"call_id": call.call_id, **changed}))
            await checkpoint()
        return None

    async def _call_in_time(self, run: _Run, tool: Tool, bound: Callable[[], Any]) -> Any:
        try:
            async with asyncio.timeout(tool.timeout) as limit:
                return await self._call(run, tool, bound)
        except TimeoutError:
            if not limit.expired():
                raise
        run.stop.set()
        raise TimeoutError(
            f"{tool.name} timed out after {tool.timeout:g} s; its outcome is unknown."
        )

    async def _call(self, run: _Run, tool: Tool, bound: Callable[[], Any]) -> Any:
        value = await threads.call(bound, is_async=tool.is_async)
        if tool.agent:
            return await tool.agent.run(self.turn, run.open, value)
        # A generator does its work as it is read, so that counts as running the tool.
        if isinstance(value, AsyncIterator):
            return await Collector(lambda: run.stop.is_set).acollect(value)
        if isinstance(value, Iterator):
            return await in_thread(Collector(lambda: run.stop.is_set).collect, value)
        return value

    # Their results

    async def _record(self, run: _Run, outcome: Outcome) -> None:
        if self._runs.pop(run.open.call.call_id, None) is None:
            return  # An abandoned tool ended after all, and its call was closed long ago.
        if isinstance(outcome.value, str):
            entry = self._entry(run, outcome)
        else:  # It may hold an image to shrink.
            entry = await to_the_end(in_thread(self._entry, run, outcome))
        notices = entry.meta.pop("notices", ())
        await self.journal.commit([entry])
        for notice in notices:
            self.emit(NoticeEvent("attachment", notice))
        self._announce(run, entry)

    def _announce(self, run: _Run, result: Entry) -> None:
        self.emit(result_event(run.open.call, result, self.converter))

    def _entry(self, run: _Run, outcome: Outcome) -> Entry:
        fitter = Fitter(
            self.converter.provider, self.config, self._secrets, lambda: run.stop.is_set
        )
        return run.open.result_entry(fitter.fit(outcome), self.converter)

    @cached_property
    def _secrets(self) -> list[Secret]:
        return self.journal.secrets(self.config)


def result_event(call: ToolCall, result: Entry, converter: Converter) -> ToolResultEvent:
    stored = converter.of(result)
    metadata = stored["metadata"]
    given, content = copy(metadata.get("input", call.input)), copy(stored["content"])
    is_error, is_denied = metadata.get("is_error", False), metadata.get("denied", False)
    return ToolResultEvent(call.call_id, call.name, given, content, is_error, is_denied)


class _Exit(Exception):
    """Carries what would otherwise end the event loop on its way out of a task."""


async def _contained(work: Awaitable[Any]) -> Any:
    try:
        return await work
    except (KeyboardInterrupt, SystemExit) as error:
        raise _Exit(error) from None


async def _apart(work: Awaitable[Any]) -> Any:
    """In a task of its own, so that a cancel which it keeps to itself does not mark the turn's."""
    try:
        return await asyncio.create_task(_contained(work))
    except _Exit as carrier:
        raise carrier.args[0] from None
