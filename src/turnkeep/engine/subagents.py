"""A sub-agent's turn, inside its parent's call. Its own session makes it as durable."""

import sys
from dataclasses import dataclass, replace
from typing import Any

from turnkeep.core.errors import SessionBusy, StoreError
from turnkeep.core.history import Entry
from turnkeep.core.messages import Reply, ToolCall
from turnkeep.core.records import Ask, is_answer
from turnkeep.core.settings import Config
from turnkeep.engine.feed import Feed
from turnkeep.engine.spec import AgentSpec
from turnkeep.engine.turn import Turn
from turnkeep.engine.turn_input import TurnInput
from turnkeep.store.journal import Journal
from turnkeep.tools.calls import OpenCall, open_calls, pending
from turnkeep.tools.executor import Paused, TurnFault
from turnkeep.tools.tool import Toolbox, ToolError
from turnkeep.tools.values import Outcome, describe
from turnkeep.util.jsonio import Json

MAX_DEPTH = 8


@dataclass(frozen=True, slots=True, repr=False)
class SubAgent:
    spec: AgentSpec
    inherits: bool
    """Whether it takes the settings of the turn that calls it."""

    @property
    def tools(self) -> Toolbox:
        return self.spec.tools

    async def run(self, parent: Turn, call: OpenCall, task: str) -> str:
        """Raises Paused if the child waits, and ToolError if it gives no answer."""
        if len(parent.journal.lineage()) > MAX_DEPTH:
            raise ToolError(
                f"Sub-agents are nested {MAX_DEPTH} deep, which is the limit. "
                "Does one call its parent? Do the task without another."
            )
        child = None
        try:
            opening = parent.journal.child_steps(call.reply_id, call.position)
            child = _ChildTurn(self, await parent.journal.aperform(opening), parent, call, task)
            reply = await child.run()
        except Exception as error:
            guard = child and child.loop and child.loop.executor.faulty_guard
            is_parents = guard in (*parent.guards.wrappers, *parent.guards.approvers)
            if is_parents or isinstance(error, StoreError | SessionBusy):
                raise TurnFault(error, guard) from None
            raise ToolError(f"The sub-agent failed. {describe(error)}") from error
        return child.result(reply)


class _ChildTurn(Turn):
    def __init__(
        self, agent: SubAgent, journal: Journal, parent: Turn, call: OpenCall, task: str
    ) -> None:
        spec = replace(agent.spec, layers=parent.spec.layers) if agent.inherits else agent.spec
        prompt = None if journal.history.prompt or journal.row.aside else task
        context, discards = parent.given.context, parent.given.discards
        given = TurnInput(prompt, {}, context, output=spec.output, discards=discards, renews=False)
        super().__init__(spec, journal, given, parent.task)
        self.feed = Feed(journal.channel, None, (parent.feed, call.call.call_id))
        self.guards, self.outer_limits = parent.guards, parent.loop.limits if parent.loop else None
        assert parent.config
        self._call, self._outer, self._inherits = call, parent.config, agent.inherits

    def _settings(self, began_with: Json) -> Config:
        outer = self._outer
        config = (outer if self._inherits else super()._settings(began_with)).with_values({})
        if self._inherits:  # The parent's limits hold anyway, and only they are renewed.
            config.update(tool_choice=None, max_cost=None, max_seconds=None)
        config.other_secrets = [*config.other_secrets, *outer.secrets]
        # With a limit of its own, even one out of reach, each request must have a price.
        is_unlimited = config["max_cost"] is None and outer["max_cost"] is not None
        config["max_cost"] = sys.float_info.max if is_unlimited else config["max_cost"]
        return config

    def result(self, reply: Reply[Any]) -> str:
        history = self.journal.history
        if waiting := pending(history, self.converter):
            raise Paused(self._call.held_entry("child", asks=[*map(self._ask, waiting)]))
        is_whole = reply.stop_reason in ("end_turn", "stop_sequence")
        if is_whole and history.reply and is_answer(history.reply.meta):
            return reply.text
        why = "a limit" if history.needs_reply else reply.stop_reason
        raise ToolError(f"The sub-agent stopped before it finished ({why}). {reply.text}".strip())

    def _settled(self, config: Config) -> list[Entry]:
        """What was settled at the root, as this session's own entries."""
        call, entries = self._call, []
        for each in open_calls(self.journal.history, self.converter) if call.answers else ():
            for waiting in each.pending:
                ask = self._ask(waiting)
                answer = call.answers.get(ask["call_id"])
                if not answer or call.asks.get(ask["call_id"]) != ask:
                    continue  # It may be asking about other arguments by now.
                if "result" in answer and waiting.call_id == each.call.call_id:
                    entries.append(each.result_entry(Outcome(*answer["result"]), self.converter))
                else:
                    more: Json = {
                        key: value for key, value in answer.items() if key in ("input", "result")
                    }
                    verdict = answer["allow"], answer["reason"]
                    entries.append(each.decision_entry(waiting.call_id, *verdict, **more))
        return entries

    def _ask(self, waiting: ToolCall) -> Ask:
        assert waiting.waits_for
        call_id = f"{self._call.call.call_id}.{waiting.call_id}"
        return Ask(
            call_id=call_id, name=waiting.name, input=waiting.input, waits_for=waiting.waits_for
        )
