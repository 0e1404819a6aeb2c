"""Running the calls of one reply. However this ends, a call that began gets exactly one result."""

import asyncio
import inspect
from collections import ChainMap
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from turnkeep.core.converter import Converter
from turnkeep.core.events import Emit, NoticeEvent, ToolResultEvent
from turnkeep.core.history import Entry
from turnkeep.core.messages import ToolCall
from turnkeep.core.records import Hold
from turnkeep.core.secrets import Secret, redact_content
from turnkeep.core.settings import Config
from turnkeep.store.journal import Journal
from turnkeep.tools.calls import (
    NEWLY_HELD,
    NOT_RUN,
    TOOLS_OFF,
    UNKNOWN,
    OpenCall,
    decision_entry,
    denied,
)
from turnkeep.tools.tool import Tool, Toolbox, ToolContext, ToolError
from turnkeep.tools.values import Collector, Fitter, Outcome, describe, failed
from turnkeep.util.jsonio import clean_text, copy
from turnkeep.util.threads import checkpoint, in_thread, is_cancelling, to_the_end

# How long a cancelled async tool gets to clean up before it is abandoned.
_GRACE_SECONDS = 2.0

Approve = Callable[[ToolCall], Any]
OnToolError = Callable[[ToolCall, BaseException], Any]


@dataclass
class Executor:
    journal: Journal
    converter: Converter
    config: Config
    context: Any
    emit: Emit
    trace: Callable[[Awaitable[Any], ToolCall], Awaitable[Any]]
    approve: Approve | None
    on_tool_error: OnToolError | None
    _tools: Toolbox = field(init=False)
    _unsettled: dict[int, OpenCall] = field(default_factory=dict)
    _begun: set[int] = field(default_factory=set)
    _unfit: dict[str, Exception] = field(default_factory=dict)
    """Why nobody was asked about a call. It stands, even if the arguments would pass by now."""
    _is_stopping: bool = False

    def holds(self, calls: list[OpenCall], tools: Toolbox) -> dict[str, Hold]:
        """Which of a new reply's calls must wait, and for what. It is stored with the reply."""
        self._tools = tools
        waiting: dict[str, Hold] = {}
        for batch in self._batches(calls):
            behind: Hold | None = "order" if waiting else None
            for each in batch:
                if hold := self._hold(each) or behind:
                    each.held = waiting[each.call.call_id] = hold
        return waiting

    async def settle(self, calls: list[OpenCall], tools: Toolbox) -> bool:
        """Give each call a result. False if some must wait for an approval or an outside result."""
        self._tools = tools
        self._unsettled, self._begun = {each.position: each for each in calls}, set()
        try:
            for number, batch in enumerate(self._batches(calls)):
                for each in batch:
                    await self._ask(each, is_late=number > 0 or each.held == "order")
                await self._run_together([e for e in batch if not e.pending])
                if any(each.pending for each in batch):
                    return False
        except BaseException:
            for each in list(self._unsettled.values()):
                if each.position in self._begun:
                    await self._record(each, failed(UNKNOWN))
                elif not each.held:
                    await self._record(each, failed(NOT_RUN))
            raise
        return True

    def _tool(self, each: OpenCall) -> Tool | None:
        return self._tools.by_name.get(each.call.name)

    def _batches(self, calls: list[OpenCall]) -> Iterator[list[OpenCall]]:
        batch: list[OpenCall] = []
        for each in calls:
            if (tool := self._tool(each)) and tool.sequential:
                yield from filter(None, (batch, [each]))
                batch = []
            else:
                batch.append(each)
        if batch:
            yield batch

    def _refusal(self, each: OpenCall) -> Outcome | None:
        if each.decision and not each.decision["allow"]:
            return denied(each.decision["reason"])
        if self.config["tool_choice"] in ("none", {"type": "none"}):
            return failed(TOOLS_OFF)
        return failed(each.cut_off) if each.cut_off else None

    def _hold(self, each: OpenCall) -> Hold | None:
        self._unfit.pop(each.call.call_id, None)
        tool = self._tool(each)
        if tool is None or each.unreadable or self._refusal(each):
            return None
        if tool.fn is None:
            return "result"
        if not tool.needs_approval(each.call):
            return None
        try:
            self._bind(each)
        except Exception as error:  # Nobody is asked about a call that could not run anyway.
            self._unfit[each.call.call_id] = error
            return None
        return "approval"

    async def _ask(self, each: OpenCall, *, is_late: bool) -> None:
        approve = self.approve
        # What needed no approval when its reply was stored may need one by the time it runs.
        is_newly_held = is_late and each.held != "approval" and self._hold(each) == "approval"
        if each.decision is None and (is_newly_held or (approve and each.held == "approval")):
            call = replace(each.call, input=copy(each.call.input), waits_for="approval")
            answer = await _apart(_call(approve, call)) if approve else NEWLY_HELD
            await checkpoint()
            # A reason is a truthy string, so only True itself allows.
            reason = clean_text(answer) if isinstance(answer, str) else None
            entry = decision_entry(each.call.call_id, answer is True, reason)
            await self.journal.commit([entry])
            each.decision = entry.meta

    async def _run_together(self, batch: list[OpenCall]) -> None:
        await checkpoint()  # A cancel that waited for a write lands here, before any tool runs.
        if not batch:
            return
        tasks = [asyncio.create_task(_contained(self._run(each))) for each in batch]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_EXCEPTION)
        finally:
            if unfinished := [task for task in tasks if task.cancel()]:
                self._is_stopping = True
                for each in batch:
                    each.is_over = True
                await to_the_end(
                    asyncio.create_task(asyncio.wait(unfinished, timeout=_GRACE_SECONDS))
                )
        for error in [task.exception() for task in tasks if task.done() and not task.cancelled()]:
            if error:
                raise error.args[0] if isinstance(error, _Exit) else error

    async def _run(self, each: OpenCall) -> None:
        outcome = self._refusal(each)
        if outcome is None:
            if each.held:
                started = Entry("started", meta={"call_id": each.call.call_id})
                await self.journal.commit([started])
                each.held = None
                await checkpoint()
            self._begun.add(each.position)
            try:
                outcome = Outcome(await self.trace(self._invoke(each), each.call))
            except (Exception, SystemExit, asyncio.CancelledError) as error:
                # Before Python 3.13, a TaskGroup that fails leaves `cancelling()` set for good.
                if self._is_stopping:
                    raise asyncio.CancelledError from None
                if isinstance(error, asyncio.CancelledError) and is_cancelling():
                    return await self._record(each, failed(UNKNOWN))
                outcome = failed(describe(error))
                try:
                    outcome = await self._reword(each, error) or outcome
                except BaseException:
                    await self._record(each, outcome)
                    raise
        return await self._record(each, outcome)

    def _bind(self, each: OpenCall) -> tuple[Tool, Callable[[], Any]]:
        tool, call = self._tool(each), each.call
        if tool is None or tool.fn is None:
            offered = ", ".join(sorted(self._tools.by_name)) or "none"
            raise ToolError(f"Unknown tool {call.name!r}. The tools are: {offered}.")
        if each.unreadable:
            raise ToolError(each.unreadable)
        state = ChainMap(each.state, self.journal.history.tool_state)
        redact = partial(redact_content, secrets=self._secrets)
        session_id = self.journal.row.id or None
        return tool, tool.bind(
            call, ToolContext(self.context, session_id, call.call_id, state, redact)
        )

    async def _invoke(self, each: OpenCall) -> Any:
        if unfit := self._unfit.pop(each.call.call_id, None):
            raise unfit
        tool, bound = self._bind(each)
        if tool.timeout is None:
            return await _collected(await _call(bound, is_async=tool.is_async), each)
        try:
            async with asyncio.timeout(tool.timeout) as limit:
                return await _collected(await _call(bound, is_async=tool.is_async), each)
        except TimeoutError:
            if limit.expired():
                each.is_over = True
                words = f"{tool.name} timed out after {tool.timeout:g} s; its outcome is unknown."
                raise TimeoutError(words) from None
            raise

    async def _reword(self, each: OpenCall, error: BaseException) -> Outcome | None:
        handler = self.on_tool_error
        words = handler and await _call(
            handler, replace(each.call, input=copy(each.call.input)), error
        )
        return failed(str(words)) if words else None

    async def _record(self, each: OpenCall, outcome: Outcome) -> None:
        if self._unsettled.pop(each.position, None) is None:
            return  # An abandoned tool ended after all, and its call was closed long ago.
        if isinstance(outcome.value, str):
            entry = self._entry(each, outcome)
        else:  # It may hold an image to shrink.
            entry = await to_the_end(in_thread(self._entry, each, outcome))
        notices = entry.meta.pop("notices", ())
        await self.journal.commit([entry])
        for notice in notices:
            self.emit(NoticeEvent("attachment", notice))
        call, stored = each.call, self.converter.of(entry)
        content, is_error = copy(stored["content"]), stored["metadata"]["is_error"]
        self.emit(ToolResultEvent(call.call_id, call.name, copy(call.input), content, is_error))

    def _entry(self, each: OpenCall, outcome: Outcome) -> Entry:
        fitter = Fitter(self.converter.provider, self.config, self._secrets, lambda: each.is_over)
        return each.result_entry(fitter.fit(outcome), self.converter)

    @cached_property
    def _secrets(self) -> list[Secret]:
        return self.journal.secrets(self.config)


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


async def _call(function: Callable[..., Any], *arguments: Any, is_async: bool | None = None) -> Any:
    """Call a user's function without blocking the loop, be it sync or async."""
    if inspect.iscoroutinefunction(function) if is_async is None else is_async:
        return await function(*arguments)
    value = await in_thread(function, *arguments)
    return await value if inspect.isawaitable(value) else value


async def _collected(value: Any, each: OpenCall) -> Any:
    """A generator does its work as it is read, so that counts as running the tool."""
    if isinstance(value, AsyncIterator):
        return await Collector(lambda: each.is_over).acollect(value)
    if isinstance(value, Iterator):
        return await in_thread(Collector(lambda: each.is_over).collect, value)
    return value
