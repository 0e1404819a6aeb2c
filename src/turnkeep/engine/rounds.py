"""The rounds of a turn: request, store, tools, and round again."""

from dataclasses import replace

from turnkeep.core.errors import ProviderError
from turnkeep.core.events import DiscardEvent, Event, NoticeEvent, ToolCallEvent
from turnkeep.core.history import Entry
from turnkeep.core.messages import OUTPUT_TOOL
from turnkeep.engine.compaction import Compactor
from turnkeep.engine.limits import REPEATS_BEFORE_A_WARNING, LimitReached, check_limits
from turnkeep.engine.model import Exchange
from turnkeep.engine.opening import setup_change
from turnkeep.engine.questions import digest
from turnkeep.engine.spec import AgentSpec
from turnkeep.engine.turn_input import TurnInput
from turnkeep.engine.views import Converter
from turnkeep.tools import repeats
from turnkeep.tools.calls import OpenCall, calls_of, open_calls
from turnkeep.tools.executor import CallRunner
from turnkeep.tools.output import Output
from turnkeep.tools.repeats import Repeats
from turnkeep.tools.tool import Toolbox
from turnkeep.util.jsonio import copy

# What endpoints have refused to enforce, by their address, the model and the schema.
_unenforceable: set[str] = set()


class Rounds:
    def __init__(
        self, runtime: AgentSpec, exchange: Exchange, converter: Converter, order: TurnInput
    ) -> None:
        self._runtime = runtime
        self._exchange = exchange
        self._journal = exchange.journal
        self._converter = converter
        self._output = order.output
        self._repeats = Repeats(self._journal.history, converter)
        self._runner = CallRunner(
            runtime,
            self._journal,
            converter,
            exchange.config,
            order.context,
            self._emit,
            exchange.trace,
        )
        if order.output:
            self._choose_route(order.output)

    async def run(self) -> None:
        exchange, journal = self._exchange, self._journal
        config, compactor = exchange.config, Compactor(exchange, self._converter)
        for words in exchange.active.ignored_settings(config):
            self._emit(NoticeEvent("setting", words))
        calls = open_calls(journal.history, self._converter)
        if not await self._settle(calls):
            return
        await journal.aappend(setup_change(self._runtime, journal.history, config))
        try:
            while await self._take(await self._request(compactor)):
                pass
        except LimitReached as stop:
            for notice in stop.notices:
                self._emit(notice)

    def _choose_route(self, output: Output) -> None:
        exchange, history = self._exchange, self._journal.history
        active, tools = exchange.active, (history.setup or {}).get("tools", ())
        self._route = digest([exchange.config.get("base_url"), active.model["id"], output.schema])
        has_begun_by_tool = history.last_reply > history.last_prompt and any(
            tool["name"] == OUTPUT_TOOL for tool in tools
        )
        if (
            not has_begun_by_tool
            and self._route not in _unenforceable
            and any(each.can_enforce(output.schema, active.tags) for each in active.extensions)
        ):
            exchange.features["output_schema"] = output.schema
        else:
            self._answer_by_tool(output)

    def _answer_by_tool(self, output: Output) -> None:
        tools = Toolbox([*self._runtime.tools.by_name.values(), output.tool()])
        self._runtime = self._runner.runtime = replace(self._runtime, tools=tools)

    async def _request(self, compactor: Compactor) -> list[Entry]:
        exchange, journal = self._exchange, self._journal
        check_limits(journal, exchange.config)
        trial = await compactor.near_the_limit()
        try:
            return await exchange.request(trial, compactor.after_too_long)
        except ProviderError as error:
            # Whatever the wording, the schema may be the cause, and the other route loses nothing.
            is_refusal = error.category == "invalid_request"
            if not (self._output and is_refusal and exchange.features.pop("output_schema", None)):
                raise
            words = f"The request was refused, so the answer is asked for through {OUTPUT_TOOL}."
            self._emit(NoticeEvent("recovery", words, error.to_dict()))
        self._answer_by_tool(self._output)
        await journal.aappend(setup_change(self._runtime, journal.history, exchange.config))
        entries = await exchange.request(trial, compactor.after_too_long)
        if len(entries) == len(trial) + 1:  # Nothing else had to change.
            _unenforceable.add(self._route)
        return entries

    async def _take(self, entries: list[Entry]) -> bool:
        """Store a reply and run its calls. Returns whether another request should follow."""
        journal, reply = self._journal, entries[-1]
        # Without a tools extension, a reply's calls are not seen, and so not answered.
        calls = calls_of(reply, self._converter) if reply.meta.get("call_ids") else []
        if waiting := self._runner.holds(calls):
            reply.meta["waiting"] = waiting
        journal.totals = journal.totals.using("max_rounds")
        if problem := self._judge(reply, calls):
            journal.totals = journal.totals.using("output_retries")
            if not calls:  # A call's own result tells the model.
                is_native = "output_schema" in self._exchange.features
                how = "Reply with the JSON alone." if is_native else f"Call {OUTPUT_TOOL}."
                entries = [*entries, self._nudge(f"That is not a valid answer: {problem}. {how}")]
        await journal.aappend(entries)
        for each in calls if self._exchange.reader else ():
            self._emit(ToolCallEvent(each.call.call_id, each.call.name, copy(each.call.input)))
        if not await self._settle(calls):
            return False
        if problem:
            self._emit(DiscardEvent())
        return bool(problem) or (goes_on(reply) and bool(calls or reply.meta.get("continues")))

    async def _settle(self, calls: list[OpenCall]) -> bool:
        """False if the turn must pause."""
        journal = self._journal
        if not await self._runner.settle(calls):
            return False
        if journal.history.entries[-1].kind == "result":
            if self._repeats.is_repeat(self._runtime.tools):
                journal.totals = journal.totals.using("repeats")
                if journal.totals.used["repeats"] == REPEATS_BEFORE_A_WARNING:
                    await journal.aappend([self._nudge(repeats.WARNING)])
            elif journal.totals.used.get("repeats"):
                journal.totals = journal.totals.renewed(["repeats"])
        return True

    def _nudge(self, words: str) -> Entry:
        return Entry(
            "nudge", self._converter.to_native({"role": "user", "content": words, "metadata": {}})
        )

    def _judge(self, reply: Entry, calls: list[OpenCall]) -> str | None:
        """What is wrong with the reply, if it is a try at structured output worth another."""
        meta = reply.meta
        is_answer = any(each.call.name == OUTPUT_TOOL for each in calls) or not goes_on(reply)
        if (
            not self._output
            or not is_answer
            or meta["stop_reason"] in ("max_tokens", "context_window", "refusal")
        ):
            return None
        try:
            self._output.read(self._converter.of(reply))
        except ValueError as error:
            return str(error)
        meta["final"] = not meta.get("waiting")
        return None

    def _emit(self, event: Event) -> None:
        if self._exchange.reader:
            self._exchange.reader(event)


def goes_on(reply: Entry) -> bool:
    meta = reply.meta
    has_calls = meta["stop_reason"] == "tool_use" and meta.get("call_ids") and not meta.get("final")
    return bool(has_calls or meta.get("continues"))
