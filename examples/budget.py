"""A monthly budget for each tenant. Try it: python examples/budget.py acme "Hello." """

import sys
from datetime import date

from turnkeep import Agent


class OverBudget(Exception):
    """The tenant has spent this month's money."""


class Budget:
    """Checked before each request, so a tenant passes it only by the requests under way.

    The ledger is in the store: every process sees it, and deleting a session does not lower it.
    """

    def __init__(self, agent: Agent, dollars: float) -> None:
        self.agent, self.dollars = agent, dollars

    async def wrap_request(self, request, context, proceed):
        month = date.today().replace(day=1)
        for spent in await self.agent.ausage(by="owner", owner=context.owner, since=month):
            if spent.unpriced:  # An unknown price must not count as nothing.
                raise OverBudget(f"{spent.key} used a model with no known price.")
            if (spent.usage.cost or 0) >= self.dollars:
                raise OverBudget(f"{spent.key} has spent its ${self.dollars:g} for this month.")
        return await proceed(request)


def main(tenant: str, prompt: str, dollars: float = 5, **settings) -> None:
    with Agent(**{"store": "budget.db", **settings}) as base:
        agent = base.derive(hooks=[Budget(base, dollars)])
        try:
            print(agent.session(f"chat-{tenant}", owner=tenant).send(prompt).text)
        except OverBudget as reason:
            print(f"Refused: {reason}")


if __name__ == "__main__":
    main(sys.argv[1], " ".join(sys.argv[2:]))
