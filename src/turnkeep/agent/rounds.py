"""The rounds of a turn: request, store, tools, and round again."""

from dataclasses import replace

from turnkeep.agent.calls import CallRunner
from turnkeep.agent.compaction import Compactor
from turnkeep.agent.exchange import Exchange
from turnkeep.agent.open_calls import OpenCall, calls_of, open_calls
from turnkeep.agent.opening import setup_change
from turnkeep.agent.orders import Order
from turnkeep.agent.runtime import Runtime
from turnkeep.agent.tools import Toolbox
from turnkeep.agent.views import Converter
from turnkeep.core.events import Event, NoticeEvent, ToolCallEvent
from turnkeep.core.history import Entry
from turnkeep.core.jsonio import copy
from turnkeep.core.messages import OUTPUT_TOOL


class Rounds:
    def __init__(
        self, runtime: Runtime, exchange: Exchange, converter: Converter, order: Order
    ) -> None:
        self._exchange = exchange
        self._journal = exchange.journal
        self._converter = converter
        self._output = output = order.output
        self._tries_left: int = exchange.config["output_retries"]
        self._cost_before = self._cost()  # A resume has a fresh allowance.
        self._answers_by_tool = False
        if output:
            active = exchange.active
            if any(each.can_enforce(output.schema, active.tags) for each in active.extensions):
                exchange.features["output_schema"] = output.schema
            else:
                self._answers_by_tool = True
                runtime = replace(
                    runtime, tools=Toolbox([*runtime.tools.by_name.values(), output.tool()])
                )
        self._runtime = runtime
        self._runner = CallRunner(
            runtime,
            self._journal,
            converter,
            exchange.config,
            order.context,
            self._emit,
            exchange.trace,
        )

    async def run(self) -> None:
        exchange, history = self._exchange, self._journal.history
        config, compactor = exchange.config, Compactor(exchange, self._converter)
        for words in exchange.active.ignored_settings(config):
            self._emit(NoticeEvent("setting", words))
        if not await self._runner.settle(open_calls(history, self._converter)):
            return
        await self._journal.aappend(setup_change(self._runtime, history, config))
        for _ in range(config["max_rounds"]):
            entries = await exchange.request(
                await compactor.near_the_limit(), compactor.after_too_long
            )
            if not await self._take(entries) or self._is_too_dear():
                return
        self._emit(
            NoticeEvent("limit", f"Stopped after round {config['max_rounds']} (max_rounds).")
        )

    async def _take(self, entries: list[Entry]) -> bool:
        """Store a reply and run its calls. Returns whether another request should follow."""
        reply = entries[-1]
        # Without a tools extension, a reply's calls are not seen, and so not answered.
        calls = calls_of(reply, self._converter) if reply.meta.get("call_ids") else []
        if waiting := self._runner.holds(calls):
            reply.meta["waiting"] = waiting
        problem = self._judge(reply, calls)
        await self._journal.aappend(entries)
        for each in calls if self._exchange.reader else ():
            self._emit(ToolCallEvent(each.call.call_id, each.call.name, copy(each.call.input)))
        if not await self._runner.settle(calls):
            return False
        if problem is None:
            return goes_on(reply) and bool(calls or reply.meta.get("continues"))
        self._tries_left -= 1
        if self._tries_left >= 0 and not calls:  # A call's own result has told the model already.
            how = f"Call {OUTPUT_TOOL}." if self._answers_by_tool else "Reply with the JSON alone."
            words = f"That is not a valid answer: {problem}. {how}"
            native = self._converter.to_native({"role": "user", "content": words, "metadata": {}})
            await self._journal.aappend([Entry("nudge", native)])
        return self._tries_left >= 0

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

    def _is_too_dear(self) -> bool:
        limit = self._exchange.config["max_cost"]
        if limit is None or (cost := self._cost() - self._cost_before) < limit:
            return False
        self._emit(NoticeEvent("limit", f"Stopped at a cost of ${cost:.4f} (max_cost)."))
        return True

    def _cost(self) -> float:
        return self._journal.history.usage("turn_usage").cost or 0.0

    def _emit(self, event: Event) -> None:
        if self._exchange.reader:
            self._exchange.reader(event)


def goes_on(reply: Entry) -> bool:
    meta = reply.meta
    has_calls = meta["stop_reason"] == "tool_use" and meta.get("call_ids") and not meta.get("final")
    return bool(has_calls or meta.get("continues"))
