"""A turn as a Temporal workflow, with heartbeats, cancelling, and approvals by signal.

Temporal decides when and where a turn runs. turnkeep's store knows how far it has got, so an
activity that is tried again goes on from there, and runs no tool twice.
"""

import asyncio
import os
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.exceptions import ApplicationError
from temporalio.worker import Worker

with workflow.unsafe.imports_passed_through():
    import anthropic  # noqa: F401 - Loaded on first use, it could hold up the first heartbeats.

    from turnkeep import Agent, SessionBusy, Tool, TurnkeepError

TASK_QUEUE = "turnkeep"
HEARTBEAT_TIMEOUT = timedelta(seconds=10)


@dataclass
class Turn:
    session: str
    prompt: str
    decisions: dict[str, bool] = field(default_factory=dict)


@dataclass
class Outcome:
    text: str
    pending: dict[str, str]
    """The calls that wait for an approval, by id."""


class Turns:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent

    @activity.defn
    async def advance(self, turn: Turn) -> Outcome:
        """Run the turn to its answer or its next pause. It is safe to repeat."""
        beating = asyncio.create_task(_beat())
        try:
            session = await self._agent.asession(turn.session)
            for call in await session.apending():
                if call.call_id in turn.decisions:
                    await session.adecide(call.call_id, turn.decisions[call.call_id])
            key = activity.info().workflow_run_id
            reply = await session.asend(turn.prompt, idempotency_key=key)
            pending = await session.apending()
        except TurnkeepError as error:
            # A session is busy until the claim of a worker that died elsewhere has lapsed.
            is_passing = error.retryable or isinstance(error, SessionBusy)
            raise ApplicationError(str(error), non_retryable=not is_passing) from None
        finally:
            beating.cancel()
        return Outcome(reply.text, {each.call_id: f"{each.name} {each.input}" for each in pending})

    @activity.defn
    async def cancel(self, turn: Turn) -> None:
        await (await self._agent.asession(turn.session)).acancel()


async def _beat() -> None:
    """A missed beat shows that the worker died, and the answer to a beat brings a cancel."""
    while True:
        activity.heartbeat()
        await asyncio.sleep(1)


@workflow.defn
class Chat:
    def __init__(self) -> None:
        self._decisions: dict[str, bool] = {}
        self._pending: dict[str, str] = {}

    @workflow.run
    async def run(self, turn: Turn) -> str:
        try:
            while True:
                outcome = await workflow.execute_activity_method(
                    Turns.advance,
                    Turn(turn.session, turn.prompt, self._decisions),
                    start_to_close_timeout=timedelta(hours=1),
                    heartbeat_timeout=HEARTBEAT_TIMEOUT,
                )
                if not outcome.pending:
                    return outcome.text
                self._pending = outcome.pending
                await workflow.wait_condition(lambda: not self.pending())
        finally:
            if workflow.cancellation_reason() is not None:  # A paused turn has no activity to stop.
                await workflow.execute_activity_method(
                    Turns.cancel, turn, start_to_close_timeout=timedelta(minutes=1)
                )

    @workflow.query
    def pending(self) -> dict[str, str]:
        return {id: call for id, call in self._pending.items() if id not in self._decisions}

    @workflow.signal
    def decide(self, call_id: str, allow: bool) -> None:
        self._decisions[call_id] = allow


async def serve(agent: Agent, address: str) -> None:
    client, turns = await Client.connect(address), Turns(agent)
    await Worker(
        client,
        task_queue=TASK_QUEUE,
        workflows=[Chat],
        activities=[turns.advance, turns.cancel],
        max_heartbeat_throttle_interval=timedelta(seconds=1),  # So that a cancel arrives soon.
    ).run()


def refund(order: str) -> str:
    """Give the customer the money for an order back."""
    with Path("refunds.txt").open("a", encoding="utf-8") as refunds:
        print(order, file=refunds)
    return "Refunded."


if __name__ == "__main__":
    agent = Agent(tools=[Tool(refund, approval=True)], store=os.environ.get("STORE", "temporal.db"))
    asyncio.run(serve(agent, os.environ.get("TEMPORAL_ADDRESS", "127.0.0.1:7233")))
