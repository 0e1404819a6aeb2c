"""One turn: prompt, store, request, store, tools, and round again."""

import asyncio
import logging
from dataclasses import replace
from typing import Any

from turnkeep.agent import views
from turnkeep.agent.calls import CallRunner
from turnkeep.agent.exchange import Exchange
from turnkeep.agent.journal import Journal
from turnkeep.agent.open_calls import OpenCall, calls_of, open_calls, pending
from turnkeep.agent.opening import Order, needs_reply, open_turn
from turnkeep.agent.runs import Run
from turnkeep.agent.runtime import Runtime
from turnkeep.core.errors import TurnkeepError
from turnkeep.core.events import Emit, Event, NoticeEvent, ToolCallEvent
from turnkeep.core.history import Entry
from turnkeep.core.jsonio import Json, clean_text, copy
from turnkeep.core.messages import Reply

log = logging.getLogger("turnkeep")


class Turn:
    def __init__(
        self, runtime: Runtime, journal: Journal, order: Order, run: Run, reader: Emit | None
    ) -> None:
        self._runtime = runtime
        self._journal = journal
        self._order = order
        self._run = run
        self._reader = reader
        self._exchange: Exchange | None = None

    async def perform(self) -> Reply[Any]:
        journal = self._journal
        for other in self._runtime.runs.ending(journal.row.key):
            if other is not self._run and not self._run.cancelled:
                await other.over()
        if earlier := await journal.run(self._begin):
            return earlier
        try:
            await self._rounds()
            return self._reply(journal.history.last_prompt)
        except BaseException as error:
            await journal.run(self._record_failure, error)
            raise
        finally:
            await journal.run(journal.release)

    def _begin(self) -> Reply[Any] | None:
        """Claim the session and store the prompt, unless this turn has had its answer already."""
        journal, order = self._journal, self._order
        journal.claim(self._run.request_id, self._run.cancel)
        try:
            self._converter = self._runtime.converter(journal.row.overrides)
            self._inherited = len(journal.history.entries)
            if earlier := self._earlier_reply():
                journal.release()
                return earlier
            config = self._runtime.config(journal.row.overrides, order.config)
            self._converter.provider.check_ready(config)
            open_turn(order, self._runtime, journal, self._converter, config)
        except BaseException:
            journal.release()
            raise
        return None

    def _earlier_reply(self) -> Reply[Any] | None:
        history, key = self._journal.history, self._order.idempotency_key
        if key is None or key not in history.turn_by_key:
            return None
        start, entries = history.turn_by_key[key], history.entries
        if start == history.last_prompt:
            reply = history.reply
            is_over = reply and history.last_reply > start and not _goes_on(reply)
            return self._reply(start) if is_over else None
        end = next(i for i in range(start + 1, len(entries)) if entries[i].kind == "prompt")
        if not any(entry.kind == "reply" for entry in entries[start:end]):
            del history.turn_by_key[key]  # It was cancelled unanswered, so it is asked afresh.
            return None
        return views.reply(entries[:end], self._converter, start)

    async def _rounds(self) -> None:
        runtime, journal, order = self._runtime, self._journal, self._order
        if not needs_reply(journal.history):
            return
        await asyncio.sleep(0)  # A cancel that waited for the prompt to be stored lands here.
        config = await runtime.connect(journal.row.overrides, order.config, self._reader)
        model = await runtime.registry.provider(config).get_model(config)
        self._exchange = exchange = Exchange(
            self._run.request_id,
            journal,
            config,
            runtime.registry.activate(config, model),
            runtime.registry.tool_interop,
            self._inherited,
            self._reader,
        )
        for words in exchange.active.ignored_settings(config):
            self._emit(NoticeEvent("setting", words))
        runner = CallRunner(runtime, journal, self._converter, config, order.context, self._emit)
        if not await runner.settle(open_calls(journal.history, self._converter)):
            return
        for _ in range(config["max_rounds"]):
            entries = await exchange.request()
            calls = await self._store_reply(entries, runner)
            # Without a tools extension, a reply's calls are not seen, and so not answered.
            goes_on = _goes_on(entries[-1]) and (calls or entries[-1].meta.get("continues"))
            if not await runner.settle(calls) or not goes_on:
                return
        limit = f"Stopped after {config['max_rounds']} rounds (max_rounds). Resume to go on."
        self._emit(NoticeEvent("limit", limit))

    async def _store_reply(self, entries: list[Entry], runner: CallRunner) -> list[OpenCall]:
        reply = entries[-1]
        calls = calls_of(reply, self._converter) if reply.meta.get("call_ids") else []
        if waiting := runner.holds(calls):
            reply.meta["waiting"] = waiting
        await self._journal.run(self._journal.append, entries)
        for each in calls if self._reader else ():
            self._emit(ToolCallEvent(each.call.call_id, each.call.name, copy(each.call.input)))
        return calls

    def _reply(self, start: int) -> Reply[Any]:
        history = self._journal.history
        reply = views.reply(history.entries, self._converter, start)
        if any(call.waits_for == "approval" for call in pending(history, self._converter)):
            return replace(reply, stop_reason="approval")
        return reply

    def _record_failure(self, error: BaseException) -> None:
        """A cancelled turn keeps its prompt. One that failed before any reply is set aside."""
        journal, history = self._journal, self._journal.history
        cancelled = not isinstance(error, Exception)
        meta: Json = {"stop_reason": "cancelled" if cancelled else "error"}
        if isinstance(error, TurnkeepError):
            meta["error"] = error.to_dict() | {"message": clean_text(str(error))}
            log.info(
                "Request %s failed: %s", self._run.request_id, error, extra={"error": meta["error"]}
            )
        failure = Entry("failure", (self._exchange and self._exchange.partial) or {}, meta)
        try:
            if not cancelled and history.last_prompt > history.last_reply:
                journal.rewind(history.last_prompt, failure)
            else:
                journal.append([failure])
        except TurnkeepError as trouble:  # The first error is the one that the caller needs.
            log.warning(
                "The failure of request %s was not stored. %s", self._run.request_id, trouble
            )

    def _emit(self, event: Event) -> None:
        if self._reader:
            self._reader(event)


def _goes_on(reply: Entry) -> bool:
    has_calls = reply.meta["stop_reason"] == "tool_use" and reply.meta.get("call_ids")
    return bool(has_calls or reply.meta.get("continues"))
